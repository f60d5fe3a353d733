"""Install safeloader from a wheel and from a git URL, each outside the clone, and run the main job with it."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import environment

JOB = """
import sys, safeloader
assert safeloader.__file__.startswith(sys.argv[1]), safeloader.__file__
try:
    list(safeloader.SafeLoader([1, None, 3], batch_size=3, num_workers=1))
except Exception as error:
    assert safeloader.report_of(error).indices == (1,)
    print(safeloader.report_of(error).summary)
else:
    sys.exit("no error was raised")
"""


def main() -> None:
    python = environment.python_with()
    pip = [python, "-m", "pip", "--quiet"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        subprocess.run(["git", "clone", "--quiet", environment.ROOT, folder / "clone"], check=True)
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, folder / "clone"], check=True)
        for number, source in enumerate([str(next(folder.glob("*.whl"))), f"git+{(folder / 'clone').as_uri()}"]):
            target = folder / f"site{number}"
            subprocess.run([*pip, "install", "--no-deps", "--target", target, source], check=True)
            if not (target / "safeloader" / "py.typed").exists():
                sys.exit(f"{source} lacks py.typed")
            (folder / "job.py").write_text("if __name__ == '__main__':" + JOB.replace("\n", "\n    "))
            variables = {**os.environ, "PYTHONPATH": str(target)}
            subprocess.run([python, "-m", "safeloader", "run", "job.py", target], cwd=folder, env=variables, check=True)


if __name__ == "__main__":
    main()
