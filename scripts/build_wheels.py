#!/usr/bin/env python3
"""Builds the abi3 wheels for Linux on x86-64 and aarch64 and for Windows on x86-64, on one Linux machine.

Zig cross-compiles the shim against the headers of conda-forge's Python, which `micromamba` fetches.
Install the rest with `pip install ".[release]"`.
"""

import argparse
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()


class Target(NamedTuple):
    tag: str
    platform: str
    conda: str


TARGETS = {
    "linux-x86_64": Target("manylinux_2_17_x86_64", "linux-x86_64", "linux-64"),
    "linux-aarch64": Target("manylinux_2_17_aarch64", "linux-aarch64", "linux-aarch64"),
    "windows-x86_64": Target("win_amd64", "win-amd64", "win-64"),
}


def module(*arguments: str | Path) -> None:
    finished = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stdout + finished.stderr)


def fetch_python(platform: str, folder: Path, *options: str) -> None:
    create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge", "--platform", platform]
    subprocess.run([*create, "--prefix", folder, *options, f"python={PYTHON_VERSION}"], check=True)


def compile_shim(source: Path, target: Target, package: Path) -> None:
    python = source.with_name(target.conda)
    fetch_python(target.conda, python, "--no-deps")
    for earlier in package.glob("plugin/_shim.*"):
        earlier.unlink()
    output = package / "plugin" / ("_shim.pyd" if target.tag.startswith("win") else "_shim.abi3.so")
    zig = runpy.run_path(str(ROOT / "ep/plugin/zig_build.py"))
    zig["compile_shim"](source, output, target.platform, next(python.glob("include/**/Python.h")).parent)


def build(targets: list[Target], output: Path, work: Path) -> None:
    module("build", ROOT, "--outdir", work / "native")  # by way of the sdist, so that no stray file gets in
    module("wheel", "unpack", *work.glob("native/*.whl"), "--dest", work / "unpacked")
    (tree,) = work.glob("unpacked/*")
    runpy.run_path(str(ROOT / "ep/plugin/build_shim.py"))["builder"].emit_c_code(str(work / "shim.c"))
    output.mkdir(parents=True, exist_ok=True)
    for target in targets:
        compile_shim(work / "shim.c", target, tree / "onnxruntime_ep_opencl")
        (packed := work / target.tag).mkdir()
        module("wheel", "pack", tree, "--dest-dir", packed)
        module("wheel", "tags", "--remove", "--platform-tag", target.tag, *packed.iterdir())
    for path in (
        *work.glob("native/*.tar.gz"),
        *(path for target in targets for path in (work / target.tag).iterdir()),
    ):
        module("twine", "check", "--strict", path)
        print(shutil.copy(path, output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=TARGETS, action="append", help="default: all")
    parser.add_argument("--output", type=Path, default=ROOT / "dist")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        build([TARGETS[name] for name in dict.fromkeys(arguments.target or TARGETS)], arguments.output, Path(work))


if __name__ == "__main__":
    main()
