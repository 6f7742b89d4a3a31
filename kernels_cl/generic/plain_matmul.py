"""The matmul for the types that no back end has tiles for: float64 and integers."""

from collections.abc import Callable, Sequence
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.codegen.c_types import c_type
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.watchdog import access_cycles, parts_of
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Expr, Store, named
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_CPU_ROWS, _CPU_DEPTH, _GPU_SIDE = 192, 256, 8
_WIDE_MULTIPLIERS = 2  # of float64, in a compute unit of a GPU for games


def plain_matmul_kernel(
    sizes: Sequence[Index],
    left: Callable[[Index, Index, Index], Expr],
    right: Callable[[Index, Index, Index], Expr],
    stores: Callable[[Index, Index, Index, Expr], list[Store]],
    profile: Profile,
) -> Kernel:
    """`sizes` are the batch, M, N and K. Hooks take (batch, row, k), (batch, column, k) and (batch, row, column)."""
    builder = KernelBuilder(profile)
    batch, row, column, k = map(ix.Var, sizes, ("batch", "row", "column", "k"))
    total = named("total", left(batch, row, k).dtype)
    builder.load_hook("left", [batch, row, k], left(batch, row, k))
    builder.load_hook("right", [batch, column, k], right(batch, column, k))
    builder.store_hook("store", [batch, row, column], [total], stores(batch, row, column, total))
    name = ("u" if total.dtype.kind == "i" else "") + c_type(total.dtype)  # only unsigned integers may wrap around
    values: dict[str, Any] = {"M": sizes[1], "N": sizes[2], "K": sizes[3], "type": name}
    if profile.is_cpu:
        width = min(profile.lanes * 8 // total.dtype.itemsize, 16)
        groups = sizes[0] * ix.ceil_div(sizes[1], _CPU_ROWS) * ix.ceil_div(sizes[2], width)
        return builder.build(
            "generic/plain_matmul_cpu", groups, 1, rows=_CPU_ROWS, depth=_CPU_DEPTH, width=width, **values
        )
    each = 4 if profile.accumulators >= 64 else 2
    groups = sizes[0] * ix.ceil_div(sizes[1], _GPU_SIDE * each) * ix.ceil_div(sizes[2], _GPU_SIDE * each)
    tile, k_tiles = _GPU_SIDE * each, ix.ceil_div(sizes[3], 2 * _GPU_SIDE) + 1
    cycles = access_cycles(4 * _GPU_SIDE * tile) + 2 * _GPU_SIDE * tile**2 // _WIDE_MULTIPLIERS
    values |= {"in_parts": parts_of(groups, k_tiles * cycles, profile), "side": _GPU_SIDE, "each": each}
    return builder.build("generic/plain_matmul", groups, _GPU_SIDE**2, **values)
