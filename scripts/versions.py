"""Run the tests on another Python and torch, from conda-forge's CPU builds. Needs `micromamba`.

Arguments after the name go to pytest.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import environment

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "safeloader-versions"

_PYTHON_3_14 = ["python=3.14", "pytorch=2.10.0=cpu*", "torchvision=0.25.0"]
# For each name: conda's packages, the extras that pip adds, and the tests to run.
SETUPS = {
    "oldest": (["python=3.10", "pytorch=2.4.0=cpu*", "torchvision=0.19.0", "numpy<2"], ["test"], "tests"),
    "python3.14": (_PYTHON_3_14, ["test", "frameworks"], "tests"),
    "frameworks": (_PYTHON_3_14, ["test", "frameworks"], "tests/frameworks"),
    "newest": (["python=3.13", "pytorch=2.14.1=cpu*"], ["test"], "tests"),
}


def prepare(packages: list[str], extras: list[str]) -> str:
    for_pip = environment.requirements(*extras)
    home = CACHE / hashlib.sha256(repr((packages, for_pip)).encode()).hexdigest()[:12]
    python = str(home / ("python.exe" if os.name == "nt" else "bin/python"))
    if not (home / "ready").exists():
        if not shutil.which("micromamba"):
            sys.exit("install micromamba first")
        shutil.rmtree(home, ignore_errors=True)
        create = ["micromamba", "create", "-qy", "-p", str(home), "--override-channels", "-c", "conda-forge"]
        subprocess.run([*create, *packages, "numpy", "pip"], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *for_pip], check=True)
        (home / "ready").touch()
    return python


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SETUPS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    packages, extras, tests = SETUPS[options.name]
    python = prepare(packages, extras)
    environment.run(
        python, "-c", "import sys, torch; print('Python', sys.version.split()[0], 'torch', torch.__version__)"
    )
    return environment.run(python, "-m", "pytest", "-n", "2", "-o", f"testpaths={tests}", *options.arguments)


if __name__ == "__main__":
    sys.exit(main())
