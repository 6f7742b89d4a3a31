"""Install the wheels where there is no C compiler, and try them: on x86-64, on Arm under QEMU, and under Wine.

Build them first, with scripts/build_wheels.py. Arguments after `--` go to pytest, which then runs there too.
"""

import argparse
import shutil
import subprocess
import sys
import time
from pathlib import Path

from scripts.build_wheels import ROOT, TARGETS
from scripts.platforms.systems import SYSTEMS, System

_FOR_SOURCE = ("setuptools", "cffi", "ziglang")
_FOR_TESTS = ("pytest-xdist", "pytest-timeout", "hypothesis", "scipy", "onnxruntime-genai")


def install(system: System, package: Path, *others: str) -> None:
    system.set_up()
    work = system.outside(system.work)
    shutil.rmtree(work)
    for folder in ("examples", "scripts", "tests"):
        shutil.copytree(ROOT / folder, work / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in (package, ROOT / "README.md", ROOT / "pyproject.toml"):
        shutil.copy(file, work)
    system.unpack_wheels(system.site_packages, "--requirements", ROOT / "pyproject.toml", "pip", "pytest", *others)
    if package.suffix != ".whl":
        system.download_wheels(system.work, *_FOR_SOURCE)
    offline = ("--no-index", "--find-links", ".")
    system.compile_bytecode()
    system.run(system.python, "-m", "pip", "install", "--quiet", *offline, "--no-compile", package.name)
    system.compile_bytecode()


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.platforms", description=__doc__)
    parser.add_argument("--target", choices=SYSTEMS, action="append", help="default: all")
    parser.add_argument("--wheels", type=Path, default=ROOT / "dist", help="their folder")
    parser.add_argument("--from-source", action="store_true", help="install the source archive from that folder")
    parser.add_argument("pytest", nargs="*")
    arguments = parser.parse_args()
    for name in arguments.target or SYSTEMS:
        system, start = SYSTEMS[name], time.monotonic()
        pattern = "*.tar.gz" if arguments.from_source else f"*-{TARGETS[name].tag}.whl"
        if len(packages := [*arguments.wheels.glob(pattern)]) != 1:
            parser.error(f"{arguments.wheels} must hold one {pattern}, not {len(packages)}")
        install(system, packages[0], *(_FOR_TESTS if arguments.pytest else ()))
        print(f"{name}: installed at {time.monotonic() - start:.0f} s", flush=True)
        system.run(system.python, "tests/first_use.py")
        if arguments.pytest:
            system.run(system.python, "-m", "pytest", *arguments.pytest)
        print(f"{name}: passed at {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as failure:
        sys.exit(failure.returncode)
