"""Matmul for CPU devices: one work-item, wide vectors, and blocks that stay in cache."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.backends.cpu.addresses import LONGEST_SEGMENT, left_in_place, prefetches
from onnxruntime_ep_opencl.kernels_cl.backends.cpu.narrow import is_narrow, narrow_kernel
from onnxruntime_ep_opencl.kernels_cl.codegen.c_types import c_type
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import lane_of, vector_width
from onnxruntime_ep_opencl.kernels_cl.generic.memory_order import stride
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Expr, named, walk
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul, Problem
from onnxruntime_ep_opencl.kernels_cl.specs.tile import Tile
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import WeightLayout
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_REGISTERS = {4: 32, 8: 16, 16: 32}  # by lanes: NEON, AVX2 and AVX-512
_MOST_TILE_ROWS = 8  # each takes a register for its address
_BLOCK_ROWS, _BLOCK_COLUMNS, _BLOCK_DEPTH = 144, 256, LONGEST_SEGMENT


@dataclass(frozen=True)
class _RegisterTile:
    M: int
    vectors: int

    def cycles(self, rows: int, vectors: int) -> float:
        """For one k of the whole product. A core starts two multiply-adds a cycle, and needs eight under way."""
        loads = self.M + 2 * self.vectors  # weights come from further away
        return -(-rows // self.M) * -(-vectors // self.vectors) * (max(self.M * self.vectors, 8) + loads / 4) / 2


def _best_tile(matmul: Matmul, lanes: int) -> _RegisterTile:
    rows = matmul.M if isinstance(matmul.M, int) else math.lcm(*range(1, _MOST_TILE_ROWS + 1))
    vectors = -(-size_hint(matmul.N) // lanes)
    shapes = itertools.product(range(1, _MOST_TILE_ROWS + 1), range(1, 9))
    tiles = [_RegisterTile(high, wide) for high, wide in shapes if (high + 1) * wide < _REGISTERS[lanes]]
    return min(tiles, key=lambda tile: tile.cycles(rows, vectors))


def _blocks(matmul: Matmul, tile: _RegisterTile, profile: Profile, gathers: bool) -> tuple[Index, Index]:
    """Into how many blocks the rows and the columns are cut. Drivers give each core an equal number of blocks."""
    row_tiles, panels = ix.ceil_div(matmul.M, tile.M), ix.ceil_div(matmul.N, tile.vectors * profile.lanes)
    row_blocks = ix.ceil_div(row_tiles, _BLOCK_ROWS // tile.M)
    column_blocks = ix.ceil_div(panels, _BLOCK_COLUMNS // (tile.vectors * profile.lanes))
    cores = profile.info.compute_units
    if isinstance(matmul.batch, int):
        cores //= math.gcd(cores, matmul.batch)
    if not isinstance(panels, int) or not isinstance(column_blocks, int):
        return row_blocks, ix.minimum(ix.ceil_div(column_blocks, cores) * cores, panels)
    rows = size_hint(matmul.M)

    def rows_for(columns: int) -> Index:
        step = cores // math.gcd(cores, columns)
        return ix.minimum(ix.ceil_div(row_blocks, step) * step, row_tiles)

    def time(columns: int) -> float:
        """Of the busiest core, in multiply-adds for each k. Every block fetches its own part of both operands."""
        parts = size_hint(rows_for(columns))
        high, wide = rows / parts, -(-panels // columns) * tile.vectors
        return -(-parts * columns // cores) * (high * wide + high * (0.5 if gathers else 0.1) + wide * 12)

    best = min(range(column_blocks, min(panels, column_blocks + cores) + 1), key=time)
    return rows_for(best), best


def _right_operand(matmul: Matmul, batch: Index, column: Index, k: Index, layout: WeightLayout) -> Expr:
    """Packed weights, which lie elsewhere for another packing, are padded to whole tiles and need no guard."""
    own, other = (matmul.right(batch, column, k, choice) for choice in (layout, WeightLayout(1, 1)))
    is_packed = own.op == other.op == "load" and own.attr is not other.attr
    return own if is_packed else matmul.right_at(batch, column, k, layout)


def _runs_down(offsets: Sequence[Index], row: Index, other: Index) -> bool:
    """Whether neighbouring rows lie closer in memory than neighbours along the other axis."""
    moving = [offset for offset in offsets if stride(offset, row)]
    return bool(moving) and all(stride(offset, row) < stride(offset, other) for offset in moving)


def _left_runs_down(matmul: Matmul) -> bool:
    row, k = ix.Var(matmul.M), ix.Var(matmul.K)
    return _runs_down([node.args[0] for node in walk(matmul.left(0, row, k)) if node.op == "load"], row, k)


def _stores_down(matmul: Matmul, lanes: int) -> bool:
    row, column = ix.Var(matmul.M), ix.Var(matmul.N)
    offsets = [store.offset for store in matmul.stores_of(0, row, column)]
    return not ix.always_below(matmul.M, lanes) and _runs_down(offsets, row, column)


def _define_im2col(matmul: Matmul, builder: KernelBuilder) -> int:
    width = vector_width(matmul.depth_run, builder.profile)
    batch, row = ix.Var(matmul.batch, "batch"), ix.Var(matmul.M, "row")
    run, lane = ix.Var(matmul.K // width, "run"), lane_of(width)
    builder.load_hook("left", [batch, row, run], matmul.left(batch, row, run * width + lane), lane)
    return width


def _define_stores(matmul: Matmul, builder: KernelBuilder) -> dict[str, Any]:
    """If a row's length is no multiple of the lanes, `store_whole` takes its whole vectors and `store` the rest."""
    lanes = builder.profile.lanes
    if _stores_down(matmul, lanes):
        matmul.define_store(builder, widest=1)
        batch, column = ix.Var(matmul.batch, "batch"), ix.Var(matmul.N, "column")
        vector, lane = ix.Var(matmul.M // lanes, "vector"), lane_of(lanes)
        total = named("sum", matmul.result_type, lane)
        stores = matmul.stores(batch, vector * lanes + lane, column, total)
        builder.store_hook("store_down", [batch, vector, column], [total], stores, lane)
        return {"stores_down": True, "prefetch_results": ""}
    width = matmul.define_store(builder)
    if ix.always_below(matmul.N, lanes):
        return {"stores_down": False, "store_width": width, "has_whole_store": False, "prefetch_results": ""}
    batch, row = ix.Var(matmul.batch, "batch"), ix.Var(matmul.M, "row")
    vector, lane = ix.Var(matmul.N // lanes, "vector"), lane_of(lanes)
    total = named("sum", matmul.result_type, lane)
    stores = matmul.stores(batch, row, vector * lanes + lane, total)
    if width < lanes:
        builder.store_hook("store_whole", [batch, row, vector], [total], stores, lane)
    ahead = prefetches(builder, [store.value for store in stores], stores, lane, row)
    return {"stores_down": False, "store_width": width, "has_whole_store": width < lanes, "prefetch_results": ahead}


@dataclass(frozen=True)
class CpuBlock(Tile):
    """The only candidate: its register tile and its blocks follow from the sizes."""

    family = "cpu"

    def estimate(self, problem: Problem, profile: Profile, costs: tuple[()]) -> float:
        return math.prod(problem[:4]) / (2 * profile.lanes * profile.info.compute_units)

    def kernels(self, matmul: Matmul, profile: Profile, enabled: Index) -> list[Kernel]:
        return [_kernel(matmul, profile, enabled)]


CPU_BLOCK = CpuBlock(_BLOCK_ROWS, _BLOCK_COLUMNS, _BLOCK_DEPTH, 1)


def _kernel(matmul: Matmul, profile: Profile, enabled: Index) -> Kernel:
    lanes, builder = profile.lanes, KernelBuilder(profile)
    in_pairs = matmul.arithmetic == "exact" and lanes >= 8
    segment, find_segment = (not in_pairs and left_in_place(matmul, builder)) or (0, "")
    if is_narrow(matmul, segment, lanes):
        return narrow_kernel(matmul, builder, segment, find_segment).only_if(enabled)
    tile = _best_tile(matmul, lanes)
    tile_columns = tile.vectors * lanes
    panels = ix.ceil_div(matmul.N, tile_columns)
    batch, k, lane = ix.Var(matmul.batch, "batch"), ix.Var(matmul.K, "k"), lane_of(lanes)
    panel, vector = ix.Var(panels, "panel"), ix.Var(tile.vectors, "vector")
    right = _right_operand(
        matmul, batch, panel * tile_columns + vector * lanes + lane, k, WeightLayout(tile_columns, 1)
    )
    builder.load_hook("right", [batch, panel, vector, k], right, lane)
    right_in_place = not in_pairs and right.op == "load" and lane not in ix.free_in(right.args[0] - lane)

    block_depth = min(_BLOCK_DEPTH, max(matmul.K, 1)) if isinstance(matmul.K, int) else _BLOCK_DEPTH
    row_blocks, column_blocks = _blocks(matmul, tile, profile, gathers=not segment)
    return builder.build(
        "backends/cpu/matmul",
        matmul.batch * row_blocks * column_blocks * enabled,
        1,
        name="contraction_cpu",
        streaming="written",
        matmul=matmul,
        lanes=lanes,
        tile=tile,
        row_tiles=ix.ceil_div(matmul.M, tile.M),
        panels=panels,
        row_blocks=row_blocks,
        column_blocks=column_blocks,
        block_rows=_BLOCK_ROWS,
        block_vectors=_BLOCK_COLUMNS // lanes,
        block_depth=block_depth - block_depth % segment if segment else block_depth,
        in_pairs=in_pairs,
        segment=segment,
        find_segment=find_segment,
        left_width=0 if segment else _define_im2col(matmul, builder),
        left_runs_down=not segment and _left_runs_down(matmul),
        right_in_place=right_in_place,
        prefetch_right=prefetches(builder, [right], [], lane, k) if right_in_place else "",
        sum_type=c_type(matmul.result_type),
        **_define_stores(matmul, builder),
    )
