"""The vendors' compilers. Each turns `N.cl` files in a folder of its tree into `N.log`."""

import shutil
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxruntime_ep_opencl.kernels_cl.target.build_flags import build_flags
from onnxruntime_ep_opencl.kernels_cl.target.device_info import DeviceInfo
from scripts.vendors import listings
from scripts.vendors.listings import Statistics
from scripts.vendors.trees import Tree

_CLANG = {"sid": ("clang-21", "rocm-device-libs-21"), "trixie": ("clang-19", "rocm-device-libs-17")}
SUITES = tuple(_CLANG)


class Compiler(ABC):
    @abstractmethod
    def set_up(self, suite: str) -> Tree: ...

    @abstractmethod
    def run(self, tree: Tree, folder: str, names: Sequence[str]) -> None:
        """Write the log of at least the first."""

    @abstractmethod
    def read(self, log: str) -> Statistics: ...

    def logs(self, tree: Tree, info: DeviceInfo, sources: Sequence[str]) -> Iterator[str]:
        with tempfile.TemporaryDirectory(dir=tree.root / "tmp") as name:
            folder = Path(name)
            for number, source in enumerate(sources):
                (folder / f"{number}.cl").write_text(source)
                (folder / f"{number}.flags").write_text(" ".join(build_flags(info, source)))
            for number in range(len(sources)):
                log = folder / f"{number}.log"
                if not log.exists():
                    self.run(tree, f"/tmp/{folder.name}", [*map(str, range(number, len(sources)))])
                yield log.read_text(errors="replace")

    def statistics(self, log: str) -> Statistics:
        error = next((line for line in log.splitlines() if "error:" in line), "")
        statistics = Statistics(error=error) if error else self.read(log)
        return statistics if error or statistics.instructions else Statistics(error="the compiler gave no code")


def _shell(tree: Tree, folder: str, name: str, script: str) -> None:
    line = f"cd {folder} && ({script}) >{name}.log 2>&1 || echo 'error: the compiler failed' >>{name}.log"
    subprocess.run(tree.command("bash", "-c", line), check=True)


@dataclass(frozen=True)
class Intel(Compiler):
    device: str

    def set_up(self, suite: str) -> Tree:
        Tree(suite).install("bash", "coreutils", "intel-ocloc", "intel-opencl-icd", "libigc2", "libigdfcl2")
        return Tree(suite)

    def run(self, tree: Tree, folder: str, names: Sequence[str]) -> None:
        ocloc, name = tree.file("usr/bin/ocloc*"), names[0]
        flags = f"$(<{name}.flags)"
        steps = [
            f'{ocloc} compile -file {name}.cl -device {self.device} -options "{flags}" -o {name}.bin',
            f"{ocloc} disasm -file {name}.bin -device {self.device} -dump {name}",
            f"cat {name}/.ze_info {name}/.text.run.asm",
        ]
        _shell(tree, folder, name, " && ".join(steps))

    def read(self, log: str) -> Statistics:
        return listings.intel(log)


@dataclass(frozen=True)
class Amd(Compiler):
    device: str

    def set_up(self, suite: str) -> Tree:
        Tree(suite).install("bash", "coreutils", *_CLANG[suite])
        return Tree(suite)

    def run(self, tree: Tree, folder: str, names: Sequence[str]) -> None:
        library = Path(tree.file("usr/lib/**/amdgcn/bitcode/ockl.bc")).parent
        target = f"-target amdgcn-amd-amdhsa -mcpu={self.device} --rocm-device-lib-path={library}"
        flags = f"$(<{names[0]}.flags)"
        _shell(tree, folder, names[0], f"{_CLANG[tree.suite][0]} {target} {flags} -O3 -S {names[0]}.cl -o -")

    def read(self, log: str) -> Statistics:
        return listings.amd(log)


def mesa_tree(suite: str, architecture: str = "amd64") -> Tree:
    tree = Tree(suite, architecture)
    tree.install("mesa-opencl-icd")
    if suite == "sid":
        tree.install("libclc-19")  # it overwrites the newer one, whose `sin` Mesa cannot link
    return tree


@dataclass(frozen=True)
class Mesa(Compiler):
    """A stand-in for the kernel's driver lets Rusticl compile for a GPU that is not there."""

    shim: str
    environment: Mapping[str, str]
    reader: Callable[[str], Statistics]
    architecture: str = "amd64"

    def set_up(self, suite: str) -> Tree:
        tree = mesa_tree(suite, self.architecture)
        tree.install("coreutils", "python3", "mesa-drm-shim", "ocl-icd-libopencl1")
        return tree

    def run(self, tree: Tree, folder: str, names: Sequence[str]) -> None:
        outside = tree.root / folder[1:]
        shutil.copy(Path(__file__).with_name("build_with_driver.py"), outside)
        environment = {
            **self.environment,
            "LD_PRELOAD": f"lib{self.shim}_noop_drm_shim.so",
            "OCL_ICD_VENDORS": "rusticl.icd",
            "MESA_SHADER_CACHE_DISABLE": "true",
            "RUSTICL_FEATURES": "fp16",
        }
        program = "/usr/bin/python3", "-IS", f"{folder}/build_with_driver.py", *(f"{folder}/{n}.cl" for n in names)
        finished = subprocess.run(tree.command(*program, environment=environment), capture_output=True, text=True)
        if finished.returncode:
            started = [log for name in names if (log := outside / f"{name}.log").exists()]
            if not started:
                raise SystemExit(f"Mesa does not start: {finished.stderr}")
            started[-1].write_text(f"error: the compiler crashed\n{started[-1].read_text()}")

    def read(self, log: str) -> Statistics:
        return self.reader(log)
