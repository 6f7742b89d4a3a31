"""Flash attention on tensor cores."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.fragments import fragment_format, template_values
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, Buffer
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.attention import (
    Attention,
    define_keys_and_values,
    define_quads,
    define_visible,
)
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_WIDEST_SHARED_HEAD = 64  # a wider query does not fit the registers beside the rest, unless it is float16
_FEWEST_PREPACKED = 256
"""With fewer keys or queries, prepacking does not repay its launch."""
_SMALL_GROUP_COST = 1.12


@dataclass(frozen=True)
class _Way:
    """A warp takes 16 queries, and `key_chunks` times 16 keys at a time."""

    operands: Literal["registers", "staged", "prepacked"]
    """Whether each warp loads keys and values for `mma`, the group stages them for `wgmma`, or it only copies them."""
    key_chunks: int
    warps: int = 4
    key_slices: int = 1
    """So many warps divide the keys of the same queries."""


def _sizes(attention: Attention, way: _Way) -> dict[str, Any]:
    """The heads are padded to chunks of 16 and slabs of 32. Quads are what a block of keys takes in local memory."""
    fragment = fragment_format(attention.arithmetic)
    chunks, slabs = -(-attention.head_dim // 16), -(-attention.value_dim // 32)
    return {
        **template_values(fragment),
        "attention": attention,
        "way": way,
        "chunks": chunks,
        "slabs": slabs,
        "key_chunks": way.key_chunks,
        "key_quads": -(-chunks * fragment.words // 8) * 128 * way.key_chunks,
        "value_quads": -(-way.key_chunks * fragment.words // 8) * 256 * slabs,
        "key_blocks": ix.ceil_div(attention.keys, 16 * way.key_chunks),
    }


def _kernels(attention: Attention, profile: Profile, way: _Way, enabled: Index) -> list[Kernel]:
    values, kernels = _sizes(attention, way), []
    padded = 16 * values["chunks"], 32 * values["slabs"]
    if way.operands == "prepacked":
        quads = values["key_quads"] + values["value_quads"]
        blocks = attention.batch // attention.sharers * values["key_blocks"] * enabled
        values["packed"] = Buffer(FLOAT32, blocks * 4 * quads)
        values["stages"] = min(profile.local_bytes * 3 // 4 // (16 * quads), 3 if way.warps == 4 else 4)
        builder = KernelBuilder(profile)
        define_keys_and_values(builder, attention, *padded)
        kernels.append(builder.build("backends/nvidia/pack_keys", blocks, 512, **values))
    builder = KernelBuilder(profile)
    define_visible(builder, attention)
    rows = 16 * way.warps // way.key_slices
    values |= {"rows": rows, "blocks": ix.ceil_div(attention.queries, rows), "sum_type": "float"}
    values["store_width"] = define_quads(builder, attention, *padded)
    groups = attention.batch * values["blocks"] * enabled
    return [*kernels, builder.build("backends/nvidia/attention", groups, 32 * way.warps, "attention_tensor", **values)]


def _prepacked_way(attention: Attention, profile: Profile) -> _Way:
    """Larger groups fetch the keys less often, but fill the last wave less evenly."""
    is_half, is_narrow = attention.arithmetic == "fp16", _is_narrow(attention)
    # As many keys at a time as the registers hold.
    smallest = _Way("prepacked", 2 if attention.arithmetic == "fp32" else 8 if is_half and is_narrow else 4)
    if not (isinstance(attention.batch, int) and isinstance(attention.queries, int)):
        return smallest
    ways = [smallest, replace(smallest, warps=8, key_chunks=8 if is_half else smallest.key_chunks)]
    ways += [_Way("prepacked", 8, warps=12)] if is_half and is_narrow else []

    def time(way: _Way) -> float:
        groups = ix.static(attention.batch * ix.ceil_div(attention.queries, 16 * way.warps))
        return -(-groups // profile.info.compute_units) * way.warps * (_SMALL_GROUP_COST if way is smallest else 1)

    return min(ways, key=time)


def _is_narrow(attention: Attention) -> bool:
    return max(attention.head_dim, attention.value_dim) <= _WIDEST_SHARED_HEAD


def prepacked_sizes(attention: Attention, profile: Profile) -> Index:
    """1 for the sizes at which a first launch packs the keys and values."""
    if not (profile.has_instruction("wgmma") and (_is_narrow(attention) or attention.arithmetic == "fp16")):
        return 0
    return attention.fills(profile) * ix.at_least(ix.minimum(attention.queries, attention.keys), _FEWEST_PREPACKED)


def tensor_core_attention(attention: Attention, profile: Profile) -> list[Kernel]:
    key_chunks = 2 if -(-attention.head_dim // 16) + 2 * -(-attention.value_dim // 32) <= 8 else 1
    is_full, large = attention.fills(profile), _Way("registers", key_chunks)
    if profile.has_instruction("wgmma") and _is_narrow(attention):
        is_full *= ix.at_least(attention.queries, 48)
        large = _Way("staged", key_chunks if attention.arithmetic == "fp32" else 4)
    is_long = prepacked_sizes(attention, profile)
    ways = {
        _prepacked_way(attention, profile): is_long,
        large: is_full - is_long,
        _Way("registers", key_chunks, key_slices=4): 1 - is_full,
    }
    return [kernel for way, on in ways.items() if on != 0 for kernel in _kernels(attention, profile, way, on)]
