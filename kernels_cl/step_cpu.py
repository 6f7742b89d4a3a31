"""The tile step for CPU devices: one work-item, wide vectors, and blocks that stay in cache."""

import itertools
import math
from dataclasses import dataclass

from onnxruntime_ep_opencl.kernels_cl import index as ix
from onnxruntime_ep_opencl.kernels_cl.contraction import EXACT_RUN, Contraction, Packing
from onnxruntime_ep_opencl.kernels_cl.emitter import Emitter, c_type
from onnxruntime_ep_opencl.kernels_cl.expr import FLOAT32, Buffer, Expr, named
from onnxruntime_ep_opencl.kernels_cl.index import Index
from onnxruntime_ep_opencl.kernels_cl.kernel import Kernel, KernelBuilder, lane_of
from onnxruntime_ep_opencl.kernels_cl.pointwise import vector_width
from onnxruntime_ep_opencl.kernels_cl.profiles import Profile

_REGISTERS = {4: 32, 8: 16, 16: 32}  # by lanes: NEON, AVX2 and AVX-512
_MOST_TILE_ROWS = 8  # each takes a register for its address
_BLOCK_ROWS, _BLOCK_COLUMNS, _BLOCK_DEPTH = 144, 256, EXACT_RUN
_SHORTEST_SEGMENT = 8
_ZEROS = Buffer(FLOAT32, _BLOCK_DEPTH, zeroed=True)
"""What a row reads where its window lies in the padding."""


@dataclass(frozen=True)
class _Tile:
    rows: int
    vectors: int

    def cycles(self, rows: int, vectors: int) -> float:
        """For one k of the whole product. A core starts two multiply-adds and two loads a cycle, and needs 8 under way."""
        loads = self.rows + 2 * self.vectors  # weights come from further away
        return -(-rows // self.rows) * -(-vectors // self.vectors) * (max(self.rows * self.vectors, 8) + loads / 4) / 2


def _best_tile(product: Contraction, lanes: int) -> _Tile:
    rows = product.rows if isinstance(product.rows, int) else math.lcm(*range(1, _MOST_TILE_ROWS + 1))
    vectors = -(-ix.typical(product.columns) // lanes)
    shapes = itertools.product(range(1, _MOST_TILE_ROWS + 1), range(1, 9))
    tiles = [_Tile(high, wide) for high, wide in shapes if (high + 1) * wide < _REGISTERS[lanes]]
    return min(tiles, key=lambda tile: tile.cycles(rows, vectors))


def _blocks(product: Contraction, tile: _Tile, profile: Profile, gathers: bool) -> tuple[Index, Index]:
    """Into how many blocks the rows and the columns are cut. Drivers give each core an equal number of blocks."""
    row_tiles, panels = ix.ceil_div(product.rows, tile.rows), ix.ceil_div(product.columns, tile.vectors * profile.lanes)
    row_blocks = ix.ceil_div(row_tiles, _BLOCK_ROWS // tile.rows)
    column_blocks = ix.ceil_div(panels, _BLOCK_COLUMNS // (tile.vectors * profile.lanes))
    cores = profile.info.compute_units
    if isinstance(product.batch, int):
        cores //= math.gcd(cores, product.batch)
    if not isinstance(panels, int) or not isinstance(column_blocks, int):
        return row_blocks, ix.minimum(ix.ceil_div(column_blocks, cores) * cores, panels)
    rows = ix.typical(product.rows)

    def rows_for(columns: int) -> Index:
        step = cores // math.gcd(cores, columns)
        return ix.minimum(ix.ceil_div(row_blocks, step) * step, row_tiles)

    def time(columns: int) -> float:
        """Of the busiest core, in multiply-adds for each k. Every block fetches its own part of both operands."""
        parts = ix.typical(rows_for(columns))
        high, wide = rows / parts, -(-panels // columns) * tile.vectors
        return -(-parts * columns // cores) * (high * wide + high * (0.5 if gathers else 0.1) + wide * 12)

    best = min(range(column_blocks, min(panels, column_blocks + cores) + 1), key=time)
    return rows_for(best), best


def _lies_in_memory(value: Expr, k: Index) -> bool:
    """Whether, for all `k` at once, `value` is either zero or one float after another."""
    if value.op == "guard":
        return k not in value.args[0].free and all(_lies_in_memory(side, k) for side in value.args[1:])
    if value.op == "load":
        return value.attr.dtype == FLOAT32 and k not in ix.free_in(value.args[0] - k)
    return value.op == "const" and value.attr == 0


def _emit_address(value: Expr, k: Index, emitter: Emitter, builder: KernelBuilder) -> None:
    if value.op == "guard":
        with emitter.block(f"if ({emitter.scalar(value.args[0])})"):
            _emit_address(value.args[1], k, emitter, builder)
        _emit_address(value.args[2], k, emitter, builder)
    elif value.op == "load":
        emitter.line(f"return {builder.buffer(value.attr)} + {emitter.index(value.args[0] - k)};")
    else:
        emitter.line(f"return {builder.buffer(_ZEROS)};")


def _left_in_place(product: Contraction, builder: KernelBuilder) -> tuple[int, str] | None:
    """If the left operand lies in memory in segments: their length, and the code that finds one."""
    depth = product.depth
    if not isinstance(depth, int):
        return None
    batch, row = ix.Var(product.batch, "batch"), ix.Var(product.rows, "row")
    for length in range(min(depth, _BLOCK_DEPTH), _SHORTEST_SEGMENT - 1, -1):
        if depth % length == 0:
            segment, k = ix.Var(depth // length, "segment") if length < depth else 0, ix.Var(length)
            value = product.left(batch, row, segment * length + k)
            if _lies_in_memory(value, k):
                emitter = Emitter(builder)
                _emit_address(value, k, emitter, builder)
                return length, emitter.take()
    return None


def _define_gather(product: Contraction, builder: KernelBuilder) -> int:
    width = vector_width(product.depth_run, builder.profile)
    batch, row = ix.Var(product.batch, "batch"), ix.Var(product.rows, "row")
    run, lane = ix.Var(product.depth // width, "run"), lane_of(width)
    builder.load_hook("left", [batch, row, run], product.left(batch, row, run * width + lane), lane)
    return width


def _define_whole_store(product: Contraction, builder: KernelBuilder) -> None:
    """`store_whole` takes the whole vectors of a row whose length is no multiple of them."""
    lanes = builder.profile.lanes
    batch, row = ix.Var(product.batch, "batch"), ix.Var(product.rows, "row")
    vector, lane = ix.Var(product.columns // lanes, "vector"), lane_of(lanes)
    total = named("sum", product.result_type, lane)
    stores = product.stores(batch, row, vector * lanes + lane, total)
    builder.store_hook("store_whole", [batch, row, vector], [total], stores, lane)


def cpu_kernels(product: Contraction, profile: Profile) -> list[Kernel]:
    lanes, builder = profile.lanes, KernelBuilder(profile)
    tile = _best_tile(product, lanes)
    tile_columns = tile.vectors * lanes
    panels = ix.ceil_div(product.columns, tile_columns)
    batch, k, lane = ix.Var(product.batch, "batch"), ix.Var(product.depth, "k"), lane_of(lanes)
    panel, vector = ix.Var(panels, "panel"), ix.Var(tile.vectors, "vector")
    right = product.right_at(batch, panel * tile_columns + vector * lanes + lane, k, Packing(tile_columns, 1))
    builder.load_hook("right", [batch, panel, vector, k], right, lane)

    segment, find_segment = _left_in_place(product, builder) or (0, "")
    block_depth = min(_BLOCK_DEPTH, max(product.depth, 1)) if isinstance(product.depth, int) else _BLOCK_DEPTH
    store_width = product.define_store(builder)
    has_whole_store = store_width < lanes and not ix.always_below(product.columns, lanes)
    if has_whole_store:
        _define_whole_store(product, builder)
    row_blocks, column_blocks = _blocks(product, tile, profile, gathers=not segment)
    kernel = builder.build(
        "contraction_cpu",
        product.batch * row_blocks * column_blocks,
        1,
        product=product,
        lanes=lanes,
        tile=tile,
        row_tiles=ix.ceil_div(product.rows, tile.rows),
        panels=panels,
        row_blocks=row_blocks,
        column_blocks=column_blocks,
        block_rows=_BLOCK_ROWS,
        block_vectors=_BLOCK_COLUMNS // lanes,
        block_depth=block_depth - block_depth % segment if segment else block_depth,
        segment=segment,
        find_segment=find_segment,
        left_width=0 if segment else _define_gather(product, builder),
        right_in_place=right.op == "load",
        store_width=store_width,
        has_whole_store=has_whole_store,
        sum_type=c_type(product.result_type),
    )
    return [kernel]
