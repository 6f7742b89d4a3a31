"""Greedy selection: each candidate in turn is kept, unless it clashes with one that was kept before."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.watchdog import access_cycles, parts_of
from onnxruntime_ep_opencl.kernels_cl.generic.sort import Sort, sort_kernels
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT32, Buffer, Expr, Store, from_index
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_BLOCK = 32  # the candidates of one step, as many as a mask has bits


def nms_kernels(
    sort: Sort, clash: Callable[[Index, Index, Index], Expr], chosen: Buffer, most: Index, profile: Profile
) -> list[Kernel]:
    """Fills `chosen[row, most]` with the places that are kept, and then with -1. `sort` orders whole rows."""
    rows, length = sort.rows, sort.length
    builder = sort.builder(profile) if profile.is_cpu else KernelBuilder(profile)
    row, first, second = ix.Var(rows, "row"), ix.Var(length, "first"), ix.Var(length, "second")
    builder.load_hook("clash", [row, first, second], clash(row, first, second))
    if profile.is_cpu:
        return [sort.build(builder, "nms_cpu", rows, 1, heaps=sort.entries(rows * length), chosen=chosen, most=most)]
    order, counts = Buffer(INT32, rows * length), Buffer(INT32, rows)
    sort = replace(
        sort,
        stores=lambda row, rank, place: [Store(order, row * length + rank, from_index(place, INT32))],
        count_stores=lambda row, count: [Store(counts, row, from_index(count, INT32))],
    )
    # The boxes that were kept stay in the cache, so a comparison costs about one access.
    turns = ix.ceil_div((most + _BLOCK) * _BLOCK, profile.group_size)
    parts = parts_of(rows, turns * access_cycles(profile.group_size), profile, ix.ceil_div(length, _BLOCK))
    values: dict[str, Any] = {"order": order, "counts": counts, "length": length, "chosen": chosen, "most": most}
    selection = builder.build(
        "generic/nms", rows, profile.group_size, in_parts=parts, carried=Buffer(INT32, rows), **values
    )
    return [*sort_kernels(sort, profile), selection]
