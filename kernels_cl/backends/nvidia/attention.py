"""Flash attention on tensor cores."""

from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.mma import tensor_settings
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.attention import Attention, define_quads
from onnxruntime_ep_opencl.kernels_cl.target.profiles import Profile

WARPS = 4


def attention_on_tensor_cores(
    attention: Attention, profile: Profile, enabled: Index, teams: int, shares_keys: bool
) -> Kernel:
    """`teams` warps divide the keys of the same 16 rows. Shared keys go through local memory and `wgmma`."""
    builder = KernelBuilder(profile)
    chunks, slabs = -(-attention.depth // 16), -(-attention.columns // 32)
    store_width = define_quads(builder, attention, 16 * chunks, 32 * slabs)
    blocks = ix.ceil_div(attention.rows, 16 * WARPS // teams)
    key_chunks = 2 if chunks + 2 * slabs <= 8 else 1
    if shares_keys and attention.arithmetic != "fp32":  # whose words leave no registers for more
        key_chunks = 4
    if profile.inline_ptx:
        builder.define("shuffled", "float", 1)
    return builder.build(
        "backends/nvidia/attention",
        attention.batch * blocks * enabled,
        32 * WARPS,
        name="attention_tensor",
        product=attention,
        **tensor_settings(attention.arithmetic),
        chunks=chunks,
        slabs=slabs,
        shares_keys=shares_keys,
        key_chunks=key_chunks,
        blocks=blocks,
        teams=teams,
        store_width=store_width,
        sum_type="float",
    )
