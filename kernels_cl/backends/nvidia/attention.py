"""Flash attention on tensor cores."""

from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.fragments import fragment_format, template_values
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.attention import Attention, define_quads
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_WARPS = 4
_WIDEST_SHARED_HEAD = 64  # a wider query does not fit the registers beside the rest


def tensor_core_attention(attention: Attention, profile: Profile) -> list[Kernel]:
    widest = max(attention.head_dim, attention.value_dim)
    shares_keys = profile.has_instruction("wgmma") and widest <= _WIDEST_SHARED_HEAD
    is_full = attention.fills(profile) * ix.at_least(attention.queries, 48 if shares_keys else 0)
    choices = {(1, shares_keys): is_full, (_WARPS, False): 1 - is_full}
    return [_kernel(attention, profile, enabled, *way) for way, enabled in choices.items() if enabled != 0]


def _kernel(attention: Attention, profile: Profile, enabled: Index, key_slices: int, shares_keys: bool) -> Kernel:
    """`key_slices` warps divide the keys of the same 16 rows. Shared keys go through local memory and `wgmma`."""
    builder = KernelBuilder(profile)
    chunks, slabs = -(-attention.head_dim // 16), -(-attention.value_dim // 32)
    store_width = define_quads(builder, attention, 16 * chunks, 32 * slabs)
    blocks = ix.ceil_div(attention.queries, 16 * _WARPS // key_slices)
    key_chunks = 2 if chunks + 2 * slabs <= 8 else 1
    if shares_keys and attention.arithmetic != "fp32":  # whose fragments leave no registers for more
        key_chunks = 4
    return builder.build(
        "backends/nvidia/attention",
        attention.batch * blocks * enabled,
        32 * _WARPS,
        name="attention_tensor",
        attention=attention,
        **template_values(fragment_format(attention.arithmetic)),
        chunks=chunks,
        slabs=slabs,
        shares_keys=shares_keys,
        key_chunks=key_chunks,
        blocks=blocks,
        key_slices=key_slices,
        store_width=store_width,
        sum_type="float",
    )
