"""Set up what the tests need, and run them. Arguments go to pytest."""

import sys

import environment

if __name__ == "__main__":
    sys.exit(environment.run(environment.python_with("test"), "-m", "pytest", "-n", "2", *sys.argv[1:]))
