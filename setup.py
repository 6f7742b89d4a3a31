"""Lists the packages and builds the shim, the one native module.

Everything else is described in pyproject.toml.
"""

from setuptools import find_packages, setup

PACKAGE = "onnxruntime_ep_opencl"
OUTSIDE_EP = find_packages(include=["kernels_cl*", "partition*"])

setup(
    packages=[PACKAGE, *(f"{PACKAGE}.{name}" for name in find_packages("ep") + OUTSIDE_EP)],
    cffi_modules=["ep/plugin/build_shim.py:builder"],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
