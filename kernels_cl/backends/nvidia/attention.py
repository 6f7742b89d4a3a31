"""Flash attention on tensor cores."""

from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.mma import tensor_settings
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.attention import Attention, define_quads
from onnxruntime_ep_opencl.kernels_cl.target.profiles import Profile

WARPS = 4


def attention_on_tensor_cores(
    attention: Attention, profile: Profile, enabled: Index, key_slices: int, shares_keys: bool
) -> Kernel:
    """`key_slices` warps divide the keys of the same 16 rows. Shared keys go through local memory and `wgmma`."""
    builder = KernelBuilder(profile)
    chunks, slabs = -(-attention.head_dim // 16), -(-attention.value_dim // 32)
    store_width = define_quads(builder, attention, 16 * chunks, 32 * slabs)
    blocks = ix.ceil_div(attention.queries, 16 * WARPS // key_slices)
    key_chunks = 2 if chunks + 2 * slabs <= 8 else 1
    if shares_keys and attention.arithmetic != "fp32":  # whose fragments leave no registers for more
        key_chunks = 4
    if profile.inline_ptx:
        builder.define("shuffled", "float", 1)
    return builder.build(
        "backends/nvidia/attention",
        attention.batch * blocks * enabled,
        32 * WARPS,
        name="attention_tensor",
        attention=attention,
        **tensor_settings(attention.arithmetic),
        chunks=chunks,
        slabs=slabs,
        shares_keys=shares_keys,
        key_chunks=key_chunks,
        blocks=blocks,
        key_slices=key_slices,
        store_width=store_width,
        sum_type="float",
    )
