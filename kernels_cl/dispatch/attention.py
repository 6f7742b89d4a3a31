"""Chooses the attention kernels for each range of sizes."""

from onnxruntime_ep_opencl.kernels_cl.backends.cpu.attention import attention_on_cpu
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.attention import WARPS, attention_on_tensor_cores
from onnxruntime_ep_opencl.kernels_cl.backends.portable.attention import (
    FOR_FEW_ROWS,
    FOR_MANY_ROWS,
    attention_in_tiles,
)
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.dispatch.attention_row import attention_by_row
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.specs.attention import Attention
from onnxruntime_ep_opencl.kernels_cl.target.profiles import Profile

_FEW_QUERIES = 4
_WIDEST_SHARED_HEAD = 64  # a wider query does not fit the registers beside the rest


def attention_kernels(attention: Attention, profile: Profile) -> list[Kernel]:
    if profile.is_cpu:
        return [attention_on_cpu(attention, profile)]
    many = ix.at_least(attention.queries, _FEW_QUERIES + 1)
    is_full = ix.at_least(attention.batch * ix.ceil_div(attention.queries, 16), WARPS * profile.info.compute_units)
    kernels = [] if many == 1 else [attention_by_row(attention, profile, 1 - many)]
    if profile.step == "tensor":
        shares_keys = profile.warp_groups and max(attention.head_dim, attention.value_dim) <= _WIDEST_SHARED_HEAD
        is_full *= ix.at_least(attention.queries, 48 if shares_keys else 0)
        choices = {(1, shares_keys): many * is_full, (WARPS, False): many * (1 - is_full)}
        return kernels + [
            attention_on_tensor_cores(attention, profile, on, *way) for way, on in choices.items() if on != 0
        ]
    large, small = (
        next((tile for tile in tiles if tile.fits(attention.head_dim, attention.value_dim, profile)), None)
        for tiles in (FOR_MANY_ROWS, FOR_FEW_ROWS)
    )
    if large is None or small is None:
        return [attention_by_row(attention, profile, 1)]
    tiles = {large: many} if large == small else {large: many * is_full, small: many * (1 - is_full)}
    return kernels + [attention_in_tiles(attention, profile, on, tile) for tile, on in tiles.items() if on != 0]
