"""The scatter: writes to places that the data names. Updates that meet take effect in order, as on the CPU."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.codegen.c_types import c_type
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.watchdog import access_cycles, parts_of
from onnxruntime_ep_opencl.kernels_cl.generic.pointwise import pointwise_kernel
from onnxruntime_ep_opencl.kernels_cl.generic.sort import Sort, sort_kernels
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    INT32,
    Buffer,
    Expr,
    Store,
    call,
    equal,
    from_index,
    load,
    named,
    to_index,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import unflatten
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_FEW_TURNS, _BUSY_ITEMS = 64, 32768
_CPU_BLOCK = 256
_UPDATE_ACCESSES = 4


@dataclass(frozen=True)
class Scatter:
    """Each of `turns` updates each of `lines`. Updates can meet only if they share the line and the index."""

    target: Buffer
    turns: Index
    lines: Index
    update: Callable[[Index, Index], tuple[Index, Index, Expr]]
    """Of a turn and a line: an index from the data, the offset in `target` that follows from it, and a value."""
    combine: str | None
    is_by_rows: bool
    """Whether all lines have the same indices, each of which names a row of `target`."""
    has_dense_turns: bool = False
    """Whether a line's updates lie side by side."""

    @property
    def index_lines(self) -> Index:
        return 1 if self.is_by_rows else self.lines

    def index(self, turn: Index, line: Index) -> Expr:
        return from_index(self.update(turn, line)[0], INT32)

    def applied(self, turn: Index, line: Index, condition: Expr | None = None) -> list[Store]:
        _, offset, value = self.update(turn, line)
        value = call(self.combine, load(self.target, offset), value) if self.combine else value
        return [Store(self.target, offset, value, condition)]


def scatter_kernels(scatter: Scatter, profile: Profile) -> list[Kernel]:
    if scatter.turns == 1:
        return [pointwise_kernel([scatter.lines], lambda at: scatter.applied(0, at[0]), profile)]
    if profile.is_cpu or ix.always_below(scatter.turns, _FEW_TURNS + 1):
        return [_turn_by_turn(scatter, profile)]
    return _by_runs(scatter, profile) if scatter.combine else _by_claims(scatter, profile)


def _turn_by_turn(scatter: Scatter, profile: Profile) -> Kernel:
    builder, turns, lines = KernelBuilder(profile), scatter.turns, scatter.lines
    turn, line = ix.Var(turns, "turn"), ix.Var(lines, "line")
    builder.store_hook("apply", [turn, line], [], scatter.applied(turn, line))
    if profile.is_cpu:
        block = 1 if scatter.has_dense_turns else _CPU_BLOCK
        return builder.build("generic/scatter", ix.ceil_div(lines, block), 1, turns=turns, lines=lines, block=block)
    builder.load_hook("index_of", [turn, line], scatter.index(turn, line))
    owners, group_size = min(max(_BUSY_ITEMS // size_hint(lines), 1), _FEW_TURNS), min(profile.group_size, 64)
    groups = ix.ceil_div(lines * owners, group_size)
    parts = parts_of(groups, turns * _UPDATE_ACCESSES * access_cycles(group_size), profile)
    return builder.build("generic/scatter", groups, group_size, in_parts=parts, turns=turns, lines=lines, owners=owners)


def _by_claims(scatter: Scatter, profile: Profile) -> list[Kernel]:
    """Only the last update of each place is made."""
    shape = (scatter.turns, scatter.index_lines)
    winners = Buffer(INT32, scatter.target.size // scatter.lines if scatter.is_by_rows else scatter.target.size)

    def slot(turn: Index, line: Index) -> Index:
        index, offset, _ = scatter.update(turn, line)
        return index if scatter.is_by_rows else offset

    def if_won(turn: Index, line: Index) -> list[Store]:
        return scatter.applied(turn, line, equal(load(winners, slot(turn, line)), from_index(turn, INT32)))

    builder, item = KernelBuilder(profile), ix.Var(ix.product(shape), "item")
    turn, line = unflatten(item, shape)
    builder.load_hook("slot_of", [item], from_index(slot(turn, line), INT32))
    builder.load_hook("turn_of", [item], from_index(turn, INT32))
    groups = ix.ceil_div(item.extent, profile.group_size)
    parts = parts_of(groups, _UPDATE_ACCESSES * access_cycles(profile.group_size), profile)
    one_by_one = profile if scatter.is_by_rows and scatter.lines != 1 else replace(profile, lanes=1)
    return [
        pointwise_kernel(shape, lambda at: [Store(winners, slot(*at), from_index(0, INT32))], profile),
        builder.build(
            "generic/scatter_claim", groups, profile.group_size, in_parts=parts, items=item.extent, winners=winners
        ),
        pointwise_kernel((scatter.turns, scatter.lines), lambda at: if_won(*at), one_by_one),
    ]


def _by_runs(scatter: Scatter, profile: Profile) -> list[Kernel]:
    """A stable sort brings the updates of each place together, so the result is the same on every run."""
    assert scatter.combine
    turns, lines, width = scatter.turns, scatter.lines, scatter.index_lines
    order = Buffer(INT32, turns * width)

    def ranked(line: Index, rank: Index, turn: Index) -> list[Store]:
        return [Store(order, rank * width + line, from_index(turn, INT32))]

    sort = Sort(width, turns, turns, lambda line, turn: scatter.index(turn, line), False, ranked)
    builder, turn, line = KernelBuilder(profile), ix.Var(turns, "turn"), ix.Var(lines, "line")
    _, offset, value = scatter.update(turn, line)
    rank, total = ix.Var(turns, "rank"), named("total", value.dtype)
    turn_at = load(order, rank * width + (0 if scatter.is_by_rows else line))
    builder.load_hook("turn_at", [rank, line], turn_at)
    builder.load_hook("index_at", [rank, line], scatter.index(to_index(turn_at, turns), line))
    builder.load_hook("before", [turn, line], load(scatter.target, offset))
    builder.load_hook("combine", [turn, line], call(scatter.combine, total, value), values=[total])
    builder.store_hook("store", [turn, line], [total], [Store(scatter.target, offset, total)])
    # One run may hold every update, so each rank counts as a step. A leg has work-items only for its own ranks.
    size = profile.group_size
    parts = parts_of(ix.ceil_div(lines, size), _UPDATE_ACCESSES * access_cycles(size), profile, turns)
    groups = ix.ceil_div((ix.minimum(turns, parts.most_steps) if parts else turns) * lines, size)
    values: dict[str, Any] = {"turns": turns, "lines": lines, "type": c_type(value.dtype)}
    applying = builder.build("generic/scatter_runs", groups, size, in_parts=parts, **values)
    return [*sort_kernels(sort, profile), applying]
