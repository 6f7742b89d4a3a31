"""Matmul tiles for NVIDIA's tensor cores. mma.cl says how they reach float32's accuracy."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.fused_reduction import has_few_rows
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.ptx import DEFER_BEGIN, DEFER_END, REGISTER_LIMIT
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import power_of_two_from
from onnxruntime_ep_opencl.kernels_cl.generic.reduction import row_code
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT32, Arithmetic, Buffer
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import EXACT_RUN, Matmul, Problem, Tile, WeightLayout
from onnxruntime_ep_opencl.kernels_cl.target.profiles import Profile

FRAGMENT_WORDS = {"fp32": 8, "tf32": 4, "fp16": 2, "exact": 2}
"""The 32-bit words of an MMA fragment, which holds four values."""
_LAYOUT = WeightLayout(8, 16)
_RUNS = {"fp32": 64, "exact": EXACT_RUN}  # tensor cores truncate as they add, so longer sums are finished outside them
_MOST_SPLIT_TILES = 256
_ARRIVALS = Buffer(INT32, _MOST_SPLIT_TILES, zeroed=True)
_MOST_REDUCTION_PASSES = 2
_REGISTERS = 65536  # of a compute unit
_RESERVED_BYTES = 2048  # of local memory, for each work-group
_EXTRA_LOAD = 1.09  # the cost of each further load of a prologue, relative to the first
_SERIAL = 4.31  # how much longer a warp takes over its work than it keeps a compute unit busy
_LARGE_PRODUCT, _CROWDING = 1_000_000_000, 2  # from there on, warps that load for themselves wait for memory
_KINDS = {"fp32": ["tf32", "tf32", "bf16", "bf16"], "tf32": ["tf32", "tf32"], "fp16": ["f16"], "exact": ["f16"]}
"""The type of each pair of words."""


def tensor_settings(arithmetic: Arithmetic) -> dict[str, Any]:
    """What backends/nvidia/mma.cl needs."""
    return {
        "arithmetic": arithmetic,
        "words": FRAGMENT_WORDS[arithmetic],
        "kinds": _KINDS[arithmetic],
        "defer": (DEFER_BEGIN, DEFER_END),
    }


class Costs(NamedTuple):
    """Cycles, fitted to sweeps over the products of ResNet-50, MobileNetV2, BERT and ViT on an H100."""

    multiply: float
    """For 4,096 products of words."""
    left: float
    """For a warp to load and convert one quad of the left operand."""
    right: float
    k_tile: float
    start: float
    result: float
    store: float
    """How long a work-item waits for each of its results to be stored."""
    residual: float
    join: float
    part: float
    overlap: float
    """The norm that combines time spent working and time spent waiting."""

    def combined(self, *times: float) -> float:
        return sum(time**self.overlap for time in times) ** (1 / self.overlap)


@dataclass(frozen=True)
class TensorCoreTile(Tile):
    occupancy: int
    """Work-groups that share a compute unit, and with it the registers and the local memory."""
    template: ClassVar[str]
    name: ClassVar[str]
    costs: ClassVar[Costs]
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
        return matmul.layout or _LAYOUT

    def settings(self, matmul: Matmul, builder: KernelBuilder) -> dict[str, object]:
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

    @property
    def register_limit(self) -> int:
        return self.registers_each(self.group_size)

    def multiplying(self, problem: Problem) -> float:
        products = self.M * self.N * self.K * self.slices * FRAGMENT_WORDS[problem.arithmetic]
        return products / 4096 * self.costs.multiply

    @abstractmethod
    def k_tile_cycles(self, problem: Problem) -> tuple[float, float]:
        """How long a k-tile takes on an idle compute unit, and how long it keeps that unit busy."""

    def estimate(self, problem: Problem, profile: Profile) -> float:
        costs, area = self.costs, self.M * self.N
        rounds = math.ceil(ix.size_hint(self.count(problem)) * self.split_k / profile.info.compute_units)
        alone, busy = self.k_tile_cycles(problem)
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
        kernel = builder.build(
            self.template,
            tiles * self.split_k,
            self.launched_items(profile),
            name=self.name,
            streaming="written",
            **self.geometry(matmul),
            **self.settings(matmul, builder),
            **tensor_settings(matmul.arithmetic),
            flush_every=self._flush_every(matmul),
            left=left,
            right=right,
            store_width=matmul.define_store(builder, widest=4),
            partial=Buffer(matmul.result_type, tiles * (self.split_k * self.M * self.N)),
            arrivals=_ARRIVALS,
            register_limit=REGISTER_LIMIT.format(self.registers_each(self.launched_items(profile))),
        )
        return [replace(kernel, block=self.M if matmul.batch == 1 and matmul.reduction is None else 0)]


@dataclass(frozen=True)
class MmaTile(TensorCoreTile):
    """Each warp loads its own operands for `mma`: no barriers, which suits small products."""

    warp_rows: int
    warp_columns: int
    sliced_k: int
    """Sliced-K: so many warps share the K of one warp's results."""
    template = "backends/nvidia/matmul_mma"
    name = "contraction_warps"
    costs = Costs(0.982, 7.92, 6.07, 552, 1250, 0.0332, 1.6, 1.75, 2980, 0.0387, 2.43)

    @property
    def group_size(self) -> int:
        return 32 * (self.M // self.warp_rows) * (self.N // self.warp_columns) * self.sliced_k

    @property
    def slices(self) -> int:
        return self.sliced_k

    @property
    def quads(self) -> tuple[int, int]:
        return self.warp_rows * self.K // 128, self.warp_columns * self.K // 128

    def registers(self, problem: Problem) -> float:
        acc = self.warp_rows * self.warp_columns / 32 * (1 + self.flushes(problem))
        return 28 + acc + sum(self.quads) * (4 + FRAGMENT_WORDS[problem.arithmetic] * 16 / self.K)

    def estimate(self, problem: Problem, profile: Profile) -> float:
        return super().estimate(problem, profile) * (_CROWDING if math.prod(problem[:4]) > _LARGE_PRODUCT else 1)

    def reduction_team(self, columns: int) -> int | None:
        """Work-items for each row of a fused reduction, if this tile is quick with one."""
        team = min(max(self.group_size // self.M, power_of_two_from(columns // 32)), 32)
        return team if self.split_k == 1 and self.M * team <= _MOST_REDUCTION_PASSES * self.group_size else None

    def settings(self, matmul: Matmul, builder: KernelBuilder) -> dict[str, object]:
        if matmul.reduction is None:
            return {"reduction": None}
        code = row_code(matmul.reduction, builder, self.reduction_team(ix.size_hint(matmul.N)))
        return {"reduction": code, "fuses_reduction": has_few_rows(matmul)}

    def k_tile_cycles(self, problem: Problem) -> tuple[float, float]:
        costs, warps, multiplying = self.costs, self.group_size // 32, self.multiplying(problem)
        left = self.quads[0] * (1 + (problem.left_loads - 1) * _EXTRA_LOAD) * costs.left
        loading = (left + self.quads[1] * costs.right) * (0.8 if FRAGMENT_WORDS[problem.arithmetic] == 2 else 1)
        return costs.k_tile + (multiplying / warps + loading) * _SERIAL, multiplying + loading * warps


_WARP_SHAPES = (
    (16, 16, 16, 16),
    (16, 32, 16, 32),
    (32, 16, 32, 16),
    (32, 32, 32, 32),
    (32, 32, 32, 16),
    (32, 48, 32, 24),
    (64, 32, 32, 32),
    (64, 16, 16, 16),
    (64, 64, 32, 32),
)


def mma_shapes(problem: Problem) -> Iterator[TensorCoreTile]:
    for (rows, columns, warp_rows, warp_columns), sliced_k, depth in itertools.product(
        _WARP_SHAPES, (1, 2, 4, 8, 16), (16, 32)
    ):
        tile = MmaTile(rows, columns, depth, 1, 1, warp_rows, warp_columns, sliced_k)
        if 64 <= tile.group_size <= 512 and depth * sliced_k <= max(problem.K + 8, 16):
            yield tile


def launchable(shapes: Iterable[TensorCoreTile], problem: Problem, profile: Profile) -> Iterator[Tile]:
    """Each shape with the split-K factors and occupancies that are worth trying."""
    units = profile.info.compute_units
    for shape in shapes:
        count = ix.size_hint(shape.count(problem))
        may_split = count < min(units, _MOST_SPLIT_TILES)
        for split_k in (1, *(n for n in (2, 3, 4, 8) if may_split and problem.K >= 256 * n)):
            wanted = range(min(math.ceil(count * split_k / units), 8), 0, -1)
            tiles = (replace(shape, split_k=split_k, occupancy=occupancy) for occupancy in wanted)
            fitting = itertools.islice((tile for tile in tiles if tile.fits(problem, profile)), shape.occupancies)
            yield from reversed(list(fitting))
