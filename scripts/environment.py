"""Find or make a Python that has what a script needs. Standard library only, and the same on Windows.

This interpreter is used as it is if it has everything. Otherwise the rest goes into `.venv` in the clone,
which still sees this interpreter's packages, so an installed torch is reused and nothing of yours is changed.
"""

from __future__ import annotations

import ast
import configparser
import importlib.metadata
import os
import re
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DEFAULT_TORCH = "torch==2.13.0"


def requirements(*extras: str) -> list[str]:
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg", encoding="utf-8")
    lists = [config["options"]["install_requires"], *(config["options.extras_require"][extra] for extra in extras)]
    return [line.strip() for text in lists for line in text.splitlines() if line.strip()]


def python_with(*extras: str) -> str:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("safeloader needs Python 3.10 or later")
    if not missing(*extras):
        return sys.executable
    python = _virtual_environment()
    lacking = subprocess.check_output([python, __file__, "--missing", *extras], text=True).split()
    if lacking:
        packages = [DEFAULT_TORCH if re.match(r"torch\b", requirement) else requirement for requirement in lacking]
        print("Installing", *packages, file=sys.stderr)
        if subprocess.call([python, "-m", "pip", "install", "--quiet", *packages], stdout=sys.stderr):
            sys.exit("pip could not install them; see its message above")
    return python


def run(python: str, *arguments: str | Path) -> int:
    """With the clone's own safeloader, whichever one is installed."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.call([python, *arguments], cwd=ROOT, env={**os.environ, "PYTHONPATH": path})


def missing(*extras: str) -> list[str]:
    return [requirement for requirement in requirements(*extras) if not _is_met(*requirement.split(">="))]


def _is_met(name: str, least: str = "0") -> bool:
    def release(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version)[:2]]

    try:
        return release(importlib.metadata.version(name)) >= release(least)
    except importlib.metadata.PackageNotFoundError:
        return False


def _virtual_environment() -> str:
    folder = ROOT / ".venv" / f"{sysconfig.get_platform()}-{sysconfig.get_python_version()}"
    python = str(folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
    if not (folder / "ready").exists():
        print("Creating", folder, file=sys.stderr)
        venv.create(folder, clear=True, with_pip=True, symlinks=os.name != "nt")
        (folder / "ready").touch()
    ask = "import sysconfig; print(ascii(sysconfig.get_path('purelib')))"
    packages = Path(ast.literal_eval(subprocess.check_output([python, "-c", ask], text=True)))
    # Not --system-site-packages, which would miss the packages of a virtual environment that is active.
    outer = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    if Path(sys.prefix) != folder:
        (packages / "outer.pth").write_text("".join(f"import site; site.addsitedir({path!a})\n" for path in outer))
    return python


if __name__ == "__main__":
    print(*missing(*sys.argv[2:]) if sys.argv[1:2] == ["--missing"] else [python_with(*sys.argv[1:])])
