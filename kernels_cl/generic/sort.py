"""The sort: the first elements of each row in a stable order. NaN is greater than everything else.

A CPU selects them with a heap. A GPU sorts tiles of each row in local memory, and merges them in a few launches.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.c_types import c_type
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import lane_of, power_of_two_from
from onnxruntime_ep_opencl.kernels_cl.codegen.watchdog import access_cycles, parts_of
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import BOOL, INT32, Buffer, Expr, Store, bitcast, cast, equal, where
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_UINT64 = np.dtype(np.uint64)
_TILE_BYTES, _WAYS = 16 * 1024, 4
_CPU_BLOCK, _CPU_GROUP_ELEMENTS = 32, 8192


@dataclass(frozen=True)
class Sort:
    rows: Index
    length: Index
    kept: Index
    value: Callable[[Index, Index], Expr]
    descending: bool
    stores: Callable[[Index, Index, Index], list[Store]] = lambda row, rank, place: []
    is_candidate: Callable[[Index, Index], Expr] | None = None
    """On a GPU, the others are left out, so that a row may have fewer than `kept`."""
    count_stores: Callable[[Index, Index], list[Store]] = lambda row, count: []

    @property
    def dtype(self) -> np.dtype:
        return self.value(ix.Var(self.rows), ix.Var(self.length)).dtype

    @property
    def entry_bytes(self) -> int:
        return 16 if self.dtype.itemsize == 8 else 8

    def entries(self, count: Index) -> Buffer:
        return Buffer(_UINT64, count * (self.entry_bytes // 8))

    def builder(self, profile: Profile) -> KernelBuilder:
        """With the hooks that the templates of a sort share."""
        builder = KernelBuilder(profile)
        row, place = ix.Var(self.rows, "row"), ix.Var(self.length, "place")
        rank, count = ix.Var(self.kept, "rank"), ix.Var(self.kept + 1, "count")
        key = _ordered(self.value(row, place))
        builder.load_hook("key", [row, place], ~key if self.descending else key)
        builder.store_hook("store", [row, rank, place], [], self.stores(row, rank, place))
        builder.store_hook("store_count", [row, count], [], self.count_stores(row, count))
        if self.is_candidate:
            builder.load_hook("is_candidate", [row, place], self.is_candidate(row, place))
        return builder

    def build(self, builder: KernelBuilder, template: str, groups: Index, group_size: int, **values: Any) -> Kernel:
        is_wide = self.entry_bytes == 16
        return builder.build(f"generic/{template}", groups, group_size, sort=self, is_wide=is_wide, **values)


def _ordered(value: Expr) -> Expr:
    """An unsigned integer that compares as `value` does."""
    unsigned = np.dtype(f"u{max(value.dtype.itemsize, 4)}")
    sign = 1 << (8 * unsigned.itemsize - 1)
    if value.dtype.kind != "f":
        return cast(value, unsigned) ^ (sign if value.dtype.kind == "i" else 0)
    bits = bitcast(value, unsigned)
    return where(equal(value, value), where(bits > sign, ~bits, bits | sign), 2 * sign - 1)


class _Runs(NamedTuple):
    entries: Buffer
    counts: Buffer


def sort_kernels(sort: Sort, profile: Profile) -> list[Kernel]:
    """They call `stores(row, rank, place)` for the first `kept` ranks."""
    if profile.is_cpu:
        return [_on_cpu(sort, profile)]
    span = min(_TILE_BYTES, profile.local_bytes // 2) // sort.entry_bytes
    span = min(1 << (span.bit_length() - 1), power_of_two_from(sort.length if isinstance(sort.length, int) else span))
    runs, room = ix.ceil_div(sort.length, span), ix.minimum(sort.kept, span)
    stride = runs * room
    source, target = (_Runs(sort.entries(sort.rows * stride), Buffer(INT32, sort.rows * runs)) for _ in range(2))
    group_size = min(profile.group_size, max(span // 2, 32))
    shared: dict[str, Any] = {"span": span, "runs": runs, "room": room, "stride": stride, "target": source}
    # The network has half the square of this many rounds, and local memory is several times quicker than global.
    shared["in_parts"] = parts_of(sort.rows * runs, span.bit_length() ** 2 * access_cycles(span) // 4, profile)
    kernels = [sort.build(sort.builder(profile), "sort_tile", sort.rows * runs, group_size, **shared)]
    # The passes differ only in their arguments. Those that a run's length does not need get no work-groups.
    while span < 2**31 and not ix.always_below(sort.length, span + 1):
        builder, runs, room = sort.builder(profile), ix.ceil_div(sort.length, span), ix.minimum(sort.kept, span)
        items, next_room = ix.minimum(runs * room, stride), ix.minimum(sort.kept, span * _WAYS)
        numbers = {"runs": runs, "room": room, "items": items, "next_room": next_room}
        arguments: dict[str, Any] = {name: builder.scalar(number) for name, number in numbers.items()}
        arguments |= {"ways": _WAYS, "stride": stride, "source": source, "target": target}
        groups = ix.ceil_div(sort.rows * items, group_size) * ix.at_least(runs, 2)
        parts = parts_of(groups, _WAYS * span.bit_length() * access_cycles(group_size), profile)
        kernels.append(sort.build(builder, "sort_merge", groups, group_size, in_parts=parts, **arguments))
        source, target, span = target, source, span * _WAYS
    return kernels


def _on_cpu(sort: Sort, profile: Profile) -> Kernel:
    builder, width = sort.builder(profile), 0
    if sort.kept != sort.length and sort.dtype != BOOL and not ix.always_below(sort.length, 4 * _CPU_BLOCK):
        width, row, place = profile.lanes, ix.Var(sort.rows, "row"), ix.Var(sort.length, "place")
        vector, lane = ix.Var(sort.length // width, "vector"), lane_of(width)
        builder.load_hook("value", [row, place], sort.value(row, place))
        builder.load_hook("values", [row, vector], sort.value(row, vector * width + lane), lane)
    rows_per_group = max(_CPU_GROUP_ELEMENTS // sort.length, 1) if isinstance(sort.length, int) else 1
    groups = ix.ceil_div(sort.rows, rows_per_group)
    return sort.build(
        builder,
        "sort_cpu",
        groups * ix.at_least(sort.kept, 1),
        1,
        heaps=sort.entries(groups * sort.kept),
        rows_per_group=rows_per_group,
        width=width,
        block=_CPU_BLOCK,
        type=c_type(sort.dtype),
    )
