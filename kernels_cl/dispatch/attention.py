"""Chooses the attention kernels for each range of sizes."""

from onnxruntime_ep_opencl.kernels_cl.backends.protocol import backend_of
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.dispatch.attention_row import attention_by_row
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.specs.attention import Attention
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile


def attention_kernels(attention: Attention, profile: Profile) -> list[Kernel]:
    backend = backend_of(profile)
    many = ix.at_least(attention.queries, backend.fewest_queries)
    tiled = [kernel.only_if(many) for kernel in backend.attention_kernels(attention, profile)] if many != 0 else []
    few = 1 - many if tiled else 1
    return tiled if few == 0 else [attention_by_row(attention, profile, few), *tiled]
