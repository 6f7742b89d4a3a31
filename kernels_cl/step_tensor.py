"""The tile steps for NVIDIA's tensor cores. templates/tensor_core.cl says how they reach float32's accuracy."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from onnxruntime_ep_opencl.kernels_cl import index as ix
from onnxruntime_ep_opencl.kernels_cl.contraction import EXACT_RUN, Contraction, Packing, Problem, Tile
from onnxruntime_ep_opencl.kernels_cl.expr import INT32, Buffer
from onnxruntime_ep_opencl.kernels_cl.index import Index
from onnxruntime_ep_opencl.kernels_cl.kernel import Kernel, KernelBuilder, lane_of
from onnxruntime_ep_opencl.kernels_cl.profiles import Profile
from onnxruntime_ep_opencl.kernels_cl.ptx import DEFER_BEGIN, DEFER_END

WORDS = {"fp32": 8, "tf32": 4, "fp16": 2, "exact": 2}
"""32-bit operand words that four values become."""
_PACKING = Packing(8, 4)
_FP32_RUN = 64  # tensor cores truncate as they add, so longer sums are finished outside them
_MOST_SPLIT_TILES = 256
_CACHE_BYTES = 40  # that a compute unit gets from the shared cache in a cycle
_LATENCY = 600


@dataclass(frozen=True)
class TensorTile(Tile):
    def _build(self, template: str, group_size: int, product: Contraction, profile: Profile, enabled: Index) -> Kernel:
        builder = KernelBuilder(profile)
        self.define_left(product, builder)
        batch, step = ix.Var(product.batch, "batch"), ix.Var(ix.ceil_div(product.depth, self.depth), "step")
        column = ix.Var(ix.ceil_div(product.columns, self.columns) * self.columns, "column")
        quad, lane = ix.Var(self.depth // 4, "quad"), lane_of(4)
        right = product.right_at(batch, column, step * self.depth + quad * 4 + lane, _PACKING)
        builder.load_hook("right", [batch, column, step, quad], right, lane)
        run = {"fp32": _FP32_RUN, "exact": EXACT_RUN}.get(product.arithmetic)
        is_short = run is None or ix.always_below(product.depth, run + 1)
        tiles = self.count(product) * enabled
        return builder.build(
            template,
            tiles * self.splits,
            group_size,
            **self.geometry(product),
            arithmetic=product.arithmetic,
            words=WORDS[product.arithmetic],
            run_steps=0 if is_short or run is None else max(run // self.depth, 1),
            store_width=product.define_store(builder, widest=4),
            partial=Buffer(product.result_type, tiles * (self.splits * self.rows * self.columns)),
            arrivals=Buffer(INT32, _MOST_SPLIT_TILES, zeroed=True),
            defer=(DEFER_BEGIN, DEFER_END),
        )

    def _rounds(self, problem: Problem, profile: Profile) -> tuple[int, int]:
        """The work-groups of the busiest compute unit, and the steps of each."""
        groups = ix.typical(self.count(problem)) * self.splits
        return math.ceil(groups / profile.info.compute_units), math.ceil(problem.depth / self.depth / self.splits)

    def _joining(self) -> float:
        return 0 if self.splits == 1 else 2500 + (self.splits + 1) * self.rows * self.columns * 4 / _CACHE_BYTES


@dataclass(frozen=True)
class WarpTile(TensorTile):
    """Each warp reads its operands straight from global memory: no barriers, which suits small products."""

    warp_rows: int
    warp_columns: int
    teams: int
    """Warps that share the depth of one warp's results."""

    @property
    def warps(self) -> int:
        return self.rows // self.warp_rows * (self.columns // self.warp_columns) * self.teams

    def estimate(self, problem: Problem, profile: Profile) -> float:
        rounds, steps = self._rounds(problem, profile)
        turns, words = math.ceil(steps / self.teams), WORDS[problem.arithmetic]
        loaded = (self.warp_rows + self.warp_columns) * self.depth / 32
        step = max(self.warp_rows * self.warp_columns * self.depth * words / 650, loaded * (1.5 + words / 2) + 20)
        registers = 40 + self.warp_rows * self.warp_columns / 16 + 3 * loaded
        resident = max(2048 // (self.warps * registers), 1)
        compute = rounds * self.warps / 4 * turns * step
        memory = rounds * steps * self.depth * (self.rows + self.columns) * 4 / _CACHE_BYTES
        finish = rounds * self.rows * self.columns * (self.teams + 4) / 24
        waiting = math.ceil(rounds / resident) * (turns * max(_LATENCY, step) + 2 * _LATENCY)
        return math.hypot(max(compute, memory) + finish, waiting) + self._joining()

    def kernels(self, product: Contraction, profile: Profile, enabled: Index) -> list[Kernel]:
        return [self._build("contraction_warps", 32 * self.warps, product, profile, enabled)]


@dataclass(frozen=True)
class WarpGroupTile(TensorTile):
    """Four warps multiply 64 rows at a time with `wgmma`, which reads the right operand from local memory."""

    def estimate(self, problem: Problem, profile: Profile) -> float:
        rounds, steps = self._rounds(problem, profile)
        words = WORDS[problem.arithmetic]
        is_long = problem.depth > _FP32_RUN and problem.arithmetic in ("fp32", "exact")
        registers = 100 + self.columns * (1 if is_long else 0.5)
        resident = max(65536 // (2 * self.rows * registers), 1)
        compute = self.rows * self.columns * self.depth * words / 4096
        memory = (self.rows + self.columns) * self.depth * 4 / _CACHE_BYTES
        busy = rounds * (steps * (max(compute, memory) + 0.3 * min(compute, memory)) + self.rows * self.columns / 5)
        waiting = math.ceil(rounds / resident) * (steps + 4) * _LATENCY
        return math.hypot(busy, waiting) + self._joining()

    def kernels(self, product: Contraction, profile: Profile, enabled: Index) -> list[Kernel]:
        return [self._build("contraction_warp_groups", 2 * self.rows, product, profile, enabled)]


def _warp_tiles(problem: Problem) -> Iterator[TensorTile]:
    for rows, columns, warp_rows, warp_columns in (
        (16, 16, 16, 16),
        (16, 32, 16, 32),
        (32, 16, 32, 16),
        (32, 32, 32, 32),
        (64, 32, 32, 32),
        (64, 16, 16, 16),
        (64, 32, 16, 32),
        (64, 64, 32, 32),
    ):
        for teams in (1, 2, 4, 8, 16):
            depth = 32 if problem.depth >= 32 * teams and warp_rows * warp_columns < 1024 else 16
            tile = WarpTile(rows, columns, depth, 1, warp_rows, warp_columns, teams)
            if (
                2 <= tile.warps <= (8 if warp_rows * warp_columns == 1024 else 16)
                and depth * (teams - 1) < problem.depth
            ):
                yield tile


def tensor_tiles(problem: Problem, profile: Profile) -> Iterator[Tile]:
    tiles = list(_warp_tiles(problem))
    if profile.warp_groups:
        depth = 64 if WORDS[problem.arithmetic] == 2 else 32
        tiles += [WarpGroupTile(128, columns, depth, 1) for columns in (32, 64, 96, 128)]
        tiles += [WarpGroupTile(64, columns, depth, 1) for columns in (32, 64, 128)]
    for tile in tiles:
        yield tile
        if ix.typical(tile.count(problem)) < min(profile.info.compute_units, _MOST_SPLIT_TILES):
            yield from (replace(tile, splits=splits) for splits in (2, 3, 4, 8) if problem.depth >= 256 * splits)
