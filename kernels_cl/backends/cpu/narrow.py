"""Matmul with too few columns to fill a vector, such as the last layer of an image model. Its vectors run along K."""

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import lane_of
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import EXACT_RUN, Matmul
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import WeightLayout

_ACCUMULATORS, _MOST_ROWS, _BLOCK_TILES = 12, 6, 32
_FEWEST_VECTORS = 3  # or adding up the lanes takes longer than the products


def is_narrow(matmul: Matmul, segment: int, lanes: int) -> bool:
    """`segment` is the length of the runs in which the left operand lies in memory, or 0."""
    if not (segment and segment % lanes == 0 and isinstance(matmul.N, int) and matmul.arithmetic != "exact"):
        return False
    return lanes // 4 >= matmul.N and _FEWEST_VECTORS <= ix.static(matmul.K) // lanes <= EXACT_RUN


def narrow_kernel(matmul: Matmul, builder: KernelBuilder, segment: int, find_segment: str) -> Kernel:
    lanes, columns = builder.profile.lanes, ix.static(matmul.N)
    batch, column = ix.Var(matmul.batch, "batch"), ix.Var(columns, "column")
    vector, lane = ix.Var(matmul.K // lanes, "vector"), lane_of(lanes)
    right = matmul.right(batch, column if columns > 1 else 0, vector * lanes + lane, WeightLayout(1, lanes))
    builder.load_hook("right", [batch, column, vector], right, lane)
    builder.define("unaligned", f"float{lanes}", lanes)
    matmul.define_store(builder, widest=1)
    tile_rows = min(_ACCUMULATORS // columns, _MOST_ROWS)
    blocks = ix.ceil_div(matmul.M, tile_rows * _BLOCK_TILES)
    return builder.build(
        "backends/cpu/narrow",
        matmul.batch * blocks,
        1,
        name="contraction_cpu",
        streaming="written",
        matmul=matmul,
        lanes=lanes,
        segment=segment,
        find_segment=find_segment,
        tile_rows=tile_rows,
        block_rows=tile_rows * _BLOCK_TILES,
        blocks=blocks,
    )
