"""Determinants, by Gaussian elimination."""

from typing import Any

from onnxruntime_ep_opencl.kernels_cl.codegen.c_types import c_type
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.watchdog import access_cycles, parts_of
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Buffer
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile


def determinant_kernel(matrices: Buffer, side: Index, results: Buffer, profile: Profile) -> Kernel:
    """`matrices` is overwritten."""
    group_size = min(profile.group_size, 64)
    values: dict[str, Any] = {"matrices": matrices, "side": side, "results": results, "type": c_type(results.dtype)}
    groups = ix.ceil_div(results.size, group_size)
    parts = parts_of(groups, 2 * side * side * access_cycles(group_size), profile, side)
    return KernelBuilder(profile).build("generic/determinant", groups, group_size, in_parts=parts, **values)
