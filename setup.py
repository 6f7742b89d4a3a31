"""Builds the shim, the one native module. Everything else is described in pyproject.toml."""

from setuptools import setup

setup(
    cffi_modules=["ep/plugin/build_shim.py:builder"],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
