"""Compiles the shim with Zig, which pip can install: for the wheels, and from source where there is no C compiler."""

import subprocess
import sys
from pathlib import Path

TARGETS = {
    "linux-x86_64": "x86_64-linux-gnu.2.17",
    "linux-aarch64": "aarch64-linux-gnu.2.17",
    "win-amd64": "x86_64-windows-gnu",
}
"""By `sysconfig.get_platform()`."""


def compile_shim(source: Path, output: Path, platform: str, headers: Path) -> None:
    """`headers` is the folder that holds that platform's Python.h."""
    if not (headers / "Python.h").exists():
        sys.exit(f"{headers} has no Python.h. Install Python's headers (on Debian, python3-dev), or use a wheel.")
    flags = ["-shared", "-O2", "-s", "-DPy_LIMITED_API", "-DCFFI_DLLEXPORT=Py_EXPORTED_SYMBOL", f"-I{headers}"]
    flags += [str(headers.parent / "libs/python3.lib")] if platform.startswith("win") else ["-fPIC"]
    built = source.with_name(output.name)  # so that Windows's import library stays out of the package
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", TARGETS[platform]]
    subprocess.run([*zig, str(source), *flags, "-o", str(built)], check=True)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_bytes(built.read_bytes())
