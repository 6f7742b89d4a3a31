"""Matmul tiles for any GPU: multiply-adds on register tiles, fed through local memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onnxruntime_ep_opencl.kernels_cl.backends.portable.costs import PortableCosts
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.operand_loads import define_operand
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import lane_of
from onnxruntime_ep_opencl.kernels_cl.generic.pointwise import pointwise_kernel
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Arithmetic, Buffer, Expr, Store, load
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import EXACT_RUN, Matmul, Problem
from onnxruntime_ep_opencl.kernels_cl.specs.tile import Tile
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import WeightLayout
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_LAYOUT = WeightLayout(32, 1)
_MULTIPLIERS, _MOST_OCCUPANCY = 128, 16  # of a compute unit
_MOST_FLUSHED_ACCUMULATORS = 64
_HALF_RUN = 16
"""Products that are added in float16 before their sum moves to a float32."""


@dataclass(frozen=True)
class PortableTile(Tile):
    item_rows: int
    item_columns: int
    sliced_k: int = 1
    """Sliced-K: so many parts of the work-group each take a share of a k-tile."""
    broadcasts: bool = False
    """Whether the right operand is passed around sub-groups of `down` items, and not through local memory."""
    halves: bool = False
    """Whether it multiplies in float16."""
    puts: range = range(0)
    """During which of an item's k the next slice is written to local memory; if none, after the last."""

    family = "portable"
    costs = PortableCosts()

    @property
    def across(self) -> int:
        return self.N // self.item_columns

    @property
    def down(self) -> int:
        return self.M // self.item_rows

    @property
    def accumulators(self) -> int:
        return self.item_rows * self.item_columns

    @property
    def group_size(self) -> int:
        return self.across * self.down * self.sliced_k

    @property
    def skew(self) -> int:
        """Quads of padding after every four k of the left operand, which spread its stores over the banks."""
        return max(1, 32 // self.K)

    @property
    def span(self) -> int:
        """Quads of the right operand that neighbouring items fetch side by side."""
        return math.gcd(_LAYOUT.N, self.N) // 4

    @property
    def left_quads(self) -> int:
        return (self.M + self.skew) * self.K // 4

    @property
    def slice_quads(self) -> int:
        return self.left_quads + (0 if self.broadcasts else self.N * self.K // 4)

    @property
    def slab(self) -> int:
        """How many of an item's rows the slices add up at once, in the memory that held the operands."""
        fitting = 2 * self.slice_quads // (self.group_size * self.item_columns // 4)
        return max(rows for rows in range(1, self.item_rows + 1) if self.item_rows % rows == 0 and rows <= fitting)

    @property
    def local_floats(self) -> int:
        return 2 * 4 * self.slice_quads + 2 * self.halves

    def flush_every(self, arithmetic: Arithmetic, multiplied_as: str) -> int:
        """After how many k-tiles an item flushes its accumulators to wider ones; 0 for never."""
        run = EXACT_RUN if arithmetic == "exact" else _HALF_RUN if multiplied_as == "half" else 0
        return run * self.sliced_k // self.K

    def fits(self, profile: Profile) -> bool:
        return (
            self.group_size <= profile.group_size
            and 4 * self.local_floats <= profile.local_bytes
            and max(self.M, self.N) <= profile.largest_tile
            and self.accumulators <= profile.accumulators
            and (not self.broadcasts or profile.sub_groups.width_of("broadcast") == self.down)
        )

    def _k_tile_cycles(self, problem: Problem, costs: PortableCosts) -> float:
        """What one item spends on a k-tile: multiplying, reading local memory, and its share of the fetching."""
        reads = self.item_rows + (0 if self.broadcasts else self.item_columns)
        multiplying = self.K / self.sliced_k * (self.accumulators + costs.local_read * reads)
        multiplying *= costs.half_rate if self.halves else 1
        fetched = (self.M * (2 * problem.left_loads - 1) + self.N) * self.K / self.group_size
        branches = 0 if self.puts and problem.left_loads == 1 else costs.branches
        edges = costs.ragged if problem.N % self.N else 1
        shape = _SHAPES.get(replace(self, split_k=1, halves=False), 1)
        return (multiplying + costs.fetch * fetched + branches) * edges * shape

    def estimate(self, problem: Problem, profile: Profile, costs: PortableCosts) -> float:
        k_tiles, k_tile = math.ceil(problem.K / self.K / self.split_k), self._k_tile_cycles(problem, costs)
        storing = self.accumulators * (costs.store / self.sliced_k + costs.slice_sum * (self.sliced_k > 1))

        def wave(groups: int) -> float:
            iterations = math.ceil(groups * self.group_size / _MULTIPLIERS)
            return (
                k_tiles * math.hypot((iterations + costs.barrier) * k_tile, costs.latency)
                + iterations * storing
                + (costs.start + self.halves) * costs.latency
            )

        by_registers = profile.unit_registers // (self.group_size * min(2 * self.accumulators + 32, 256))
        occupancy = max(1, min(by_registers, profile.unit_local_bytes // (4 * self.local_floats), _MOST_OCCUPANCY))
        groups = math.ceil(ix.size_hint(self.count(problem)) * self.split_k / profile.info.compute_units)
        waves, rest = divmod(groups, occupancy)
        if waves and rest and self.accumulators >= 64:
            rest += 1  # large groups end together, so the first units to be free take more than their share
        cycles = waves * wave(occupancy) + (wave(rest) if rest else 0)
        if groups > occupancy and self.accumulators > 64:
            cycles *= costs.low_occupancy
        parts = self.split_k * problem.batch * problem.M * problem.N / profile.info.compute_units
        return cycles + (costs.launch + costs.part * parts if self.split_k > 1 else 0)

    def kernels(self, matmul: Matmul, profile: Profile, enabled: Index) -> list[Kernel]:
        if self.split_k == 1:
            return [self._kernel(matmul, matmul, profile, enabled)]
        shape = (matmul.batch, matmul.M, matmul.N)
        partial = Buffer(matmul.result_type, self.split_k * ix.product(shape) * enabled)

        def offset(part: Index, batch: Index, row: Index, column: Index) -> Index:
            return ix.flatten((batch, part, row, column), (matmul.batch, self.split_k, *shape[1:]))

        def keep(part: Index, row: Index, column: Index, value: Expr) -> list[Store]:
            return [Store(partial, offset(part % self.split_k, part // self.split_k, row, column), value)]

        def finish(position: Sequence[Index]) -> list[Store]:
            first, *others = (load(partial, offset(part, *position)) for part in range(self.split_k))
            batch, row, column = position
            return matmul.stores(batch, row, column, sum(others, first))

        parts = replace(matmul, batch=matmul.batch * self.split_k, stores=keep)
        return [self._kernel(matmul, parts, profile, enabled), pointwise_kernel(shape, finish, profile, enabled)]

    def _kernel(self, matmul: Matmul, parts: Matmul, profile: Profile, enabled: Index) -> Kernel:
        builder = KernelBuilder(profile)
        left = self.define_left(matmul, builder)
        batch, k_tile = ix.Var(matmul.batch, "batch"), ix.Var(ix.ceil_div(matmul.K, self.K), "k_tile")
        quads = ix.ceil_div(matmul.N, 4)
        quad = ix.Var(quads, "quad")
        k, lane = ix.Var(self.K, "k"), lane_of(4)
        right = matmul.right_at(batch, quad * 4 + lane, k_tile * self.K + k, _LAYOUT)
        return builder.build(
            "backends/portable/matmul",
            self.count(parts) * enabled,
            self.group_size,
            name="contraction_portable",
            streaming="written",
            **self.geometry(matmul),
            last_quad=None if matmul.N % self.N == 0 else quads - 1,
            left=left,
            right=define_operand(builder, "right", [batch, quad, k_tile, k], k, right, lane),
            # Without branches the last slice is fetched three times, which a costly operand would not repay.
            is_branchless=bool(self.puts) and matmul.left_loads == 1,
            store_width=parts.define_store(builder, widest=4),
        )


_SMALLEST = PortableTile(16, 16, 4, 1, 4, 4)
_SHAPES = {
    PortableTile(128, 128, 16, 1, 8, 8, puts=range(12, 16)): 0.97,
    PortableTile(128, 64, 16, 1, 8, 8, puts=range(8, 16)): 0.97,
    PortableTile(128, 64, 16, 1, 8, 4, puts=range(12, 16)): 1,
    PortableTile(128, 48, 16, 1, 8, 12, puts=range(8, 14)): 0.875,
    PortableTile(96, 96, 16, 1, 12, 12, sliced_k=2, puts=range(5, 8)): 1.04,
    PortableTile(64, 96, 32, 1, 8, 12, sliced_k=2, puts=range(6, 14)): 0.92,
    PortableTile(64, 64, 16, 1, 8, 8, puts=range(8, 16)): 0.89,
    PortableTile(64, 64, 16, 1, 8, 4, puts=range(12, 16)): 0.97,
    PortableTile(64, 32, 32, 1, 8, 8, sliced_k=4, puts=range(4, 8)): 0.97,
    PortableTile(64, 32, 32, 1, 8, 4, sliced_k=4): 0.94,
    PortableTile(64, 32, 16, 1, 4, 4): 1.04,
    PortableTile(32, 32, 32, 1, 4, 8, sliced_k=4): 0.93,
    PortableTile(32, 32, 32, 1, 4, 4, sliced_k=4): 0.96,
    PortableTile(32, 32, 64, 1, 4, 4, sliced_k=4): 1.06,
    PortableTile(32, 32, 16, 1, 4, 4): 1.06,
    PortableTile(16, 32, 64, 1, 4, 4, sliced_k=8): 1.05,
    PortableTile(16, 16, 32, 1, 4, 4, sliced_k=4): 1.15,
    PortableTile(64, 64, 16, 1, 4, 8, broadcasts=True): 1,
    PortableTile(64, 32, 16, 1, 4, 8, broadcasts=True): 1,
}
"""Each with the time of its k-tile on an H100, over what the cost model counts. Sub-groups have not been timed."""


def portable_tiles(problem: Problem, profile: Profile) -> Iterator[Tile]:
    with_room_for_totals = [tile for tile in _SHAPES if tile.accumulators <= _MOST_FLUSHED_ACCUMULATORS]
    shapes = with_room_for_totals if problem.arithmetic == "exact" else list(_SHAPES)
    if profile.halves and problem.arithmetic == "fp16":
        shapes += [replace(tile, halves=True) for tile in with_room_for_totals]
    for tile in [tile for tile in shapes if tile.fits(profile)] or [_SMALLEST]:
        yield tile
        if ix.size_hint(tile.count(problem)) < 2 * profile.info.compute_units:
            yield from (replace(tile, split_k=split_k) for split_k in (2, 4, 8, 16) if problem.K >= 128 * split_k)
