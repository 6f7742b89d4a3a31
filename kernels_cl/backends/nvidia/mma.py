"""The tile steps for NVIDIA's tensor cores. backends/nvidia/mma.cl says how they reach float32's accuracy."""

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
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import EXACT_RUN, Matmul, Packing, Problem, Tile
from onnxruntime_ep_opencl.kernels_cl.target.profiles import Profile

WORDS = {"fp32": 8, "tf32": 4, "fp16": 2, "exact": 2}
"""32-bit operand words that four values become."""
_PACKING = Packing(8, 16)
_RUNS = {"fp32": 64, "exact": EXACT_RUN}  # tensor cores truncate as they add, so longer sums are finished outside them
_MOST_SPLIT_TILES = 256
_ARRIVALS = Buffer(INT32, _MOST_SPLIT_TILES, zeroed=True)
_MOST_TAIL_TURNS = 2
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
        "words": WORDS[arithmetic],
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
    step: float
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
class TensorTile(Tile):
    resident: int
    """Work-groups that share a compute unit, and with it the registers and the local memory."""
    template: ClassVar[str]
    name: ClassVar[str]
    costs: ClassVar[Costs]
    residencies: ClassVar[int] = 1
    """How many of the highest values of `resident` are worth trying."""

    @property
    @abstractmethod
    def group_size(self) -> int: ...

    @property
    @abstractmethod
    def quads(self) -> tuple[int, int]:
        """What a work-item loads of each operand in a step."""

    @abstractmethod
    def registers(self, problem: Problem) -> float: ...

    @property
    def team_count(self) -> int:
        return 1

    def packing(self, product: Matmul) -> Packing:
        return product.packing or _PACKING

    def settings(self, product: Matmul, builder: KernelBuilder) -> dict[str, object]:
        """What only this tile's template needs."""
        return {}

    @staticmethod
    def keeps_totals(problem: Problem) -> bool:
        return problem.depth > _RUNS.get(problem.arithmetic, math.inf)

    def room(self, profile: Profile) -> int:
        return profile.local_bytes // self.resident - _RESERVED_BYTES

    def _run_steps(self, product: Matmul) -> int:
        """After how many steps the sums leave the tensor cores; 0 if only at the end."""
        run = _RUNS.get(product.arithmetic)
        if run is None or ix.always_below(product.depth, run + 1):
            return 0
        # Truncation shrinks every float sum a little, which adds up over layers, so those leave after each step.
        return run // self.depth if product.arithmetic == "exact" else 1

    def turns(self, depth: int) -> int:
        return math.ceil(math.ceil(math.ceil(depth / self.depth) / self.splits) / self.team_count)

    def fits(self, problem: Problem, profile: Profile) -> bool:
        registers = self.registers(problem) + 8 * min(problem.left_loads - 1, 6)
        results = 4 * self.team_count * self.rows * (self.columns + 8)
        return registers <= self.register_limit and results <= self.room(profile)

    def launched_items(self, profile: Profile) -> int:
        return self.group_size

    def registers_each(self, items: int) -> int:
        return min(_REGISTERS // (self.resident * items) // 8 * 8, 248 if items > self.group_size else 255)

    @property
    def register_limit(self) -> int:
        return self.registers_each(self.group_size)

    def multiplying(self, problem: Problem) -> float:
        products = self.rows * self.columns * self.depth * self.team_count * WORDS[problem.arithmetic]
        return products / 4096 * self.costs.multiply

    @abstractmethod
    def step_cycles(self, problem: Problem) -> tuple[float, float]:
        """How long a step takes on an idle compute unit, and how long it keeps that unit busy."""

    def estimate(self, problem: Problem, profile: Profile) -> float:
        costs, area = self.costs, self.rows * self.columns
        rounds = math.ceil(ix.size_hint(self.count(problem)) * self.splits / profile.info.compute_units)
        alone, busy = self.step_cycles(problem)
        turns = self.turns(problem.depth)
        joining = 0 if self.splits == 1 else costs.join + (self.splits + 1) * area * costs.part
        storing = area * (self.team_count + 4) * costs.result
        waiting = costs.start + joining + area / self.group_size * (costs.store + problem.has_residual * costs.residual)
        serial = turns * costs.combined(alone, busy) + storing + waiting

        def wave(groups: int) -> float:
            return serial if groups == 1 else costs.combined(serial, groups * (turns * busy + storing))

        waves, rest = divmod(rounds, self.resident)
        return waves * wave(self.resident) + (wave(rest) if rest else 0)

    def kernels(self, product: Matmul, profile: Profile, enabled: Index) -> list[Kernel]:
        builder = KernelBuilder(profile)
        columns = ix.ceil_div(product.columns, self.columns) * self.columns
        left, right_at = self.define_left(product, builder), partial(product.right_at, packing=self.packing(product))
        right = self.define_quads(builder, "right", product, right_at, columns)
        tiles = self.count(product) * enabled
        kernel = builder.build(
            self.template,
            tiles * self.splits,
            self.launched_items(profile),
            name=self.name,
            streaming="written",
            **self.geometry(product),
            **self.settings(product, builder),
            **tensor_settings(product.arithmetic),
            run_steps=self._run_steps(product),
            left=left,
            right=right,
            store_width=product.define_store(builder, widest=4),
            partial=Buffer(product.result_type, tiles * (self.splits * self.rows * self.columns)),
            arrivals=_ARRIVALS,
            register_limit=REGISTER_LIMIT.format(self.registers_each(self.launched_items(profile))),
        )
        return [replace(kernel, block=self.rows if product.batch == 1 and product.tail is None else 0)]


@dataclass(frozen=True)
class WarpTile(TensorTile):
    """Each warp loads its own operands for `mma`: no barriers, which suits small products."""

    warp_rows: int
    warp_columns: int
    teams: int
    """Warps that share the depth of one warp's results."""
    template = "backends/nvidia/matmul_mma"
    name = "contraction_warps"
    costs = Costs(0.982, 7.92, 6.07, 552, 1250, 0.0332, 1.6, 1.75, 2980, 0.0387, 2.43)

    @property
    def group_size(self) -> int:
        return 32 * (self.rows // self.warp_rows) * (self.columns // self.warp_columns) * self.teams

    @property
    def team_count(self) -> int:
        return self.teams

    @property
    def quads(self) -> tuple[int, int]:
        return self.warp_rows * self.depth // 128, self.warp_columns * self.depth // 128

    def registers(self, problem: Problem) -> float:
        sums = self.warp_rows * self.warp_columns / 32 * (1 + self.keeps_totals(problem))
        return 28 + sums + sum(self.quads) * (4 + WORDS[problem.arithmetic] * 16 / self.depth)

    def estimate(self, problem: Problem, profile: Profile) -> float:
        return super().estimate(problem, profile) * (_CROWDING if math.prod(problem[:4]) > _LARGE_PRODUCT else 1)

    def tail_team(self, columns: int) -> int | None:
        """Work-items for each row of a tail, if this tile is quick with one."""
        team = min(max(self.group_size // self.rows, power_of_two_from(columns // 32)), 32)
        return team if self.splits == 1 and self.rows * team <= _MOST_TAIL_TURNS * self.group_size else None

    def settings(self, product: Matmul, builder: KernelBuilder) -> dict[str, object]:
        if product.tail is None:
            return {"tail": None}
        code = row_code(product.tail, builder, self.tail_team(ix.size_hint(product.columns)))
        return {"tail": code, "has_tail": has_few_rows(product)}

    def step_cycles(self, problem: Problem) -> tuple[float, float]:
        costs, warps, multiplying = self.costs, self.group_size // 32, self.multiplying(problem)
        left = self.quads[0] * (1 + (problem.left_loads - 1) * _EXTRA_LOAD) * costs.left
        loading = (left + self.quads[1] * costs.right) * (0.8 if WORDS[problem.arithmetic] == 2 else 1)
        return costs.step + (multiplying / warps + loading) * _SERIAL, multiplying + loading * warps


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


def warp_shapes(problem: Problem) -> Iterator[TensorTile]:
    for (rows, columns, warp_rows, warp_columns), teams, depth in itertools.product(
        _WARP_SHAPES, (1, 2, 4, 8, 16), (16, 32)
    ):
        tile = WarpTile(rows, columns, depth, 1, 1, warp_rows, warp_columns, teams)
        if 64 <= tile.group_size <= 512 and depth * teams <= max(problem.depth + 8, 16):
            yield tile


def launchable(shapes: Iterable[TensorTile], problem: Problem, profile: Profile) -> Iterator[Tile]:
    """Each shape with the splits and residencies that are worth trying."""
    units = profile.info.compute_units
    for shape in shapes:
        count = ix.size_hint(shape.count(problem))
        may_split = count < min(units, _MOST_SPLIT_TILES)
        for splits in (1, *(n for n in (2, 3, 4, 8) if may_split and problem.depth >= 256 * n)):
            wanted = range(min(math.ceil(count * splits / units), 8), 0, -1)
            tiles = (replace(shape, splits=splits, resident=resident) for resident in wanted)
            fitting = itertools.islice((tile for tile in tiles if tile.fits(problem, profile)), shape.residencies)
            yield from reversed(list(fitting))
