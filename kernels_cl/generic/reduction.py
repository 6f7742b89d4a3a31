"""The row reduction: any number of reductions over each row, and the pointwise work between and after them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.c_types import c_type
from onnxruntime_ep_opencl.kernels_cl.codegen.emitter import runs_as_vectors
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import innermost, lane_of, power_of_two_from, vector_width
from onnxruntime_ep_opencl.kernels_cl.codegen.watchdog import Parts, cycles_of, parts_of
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, TRUE, Expr, Store, below, call, const, named, where
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import unflatten
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

type Position = Sequence[Index]
_CACHED_VECTORS = 8  # a work-item keeps this many vectors of a row in registers, and reads longer rows again
_CPU_ROW_ELEMENTS = 8192
_FEW_LOADS = 16  # for one work-item
_SUM_RUN = 128  # floats are added in runs, because a long running sum rounds away more and more of each term


def identity(combine: str, dtype: np.dtype) -> Expr:
    if combine in ("add", "multiply"):
        return const(combine == "multiply", dtype)
    if dtype.kind in "iu":
        return const(np.iinfo(dtype).min if combine == "max" else np.iinfo(dtype).max, dtype)
    return const(combine == "min" if dtype.kind == "b" else np.inf * (1 if combine == "min" else -1), dtype)


@dataclass(frozen=True)
class Rows:
    """Each callable takes a position in `outer + inner`, and the results of the reductions before it."""

    outer: Sequence[Index]
    inner: Sequence[Index]
    reductions: Sequence[tuple[str, Callable[[Position, Sequence[Expr]], Expr]]]
    """The function that combines (add, multiply, max or min), and the term."""
    element_stores: Callable[[Position, Sequence[Expr]], list[Store]]
    row_stores: Callable[[Position, Sequence[Expr]], list[Store]]
    interleaved: bool
    """Whether neighbours in memory belong to different rows."""

    @cached_property
    def description(self) -> tuple[object, ...]:
        """All that its code depends on."""
        position = [ix.Var(extent) for extent in (*self.outer, *self.inner)]
        combines = [combine for combine, _ in self.reductions]
        return position, len(self.outer), self.interleaved, combines, terms_and_stores(self, position)


def _team_size(rows: Rows, vectors: Index, profile: Profile) -> int:
    """Work-items that share a row."""
    count, group = size_hint(ix.product(rows.outer)), profile.group_size
    if rows.interleaved:
        across, length = min(power_of_two_from(count), 16), size_hint(vectors)
        # Narrow groups use less of each cache line, but few long rows would leave the device waiting for their loads.
        while across > 2 and count < across * profile.info.compute_units and length * across > _FEW_LOADS * group:
            across //= 2
        return max(min(group // across, power_of_two_from(length // 4)), 1)
    sub_group = max(profile.sub_groups.reducing_width, 32)
    if not isinstance(vectors, int):
        return min(group, sub_group) if count >= 1024 else group
    return min(group, max(power_of_two_from(-(-vectors // 4)), min(power_of_two_from(vectors), sub_group)))


def _terms(rows: Rows, position: Position) -> tuple[list[Expr], list[Expr]]:
    """Each reduction's term, and a stand-in for its result."""
    terms: list[Expr] = []
    results: list[Expr] = []
    for _, term in rows.reductions:
        terms.append(term(position, results))
        results.append(named("", terms[-1].dtype))
    return terms, results


def terms_and_stores(rows: Rows, position: Position) -> tuple[list[Expr], list[Store], list[Store], list[Expr]]:
    """At one position: every term, the element's stores, its row's, and what stands for the results in them."""
    terms, results = _terms(rows, position)
    row_start = (*position[: len(rows.outer)], *[0] * len(rows.inner))
    return terms, rows.element_stores(position, results), rows.row_stores(row_start, results), results


def _is_vectorisable(rows: Rows) -> bool:
    terms, _ = _terms(rows, [ix.Var(extent) for extent in (*rows.outer, *rows.inner)])
    return all(term.dtype == FLOAT32 and runs_as_vectors(term) for term in terms)


def _can_leave_a_rest(rows: Rows, profile: Profile) -> bool:
    """Whether a CPU can take each row as whole vectors, followed by single elements."""
    length, lane = ix.product(rows.inner), lane_of(profile.lanes)
    if not profile.is_cpu or rows.interleaved or ix.always_below(length, profile.lanes) or not _is_vectorisable(rows):
        return False
    inner = unflatten(ix.Var(length // profile.lanes) * profile.lanes + lane, rows.inner)
    position = (*map(ix.Var, rows.outer), *inner)
    terms, results = _terms(rows, position)
    return KernelBuilder(profile).emitter(lane).needs_no_single_lanes(terms, rows.element_stores(position, results))


@dataclass(frozen=True)
class RowCode:
    """What generic/reduction_team.cl needs."""

    count: Index
    length: Index
    team: int
    width: int
    stages: list[dict[str, object]]
    stores: str


def row_code(rows: Rows, builder: KernelBuilder, team: int | None = None) -> RowCode:
    profile = builder.profile
    width = vector_width(innermost(rows.outer if rows.interleaved else rows.inner), profile)
    if width > 1 and ((rows.interleaved and not profile.is_cpu) or not _is_vectorisable(rows)):
        width = 1
    has_rest = width == 1 and _can_leave_a_rest(rows, profile)
    if has_rest:
        width = profile.lanes
    row_width, element_width = (width, 1) if rows.interleaved else (1, width)
    count, vectors = ix.product(rows.outer) // row_width, ix.product(rows.inner) // element_width
    team = team or _team_size(rows, vectors, profile)
    lane, row, member = lane_of(width), ix.Var(count, "row"), ix.Var(team, "member") if team > 1 else 0
    row_lane, element_lane = (lane, 0) if rows.interleaved else (0, lane)
    outer = unflatten(row * row_width + row_lane, rows.outer)
    emitter = builder.emitter(lane)
    cached = isinstance(vectors, int) and vectors <= team * _CACHED_VECTORS and not profile.is_cpu

    # Interleaved rows give a GPU few work-items, so each must have several loads in flight.
    unrolled = '_Pragma("unroll 8") ' if rows.interleaved and not profile.is_cpu else ""

    def position_of(vector: Index) -> Position:
        return (*outer, *unflatten(vector * element_width + element_lane, rows.inner))

    shares = [turn * team + member for turn in range(ix.static(ix.ceil_div(vectors, team)) if cached else 0)]
    cached_positions = [(position_of(ix.minimum(share, vectors - 1)), below(share, vectors)) for share in shares]

    def own_vectors(start: str, end: str) -> Iterator[tuple[Position, Expr]]:
        with emitter.block(f"{unrolled}for (int vector = {start}; vector < {end}; vector += {team})"):
            yield position_of(ix.Var(vectors, "vector")), TRUE

    def own_elements(running_sum: Expr | None = None) -> Iterator[tuple[Position, Expr | None]]:
        """Each position with whether it exists; None for a single element among vectors."""
        if vectors == 0:
            return
        if cached:
            yield from cached_positions
            return
        start, end, span = emitter.index(member), builder.size(vectors), _SUM_RUN * team
        if running_sum is None or ix.always_below(vectors, span + 1):
            yield from own_vectors(start, end)
        else:
            with emitter.block(f"for (int first = 0; first < {end}; first += {span})"):
                emitter.line(f"const {c_type(running_sum.dtype, width)} earlier = {running_sum.attr};")
                emitter.line(f"{running_sum.attr} = 0;")
                yield from own_vectors(f"first + {start}", f"min(first + {span}, {end})")
                emitter.line(f"{running_sum.attr} += earlier;")
        if has_rest:
            length = ix.product(rows.inner)
            with emitter.block(f"for (int at = {builder.size(vectors * width)}; at < {builder.size(length)}; at++)"):
                yield (*outer, *unflatten(ix.Var(length, "at"), rows.inner)), None

    results: list[Expr] = []
    stages: list[dict[str, object]] = []
    for number, (combine, term) in enumerate(rows.reductions):
        dtype = term([ix.Var(extent) for extent in (*rows.outer, *rows.inner)], results).dtype
        partial, neutral = named(f"partial{number}", dtype, lane), identity(combine, dtype)
        emitter.line(f"{c_type(dtype, width)} {partial.attr} = {emitter.value(neutral)};")
        for position, present in own_elements(partial if combine == "add" and dtype.kind == "f" else None):
            counted = below(lane, 1) if present is None else present
            emitter.update(partial, combine, where(counted, term(position, results), neutral))
        left, right = named("left", dtype), named("right", dtype)
        builder.load_hook(f"combine{number}", [], call(combine, left, right), values=[left, right])
        can_shuffle = dtype == FLOAT32 and not rows.interleaved
        shuffled = min(team, profile.sub_groups.width_of("shuffle")) if can_shuffle else 1
        if shuffled > 1:
            builder.define("shuffled", "float", 1)
        by_sub_groups = can_shuffle and combine != "multiply" and 0 < profile.sub_groups.reducing_width <= team
        if by_sub_groups:
            builder.define("sub_group_reductions", "float", 1)
        types = {"type": c_type(dtype), "result_type": c_type(dtype, row_width)}
        stages.append({"number": number, "code": emitter.take(), "shuffled": shuffled, **types})
        stages[-1]["built_in"] = f"sub_group_{combine}" if by_sub_groups else ""
        results.append(named(f"result{number}", dtype, row_lane))

    if rows.element_stores([ix.Var(extent) for extent in (*rows.outer, *rows.inner)], results):
        for position, present in own_elements():
            with (
                nullcontext()
                if present is None or present is TRUE
                else emitter.block(f"if ({emitter.scalar(present)})")
            ):
                for store in rows.element_stores(position, results):
                    emitter.store(store)
    with emitter.block(f"if ({emitter.index(member)} == 0)"):
        for store in rows.row_stores((*outer, *[0] * len(rows.inner)), results):
            emitter.store(store)
    return RowCode(count, vectors * width, team, element_width, stages, emitter.take())


def _parts(rows: Rows, code: RowCode, groups: Index, group_size: int, profile: Profile) -> Parts | None:
    if profile.longest_launch_seconds is None:
        return None
    terms, stores, _, _ = terms_and_stores(rows, [ix.Var(extent) for extent in (*rows.outer, *rows.inner)])
    turns = ix.ceil_div(code.length, code.team * code.width) + len(terms)  # a turn pays for combining each result
    return parts_of(groups, turns * cycles_of(terms, stores, group_size * code.width, profile), profile)


def row_kernel(rows: Rows, profile: Profile) -> Kernel:
    builder = KernelBuilder(profile)
    code = row_code(rows, builder)
    if profile.is_cpu:
        group_size, rows_per_group = 1, max(_CPU_ROW_ELEMENTS // size_hint(code.length), 1)
    else:
        group_size = profile.group_size if rows.interleaved else max(code.team, min(profile.group_size, 128))
        rows_per_group = group_size // code.team
    groups = ix.ceil_div(code.count, rows_per_group)
    kernel = builder.build(
        "generic/reduction",
        groups,
        group_size,
        name="rows",
        streaming="all",
        in_parts=_parts(rows, code, groups, group_size, profile),
        rows=code,
        rows_per_group=rows_per_group,
        interleaved=rows.interleaved,
    )
    return replace(kernel, is_memory_bound=True)
