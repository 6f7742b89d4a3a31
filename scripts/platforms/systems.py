"""Systems that a wheel is tried on. Each has a Python, an OpenCL driver for the CPU, and no `cc`."""

import compileall
import re
import shutil
import subprocess
import sys
import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from scripts.build_wheels import PYTHON_VERSION, fetch_python
from scripts.vendors.trees import HOME, Tree

_BASE = ("coreutils", "dash", "libc-bin")
_OWN_TESTS = re.compile("site-packages.*/tests/")


class System(ABC):
    tree: Tree
    """Shared with nothing else, so that systems can be tried side by side."""
    triple: str
    wheel_tag: str
    """For `pip download`, which takes the older tags too only if it is spelled manylinux2014."""
    python: str
    """The virtual environment's, as a path in the tree."""
    site_packages: str
    work = "/tmp/work"
    """The folder that commands run in."""

    @abstractmethod
    def set_up(self) -> None:
        """Install what is missing, and make an empty virtual environment."""

    @abstractmethod
    def _launcher(self) -> list[str]: ...

    @abstractmethod
    def _environment(self) -> dict[str, str]: ...

    def outside(self, path: str) -> Path:
        return self.tree.root / path.lstrip("/")

    def run(self, *arguments: str) -> None:
        self.outside(self.work).mkdir(parents=True, exist_ok=True)
        environment = {"ORT_DISABLE_TELEMETRY": "1", "LANG": "C.UTF-8", **self._environment()}
        line = self.tree.command("env", "-C", self.work, *self._launcher(), *arguments, environment=environment)
        subprocess.run(line, check=True, stdin=subprocess.DEVNULL)

    def unpack_wheels(self, folder: str, *requirements: str | Path) -> None:
        """The host fetches and unpacks them, which is many times as fast as an emulated pip."""
        platform = ["--python-platform", self.triple, "--python-version", PYTHON_VERSION, "--only-binary", ":all:"]
        install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--target", self.outside(folder)]
        subprocess.run([*install, *platform, *requirements], check=True)

    def compile_bytecode(self) -> None:
        """QEMU would take minutes over it, at the first import of each module."""
        if self.tree.architecture != "amd64":
            with warnings.catch_warnings(action="ignore"):
                compileall.compile_dir(self.outside(self.site_packages), rx=_OWN_TESTS, quiet=2)

    def download_wheels(self, folder: str, *requirements: str) -> None:
        platform = ["--platform", self.wheel_tag, "--python-version", PYTHON_VERSION, "--only-binary", ":all:"]
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", self.outside(folder)]
        subprocess.run([*download, *platform, *requirements], check=True)


@dataclass
class Linux(System):
    """Debian 13 with PoCL and conda-forge's Python. On Arm, QEMU runs every program."""

    architecture: str
    conda: str
    triple: str
    python = "/venv/bin/python"
    site_packages = f"/venv/lib/python{PYTHON_VERSION}/site-packages"

    def __post_init__(self) -> None:
        self.tree = Tree("trixie", self.architecture, HOME / self.triple)
        self.wheel_tag = f"manylinux2014_{self.triple.partition('-')[0]}"

    def set_up(self) -> None:
        self.tree.install(*_BASE, "pocl-opencl-icd")
        base = f"/python/bin/python{PYTHON_VERSION}"
        if not self.outside(base).exists():
            fetch_python(self.conda, self.outside("/python"))
        self.run(base, "-m", "venv", "--clear", "--without-pip", "/venv")

    def _launcher(self) -> list[str]:
        return []

    def _environment(self) -> dict[str, str]:
        return {"QEMU_CPU": "cortex-a76"}  # as in an RK3588 or a Raspberry Pi 5


class Windows(System):
    """Debian 13's Wine, with conda-forge's Python and Intel's runtime."""

    triple = "x86_64-pc-windows-msvc"
    wheel_tag = "win_amd64"
    tree = Tree("trixie", home=HOME / triple)
    python = "/windows/venv/Scripts/python.exe"
    site_packages = "/windows/venv/Lib/site-packages"

    def set_up(self) -> None:
        self.tree.install(*_BASE, "wine64")
        if not (is_ready := self.outside(f"/windows/ready-{PYTHON_VERSION}")).exists():
            shutil.rmtree(self.outside("/windows"), ignore_errors=True)
            zlib = self.tree.file("usr/x86_64-w64-mingw32/lib/zlib1.dll")
            wine = self.tree.file("usr/lib/*/wine/x86_64-windows")
            shutil.copy(self.outside(zlib), self.outside(wine))  # as the package's own script would
            fetch_python("win-64", self.outside("/windows/python"))
            self._install_driver()
            is_ready.touch()
        self.run("/windows/python/python.exe", "-m", "venv", "--clear", "--without-pip", r"Z:\windows\venv")

    def _install_driver(self) -> None:
        self.unpack_wheels("/windows/intel", "intel-opencl-rt", "intel-cmplr-lib-rt")
        driver = r"Z:\windows\intel\Library\bin\intelocl64.dll"
        self.run("reg", "add", r"HKLM\Software\Khronos\OpenCL\Vendors", "/v", driver, "/t", "REG_DWORD", "/d", "0")

    def _launcher(self) -> list[str]:
        return ["/usr/lib/wine/wine64"]

    def _environment(self) -> dict[str, str]:
        return {
            "WINEPREFIX": "/windows/wine",
            "WINEDEBUG": "-all",
            "WINE_D3D_CONFIG": "renderer=no3d",  # or ONNX Runtime complains that it cannot list graphics adapters
            "XDG_RUNTIME_DIR": "/tmp",
            "WINEPATH": r"Z:\windows\python;Z:\windows\python\Library\bin;Z:\windows\intel\Library\bin",
            # Microsoft's own C library, no offer to download .NET or a browser, and no debugger to hold a crash.
            "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winedbg.exe=",
        }


SYSTEMS: dict[str, System] = {
    "linux-x86_64": Linux("amd64", "linux-64", "x86_64-manylinux_2_40"),
    "linux-aarch64": Linux("arm64", "linux-aarch64", "aarch64-manylinux_2_40"),
    "windows-x86_64": Windows(),
}
