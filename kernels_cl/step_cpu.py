"""The tile step for CPU devices: one work-item, wide vectors, operands packed to stay in cache."""

from onnxruntime_ep_opencl.kernels_cl import index as ix
from onnxruntime_ep_opencl.kernels_cl.contraction import EXACT_RUN, Contraction, Packing
from onnxruntime_ep_opencl.kernels_cl.emitter import c_type
from onnxruntime_ep_opencl.kernels_cl.kernel import Kernel, KernelBuilder, lane_of
from onnxruntime_ep_opencl.kernels_cl.pointwise import vector_width
from onnxruntime_ep_opencl.kernels_cl.profiles import Profile

_ACCUMULATORS = {4: 24, 8: 12, 16: 24}  # by lanes: NEON and AVX-512 have 32 vector registers, AVX2 has 16
_BLOCK_ROWS, _BLOCK_COLUMNS = 96, 256


def _even_part(total: int, largest: int) -> int:
    """The size of the fewest equal parts that are no larger than `largest`."""
    return -(-total // -(-total // largest))


def cpu_kernels(product: Contraction, profile: Profile) -> list[Kernel]:
    lanes, rows, columns = profile.lanes, ix.typical(product.rows), ix.typical(product.columns)
    vectors = _even_part(-(-columns // lanes), _ACCUMULATORS[lanes] // 6)
    tile_rows = min(_ACCUMULATORS[lanes] // vectors, 12, product.rows if isinstance(product.rows, int) else 12)
    tile_columns = vectors * lanes
    row_tiles = _even_part(-(-rows // tile_rows), _BLOCK_ROWS // tile_rows)
    panels = _even_part(-(-columns // tile_columns), _BLOCK_COLUMNS // tile_columns)
    if not isinstance(product.rows, int):
        row_tiles = _BLOCK_ROWS // tile_rows
    wanted_groups = 4 * profile.info.compute_units / ix.typical(product.batch)
    while panels > 1 and rows / (row_tiles * tile_rows) * columns / (panels * tile_columns) < wanted_groups / 2:
        panels = -(-panels // 2)
    row_blocks = ix.ceil_div(product.rows, row_tiles * tile_rows)
    column_blocks = ix.ceil_div(product.columns, panels * tile_columns)

    builder = KernelBuilder(profile)
    batch, row, k = ix.Var(product.batch, "batch"), ix.Var(product.rows, "row"), ix.Var(product.depth, "k")
    left_width = vector_width(product.depth_run, profile)
    run, lane = ix.Var(product.depth // left_width, "run"), lane_of(left_width)
    builder.load_hook("left", [batch, row, run], product.left(batch, row, run * left_width + lane), lane)
    panel, vector = ix.Var(ix.ceil_div(product.columns, tile_columns), "panel"), ix.Var(vectors, "vector")
    lane = lane_of(lanes)
    right = product.right_at(batch, panel * tile_columns + vector * lanes + lane, k, Packing(tile_columns, 1))
    builder.load_hook("right", [batch, panel, vector, k], right, lane)
    kernel = builder.build(
        "contraction_cpu",
        product.batch * row_blocks * column_blocks,
        1,
        product=product,
        lanes=lanes,
        vectors=vectors,
        tile_rows=tile_rows,
        row_tiles=row_tiles,
        panels=panels,
        row_blocks=row_blocks,
        column_blocks=column_blocks,
        block_depth=min(EXACT_RUN, max(product.depth, 1)) if isinstance(product.depth, int) else EXACT_RUN,
        left_width=left_width,
        reads_in_place=right.op == "load",
        store_width=product.define_store(builder),
        sum_type=c_type(product.result_type),
    )
    return [kernel]
