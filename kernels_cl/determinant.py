"""Determinants, by Gaussian elimination."""

from onnxruntime_ep_opencl.kernels_cl import index as ix
from onnxruntime_ep_opencl.kernels_cl.emitter import c_type
from onnxruntime_ep_opencl.kernels_cl.expr import Buffer
from onnxruntime_ep_opencl.kernels_cl.index import Index
from onnxruntime_ep_opencl.kernels_cl.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.profiles import Profile


def determinant_kernel(matrices: Buffer, side: Index, results: Buffer, profile: Profile) -> Kernel:
    """`matrices` is overwritten."""
    group_size = min(profile.group_size, 64)
    values = {"matrices": matrices, "side": side, "results": results, "type": c_type(results.dtype)}
    return KernelBuilder(profile).build("determinant", ix.ceil_div(results.size, group_size), group_size, **values)
