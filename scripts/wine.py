"""Run Windows CPython, with the Windows torch wheel, under Wine: `python scripts/wine.py -m pytest`.

Needs x86_64 Linux with `wine` and `micromamba`. The first run builds an environment in the user's cache.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from email.parser import Parser
from pathlib import Path
from typing import IO

from environment import ROOT, requirements

PYTHON = "3.11"
TORCH = "torch==2.14.1"
RUNTIMES = "ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "safeloader-wine"
# pip reads environment markers for this machine, so it would leave out what only Windows needs.
WINDOWS_ONLY = ["colorama", "setuptools", "pywin32"]


def windows_path(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


def wine_variables(home: Path) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
    return variables | {
        "WINEPREFIX": str(CACHE / "prefix"),
        "WINEARCH": "win64",
        "WINEDEBUG": "-all",
        "WINEPATH": f"{windows_path(home)};{windows_path(home / 'Library' / 'bin')}",
        # No downloads, menus or crash dialogs. Microsoft's own runtimes: NumPy 2 needs more than Wine 8's
        # ucrtbase has, and with its msvcp140 the errors that torch raises from C++ corrupt the heap.
        "WINEDLLOVERRIDES": f"mscoree=;mshtml=;winemenubuilder.exe=;winedbg.exe=;{RUNTIMES}=n,b",
        "KMP_AFFINITY": "disabled",  # OpenMP's affinity code calls a function that Wine 8 lacks
        "PYTHONPATH": windows_path(ROOT),
    }


def quietly(variables: dict[str, str], *command: str) -> int:
    """Wine's services outlive the command, and would hold our pipes open."""
    null = subprocess.DEVNULL
    return subprocess.call(command, env=variables, stdin=null, stdout=null, stderr=null)


def install_python(home: Path, packages: list[str]) -> None:
    shutil.rmtree(home, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        create = ["micromamba", "create", "-qy", "-r", scratch, "-p", str(home), "--platform", "win-64"]
        subprocess.run([*create, "--override-channels", "-c", "conda-forge", f"python={PYTHON}"], check=True)
    for name in ("lib", "bin"):  # Unix-style folders, which Wine would confuse with Lib
        shutil.rmtree(home / name, ignore_errors=True)
    target = home / "Lib" / "site-packages"
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--only-binary=:all:", "--target", str(target)]
    pip += ["--platform", "win_amd64", "--python-version", PYTHON]
    subprocess.run([*pip, "--no-deps", TORCH], check=True)  # its Linux-only requirements are gigabytes of CUDA
    metadata = Parser().parsestr(next(target.glob("torch-*.dist-info/METADATA")).read_text("utf-8"))
    for_torch = [line for line in metadata.get_all("Requires-Dist", []) if ";" not in line]
    subprocess.run([*pip, *for_torch, *packages], check=True)


def prepare() -> Path:
    if missing := [tool for tool in ("wine", "micromamba") if not shutil.which(tool)]:
        sys.exit(f"install {' and '.join(missing)} first")
    packages = [line for line in requirements("test") if not re.match(r"torch\b", line)] + WINDOWS_ONLY
    home = CACHE / hashlib.sha256(repr((PYTHON, TORCH, packages)).encode()).hexdigest()[:12]
    if not (home / "ready").exists():
        print("Setting up Windows Python in", home, file=sys.stderr)
        CACHE.mkdir(parents=True, exist_ok=True)
        for command in (["wine", "wineboot", "--init"], ["wine", "winecfg", "-v", "win10"], ["wineserver", "-w"]):
            if quietly(wine_variables(home), *command):
                sys.exit(f"`{' '.join(command)}` failed")
        install_python(home, packages)
        (home / "ready").touch()
    return home


def relay(source: IO[bytes], sink: IO[bytes]) -> None:
    while data := os.read(source.fileno(), 65536):
        sink.write(data)
        sink.flush()


def main() -> int:
    home = prepare()
    variables = wine_variables(home)
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # each worker would compile torch again
    quietly(variables, "wineserver", "-p10")
    quietly(variables, "wine", "cmd", "/c", "exit")
    # Python fails to start under Wine 8 when a standard stream is a regular file, so all three are pipes.
    pipe = subprocess.PIPE
    command = ["wine", str(home / "python.exe"), *sys.argv[1:]]
    with subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, stderr=pipe) as process:
        assert process.stdin and process.stdout and process.stderr
        process.stdin.close()
        errors = threading.Thread(target=relay, args=(process.stderr, sys.stderr.buffer))
        errors.start()
        relay(process.stdout, sys.stdout.buffer)
        errors.join()
    return process.returncode


if __name__ == "__main__":
    sys.exit(main())
