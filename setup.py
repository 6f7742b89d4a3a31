"""Lists the packages and builds the shim, the one native module.

Everything else is described in pyproject.toml.
"""

import os
import runpy
import shlex
import shutil
import sysconfig
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext, new_compiler

PACKAGE = "onnxruntime_ep_opencl"
OUTSIDE_EP = find_packages(include=["kernels_cl*", "partition*"])
STABLE_ABI = {"bdist_wheel": {"py_limited_api": f"cp{sysconfig.get_config_var('py_version_nodot')}"}}
IS_FREE_THREADED = sysconfig.get_config_var("Py_GIL_DISABLED")  # it has no stable ABI
ZIG = runpy.run_path("ep/plugin/zig_build.py")


class BuildWithZig(build_ext):
    def build_extension(self, extension: Extension) -> None:
        source, output = Path(extension.sources[0]), Path(self.get_ext_fullpath(extension.name))
        ZIG["compile_shim"](source, output, sysconfig.get_platform(), Path(sysconfig.get_path("include")))


def has_compiler() -> bool:
    if os.name != "nt":
        return bool(shutil.which(shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))[0]))
    try:
        new_compiler().initialize()  # looks for Visual Studio
    except Exception:  # setuptools does not export the class that this raises
        return False
    return True


NEEDS_ZIG = not IS_FREE_THREADED and sysconfig.get_platform() in ZIG["TARGETS"] and not has_compiler()
setup(
    packages=[PACKAGE, *(f"{PACKAGE}.{name}" for name in find_packages("ep") + OUTSIDE_EP)],
    cffi_modules=["ep/plugin/build_shim.py:builder"],
    options={} if IS_FREE_THREADED else STABLE_ABI,
    **({"setup_requires": ["ziglang>=0.17"], "cmdclass": {"build_ext": BuildWithZig}} if NEEDS_ZIG else {}),
)
