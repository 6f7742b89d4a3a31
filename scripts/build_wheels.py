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
    zig: str
    conda: str


TARGETS = {
    "linux-x86_64": Target("manylinux_2_17_x86_64", "x86_64-linux-gnu.2.17", "linux-64"),
    "linux-aarch64": Target("manylinux_2_17_aarch64", "aarch64-linux-gnu.2.17", "linux-aarch64"),
    "windows-x86_64": Target("win_amd64", "x86_64-windows-gnu", "win-64"),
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
    is_windows = target.tag.startswith("win")
    built = source.with_name("_shim.pyd" if is_windows else "_shim.abi3.so")
    flags = ["-shared", "-O2", "-s", "-DPy_LIMITED_API", "-DCFFI_DLLEXPORT=Py_EXPORTED_SYMBOL"]
    flags += [f"-I{next(python.glob('include/**/Python.h')).parent}"]
    flags += ["-DMS_WIN64", str(python / "libs/python3.lib")] if is_windows else ["-fPIC"]
    module("ziglang", "cc", "-target", target.zig, source, *flags, "-o", built)
    for earlier in package.glob("plugin/_shim.*"):
        earlier.unlink()
    shutil.move(built, package / "plugin")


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
