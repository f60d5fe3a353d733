"""Set up what the demo needs, and run it."""

import sys

import environment

if __name__ == "__main__":
    sys.exit(environment.run(environment.python_with("demo"), environment.ROOT / "examples" / "broken_photos.py"))
