#!/usr/bin/env python3
"""Set up .venv, with a CPU OpenCL driver if no device works, and then run the demo, the tests or the linters."""

import argparse
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VERSION = (ROOT / ".python-version").read_text().strip()
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
COMMAND = ("-m", "onnxruntime_ep_opencl.cli")
INTEL_RUNTIME = ("intel-opencl-rt", "intel-cmplr-lib-rt")


def python(*arguments: str | Path, folder: Path = ROOT) -> None:
    subprocess.run([PYTHON, *arguments], cwd=folder, check=True)


def create_venv() -> None:
    is_this_one = sys.version.startswith(f"{VERSION}.")
    base = sys.executable if is_this_one else shutil.which(f"python{VERSION}")
    if base is None:
        sys.exit(f"python{VERSION} is not on the PATH. It is the latest Python that onnxruntime is built for.")
    subprocess.run([base, "-m", "venv", "--clear", VENV], cwd=ROOT, check=True)


def install(extras: str) -> None:
    sources = ("pyproject.toml", "ep/plugin/build_shim.py", "ep/plugin/signatures.py")
    recipe = b"".join((ROOT / name).read_bytes() for name in sources)
    stamp = VENV / f"installed-{extras}-{hashlib.sha256(recipe).hexdigest()[:12]}"
    if stamp.exists() and any((ROOT / "ep/plugin").glob("_shim.*")):
        return
    print(f"Installing the package with [{extras}] into {VENV}", flush=True)
    if not any(PYTHON.parent.glob(f"pip{VERSION}*")):
        create_venv()
    python("-m", "pip", "install", "--quiet", "--editable", f".[{extras}]")
    stamp.touch()


def install_pocl_with_apt() -> None:
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    print("No OpenCL device works. Installing PoCL, a driver for the CPU, with apt.", flush=True)
    subprocess.run([*sudo, "apt-get", "update", "-qq"], check=True)
    subprocess.run([*sudo, "apt-get", "install", "-y", "-qq", "pocl-opencl-icd"], check=True)


def install_intel_runtime() -> None:
    """Its own .icd file holds a wrong path, so one is written where pyopencl's loader looks."""
    print("No OpenCL device works. Installing Intel's driver for x86-64 CPUs into .venv (800 MB).", flush=True)
    python("-m", "pip", "install", "--quiet", *INTEL_RUNTIME)
    loader_folder = next(VENV.glob("lib/python*/site-packages/pyopencl/.libs"))
    (loader_folder / "intel-cpu.icd").write_text(f"{VENV / 'lib/libintelocl.so'}\n")


def ensure_a_device() -> None:
    """Someone who is not root gets a driver inside .venv where there is one, and is asked for no password."""
    listing = subprocess.run([PYTHON, *COMMAND, "devices"], capture_output=True, text=True)
    if listing.returncode == 0:
        return
    if sys.platform == "linux" and "no OpenCL device" in listing.stderr and "ORT_OPENCL_DEVICE" not in os.environ:
        has_apt = shutil.which("apt-get") is not None
        if platform.machine() == "x86_64" and not (has_apt and os.geteuid() == 0):
            install_intel_runtime()
        elif has_apt:
            install_pocl_with_apt()
    python(*COMMAND, "devices")


def lint() -> None:
    python("-m", "ruff", "check")
    python("-m", "ruff", "format", "--check")
    with tempfile.TemporaryDirectory() as folder:
        # These tools cannot follow setuptools' mapping of three folders onto one package, so they get a copy.
        package = Path(folder, "onnxruntime_ep_opencl")
        shutil.copytree(ROOT / "ep", package)
        for name in ("kernels_cl", "partition"):
            shutil.copytree(ROOT / name, package / name)
        settings = ("--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache")
        python("-m", "mypy", *settings, "--package", package.name, folder=Path(folder))
        linter = [PYTHON.with_name("lint-imports"), "--no-cache", "--no-logo", ROOT / "pyproject.toml"]
        subprocess.run(linter, cwd=folder, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["demo", "test", "lint", "setup"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the demo or pytest; for setup, the extras")
    task, arguments = vars(parser.parse_args()).values()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    install(",".join(arguments) if task == "setup" and arguments else "demo" if task == "demo" else "test")
    if task == "lint":
        return lint()
    ensure_a_device()
    if task == "demo":
        python(*COMMAND, "demo", *arguments)
    elif task == "test":
        os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")  # or PoCL compiles every kernel twice
        quick = "not slow and not gpu_profile"
        python("-m", "pytest", "-m", quick, "-n", "auto", "--maxprocesses=8", "--dist=worksteal", *arguments)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as failure:
        sys.exit(failure.returncode)
