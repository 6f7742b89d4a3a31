"""What the matmul tiles for tensor cores share. mma.cl says how they reach float32's accuracy."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, ClassVar

from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.costs import TensorCoreCosts
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.fragments import FRAGMENT_WORDS, fragment_format, template_values
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT32, Buffer
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import EXACT_RUN, Matmul, Problem
from onnxruntime_ep_opencl.kernels_cl.specs.tile import Tile
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import WeightLayout
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

MMA_LAYOUT = WeightLayout(8, 16)
_RUNS = {"fp32": 64, "exact": EXACT_RUN}  # tensor cores truncate as they add, so longer sums are finished outside them
_MOST_SPLIT_TILES = 256
_CACHED_WEIGHT_BYTES, _BAND = 24 << 20, 8
"""Larger weights would leave the cache between one row of tiles and the next, so bands of so many rows run together."""
_ARRIVALS = Buffer(INT32, _MOST_SPLIT_TILES, zeroed=True)
_REGISTERS = 65536  # of a compute unit
_RESERVED_BYTES = 2048  # of local memory, for each work-group


@dataclass(frozen=True)
class TensorCoreTile(Tile):
    occupancy: int
    """Work-groups that share a compute unit, and with it the registers and the local memory."""
    template: ClassVar[str]
    name: ClassVar[str]
    occupancies: ClassVar[int] = 1
    """How many of the highest values of `occupancy` are worth trying."""

    @property
    @abstractmethod
    def group_size(self) -> int: ...

    @property
    @abstractmethod
    def quads(self) -> tuple[int, int]:
        """What a work-item loads of each operand in a k-tile."""

    @abstractmethod
    def registers(self, problem: Problem) -> float: ...

    @property
    def slices(self) -> int:
        return 1

    def layout(self, matmul: Matmul) -> WeightLayout:
        return matmul.layout or MMA_LAYOUT

    def settings(self, matmul: Matmul, builder: KernelBuilder) -> dict[str, Any]:
        """What only this tile's template needs."""
        return {}

    @staticmethod
    def flushes(problem: Problem) -> bool:
        return problem.K > _RUNS.get(problem.arithmetic, math.inf)

    def room(self, profile: Profile) -> int:
        return profile.local_bytes // self.occupancy - _RESERVED_BYTES

    def _flush_every(self, matmul: Matmul) -> int:
        """After how many k-tiles the accumulators leave the tensor cores; 0 if only at the end."""
        run = _RUNS.get(matmul.arithmetic)
        if run is None or ix.always_below(matmul.K, run + 1):
            return 0
        # Truncation shrinks every float sum a little, which adds up over layers, so those leave after each k-tile.
        return run // self.K if matmul.arithmetic == "exact" else 1

    def iterations(self, depth: int) -> int:
        return math.ceil(math.ceil(math.ceil(depth / self.K) / self.split_k) / self.slices)

    def fits(self, problem: Problem, profile: Profile) -> bool:
        registers = self.registers(problem) + 8 * min(problem.left_loads - 1, 6)
        results = 4 * self.slices * self.M * (self.N + 8)
        return registers <= self.register_limit and results <= self.room(profile)

    def launched_items(self, profile: Profile) -> int:
        return self.group_size

    def registers_each(self, items: int) -> int:
        return min(_REGISTERS // (self.occupancy * items) // 8 * 8, 248 if items > self.group_size else 255)

    @cached_property
    def register_limit(self) -> int:
        return self.registers_each(self.group_size)

    def multiplying(self, problem: Problem, costs: TensorCoreCosts) -> float:
        products = self.M * self.N * self.K * self.slices * FRAGMENT_WORDS[problem.arithmetic]
        return products / 4096 * costs.multiply

    @abstractmethod
    def k_tile_cycles(self, problem: Problem, costs: TensorCoreCosts) -> tuple[float, float]:
        """How long a k-tile takes on an idle compute unit, and how long it keeps that unit busy."""

    def estimate(self, problem: Problem, profile: Profile, costs: TensorCoreCosts) -> float:
        area = self.M * self.N
        rounds = math.ceil(size_hint(self.count(problem)) * self.split_k / profile.info.compute_units)
        alone, busy = self.k_tile_cycles(problem, costs)
        iterations = self.iterations(problem.K)
        joining = 0 if self.split_k == 1 else costs.join + (self.split_k + 1) * area * costs.part
        storing = area * (self.slices + 4) * costs.result
        waiting = costs.start + joining + area / self.group_size * (costs.store + problem.has_residual * costs.residual)
        serial = iterations * costs.combined(alone, busy) + storing + waiting

        def wave(groups: int) -> float:
            return serial if groups == 1 else costs.combined(serial, groups * (iterations * busy + storing))

        waves, rest = divmod(rounds, self.occupancy)
        return waves * wave(self.occupancy) + (wave(rest) if rest else 0)

    def kernels(self, matmul: Matmul, profile: Profile, enabled: Index) -> list[Kernel]:
        builder = KernelBuilder(profile)
        columns = ix.ceil_div(matmul.N, self.N) * self.N
        left, right_at = self.define_left(matmul, builder), partial(matmul.right_at, layout=self.layout(matmul))
        right = self.define_quads(builder, "right", matmul, right_at, columns)
        tiles = self.count(matmul) * enabled
        weight_bytes = size_hint(matmul.N * matmul.K) * FRAGMENT_WORDS[matmul.arithmetic]
        band = _BAND if matmul.batch == 1 and weight_bytes > _CACHED_WEIGHT_BYTES else 1
        builder.limit_registers(self.registers_each(self.launched_items(profile)))
        kernel = builder.build(
            self.template,
            tiles * self.split_k,
            self.launched_items(profile),
            name=self.name,
            streaming="written",
            **self.geometry(matmul),
            **self.settings(matmul, builder),
            **template_values(fragment_format(matmul.arithmetic, matmul.K)),
            flush_every=self._flush_every(matmul),
            left=left,
            right=right,
            store_width=matmul.define_store(builder, widest=4),
            partial=Buffer(matmul.result_type, tiles * (self.split_k * self.M * self.N)),
            arrivals=_ARRIVALS,
            band=band,
        )
        return [replace(kernel, block=self.M if matmul.batch == band == 1 and matmul.reduction is None else 0)]


@cache  # every problem weighs much the same tiles, which keep what they have worked out
def _launched_as(shape: TensorCoreTile, split_k: int, occupancy: int) -> TensorCoreTile:
    return replace(shape, split_k=split_k, occupancy=occupancy)


def launchable(shapes: Iterable[TensorCoreTile], problem: Problem, profile: Profile) -> Iterator[Tile]:
    """Each shape with the split-K factors and occupancies that are worth trying."""
    units = profile.info.compute_units
    for shape in shapes:
        count = size_hint(shape.count(problem))
        may_split = count < min(units, _MOST_SPLIT_TILES)
        for split_k in (1, *(n for n in (2, 3, 4, 8) if may_split and problem.K >= 256 * n)):
            wanted = range(min(math.ceil(count * split_k / units), 8), 0, -1)
            tiles = (_launched_as(shape, split_k, occupancy) for occupancy in wanted)
            fitting = itertools.islice((tile for tile in tiles if tile.fits(problem, profile)), shape.occupancies)
            yield from reversed(list(fitting))
