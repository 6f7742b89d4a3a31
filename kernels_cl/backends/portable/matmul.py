"""Matmul tiles for any GPU: multiply-adds on register tiles, fed through local memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from onnxruntime_ep_opencl.kernels_cl.backends.portable.costs import PortableCosts
from onnxruntime_ep_opencl.kernels_cl.backends.portable.tile import (
    LAYOUT,
    MOST_OCCUPANCY,
    MULTIPLIERS,
    RegisterTile,
    result_registers,
    run_length,
)
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Arithmetic
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul, Problem
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile


@dataclass(frozen=True)
class PortableTile(RegisterTile):
    sliced_k: int = 1
    """Sliced-K: so many parts of the work-group each take a share of a k-tile."""
    halves: bool = False
    """Whether it multiplies in float16."""
    puts: range = range(0)
    """During which of an item's k the next slice is written to local memory; if none, after the last."""

    family = "portable"

    @property
    def variant(self) -> str:
        return "local half" if self.halves else "local"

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
        return math.gcd(LAYOUT.N, self.N) // 4

    @property
    def left_quads(self) -> int:
        return (self.M + self.skew) * self.K // 4

    @property
    def slice_quads(self) -> int:
        return self.left_quads + self.N * self.K // 4

    @property
    def slab(self) -> int:
        """How many of an item's rows the slices add up at once, in the memory that held the operands."""
        fitting = 2 * self.slice_quads // (self.group_size * self.item_columns // 4)
        return max(rows for rows in range(1, self.item_rows + 1) if self.item_rows % rows == 0 and rows <= fitting)

    @property
    def local_floats(self) -> int:
        return 2 * 4 * self.slice_quads + 4 * self.halves

    def flush_every(self, arithmetic: Arithmetic, multiplied_as: str) -> int:
        """After how many k-tiles an item flushes its accumulators to wider ones; 0 for never."""
        return run_length(arithmetic, multiplied_as) * self.sliced_k // self.K

    def fits(self, arithmetic: Arithmetic, profile: Profile) -> bool:
        return (
            self.group_size <= profile.group_size
            # Two k of each operand and a k-tile in flight need room too.
            and (profile.accumulators >= 64 or self.accumulators <= profile.accumulators - 32)
            and 4 * self.local_floats <= profile.local_bytes
            and max(self.M, self.N) <= profile.largest_tile
            and result_registers(self.accumulators, arithmetic, "half" if self.halves else "float")
            <= profile.accumulators
        )

    def _k_tile_cycles(self, problem: Problem, costs: PortableCosts) -> float:
        """What one item spends on a k-tile: multiplying, reading local memory, and its share of the fetching."""
        reads = self.item_rows + self.item_columns
        multiplying = self.K / self.sliced_k * (self.accumulators + costs.local_read * reads)
        multiplying *= costs.half_rate if self.halves else 1
        fetched = (self.M * (2 * problem.left_loads - 1) + self.N) * self.K / self.group_size
        branches = 0 if self.puts and problem.left_loads == 1 else costs.branches
        edges = costs.ragged if problem.N % self.N else 1
        shape = _SHAPES.get(replace(self, split_k=1, halves=False), 1)
        return (multiplying + costs.fetch * fetched + branches) * edges * shape

    def _cycles(self, problem: Problem, profile: Profile, costs: PortableCosts) -> float:
        k_tiles, k_tile = self._k_tiles(problem), self._k_tile_cycles(problem, costs)
        storing = self.accumulators * (costs.store / self.sliced_k + costs.slice_sum * (self.sliced_k > 1))

        def wave(groups: int) -> float:
            iterations = math.ceil(groups * self.group_size / MULTIPLIERS)
            return (
                k_tiles * math.hypot((iterations + costs.barrier) * k_tile, costs.latency)
                + iterations * storing
                + (costs.start + self.halves) * costs.latency
            )

        by_registers = profile.unit_registers // (self.group_size * min(2 * self.accumulators + 32, 256))
        occupancy = max(1, min(by_registers, profile.unit_local_bytes // (4 * self.local_floats), MOST_OCCUPANCY))
        groups = self._groups_per_unit(problem, profile)
        waves, rest = divmod(groups, occupancy)
        if waves and rest and self.accumulators >= 64:
            rest += 1  # large groups end together, so the first units to be free take more than their share
        cycles = waves * wave(occupancy) + (wave(rest) if rest else 0)
        if groups > occupancy and self.accumulators > 64:
            cycles *= costs.low_occupancy
        return cycles

    def _kernel(self, matmul: Matmul, parts: Matmul, profile: Profile, enabled: Index) -> Kernel:
        builder = KernelBuilder(profile)
        operands = {"left": self.define_left(matmul, builder), "right": self.define_right(matmul, builder)}
        # Without branches the last slice is fetched three times, which a costly operand would not repay.
        is_branchless = bool(self.puts) and matmul.left_loads == 1 and not profile.is_short_of_registers
        return self._build(
            "matmul", matmul, parts, builder, enabled, self.group_size, **operands, is_branchless=is_branchless
        )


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
}
"""Each with the time of its k-tile on an H100, over what the cost model counts."""
_NARROW = PortableTile(128, 4, 32, 1, 4, 4, sliced_k=4), PortableTile(64, 8, 32, 1, 4, 4, sliced_k=4)
"""For an image's last convolution, or one in small groups."""


def local_tiles(problem: Problem, halves: bool) -> Iterator[PortableTile]:
    tiles = [*_SHAPES, *(tile for tile in _NARROW if problem.N <= tile.N)]
    yield from tiles
    if halves:
        yield from (replace(tile, halves=True) for tile in tiles if tile.accumulators <= 64)
