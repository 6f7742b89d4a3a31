"""Lists the packages and builds the shim, the one native module.

Everything else is described in pyproject.toml.
"""

import sysconfig

from setuptools import find_packages, setup

PACKAGE = "onnxruntime_ep_opencl"
OUTSIDE_EP = find_packages(include=["kernels_cl*", "partition*"])
STABLE_ABI = {"bdist_wheel": {"py_limited_api": f"cp{sysconfig.get_config_var('py_version_nodot')}"}}

setup(
    packages=[PACKAGE, *(f"{PACKAGE}.{name}" for name in find_packages("ep") + OUTSIDE_EP)],
    cffi_modules=["ep/plugin/build_shim.py:builder"],
    # Free-threaded Python has no stable ABI.
    options={} if sysconfig.get_config_var("Py_GIL_DISABLED") else STABLE_ABI,
)
