"""Many rows times quantised weights on `wgmma`: the weights are unpacked in registers, on their way to the product."""

import math

from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.fragments import fragment_format, template_values
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.projection import UNIT, Projection, UnitPlace
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT16, FLOAT32, Buffer, named
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_ROWS, _K_TILE = 128, 128
_MOST_STAGES = 5
_PACKING_ITEMS = 256
_SHAPE_COSTS = {(2, 2): 1.0, (3, 1): 1.05, (2, 1): 1.15, (1, 1): 1.6}
"""By warp groups and blocks of 64 columns in each: the relative time of a column, which is less in a wider tile."""


def _slot(place: UnitPlace) -> Index:
    return place.word * 8 + place.item * 2 + place.half


def mixed_input_kernels(projection: Projection, profile: Profile, enabled: Index) -> list[Kernel]:
    if enabled == 0:
        return []
    row_tiles, k_tiles = ix.ceil_div(projection.M, _ROWS), -(-projection.K // _K_TILE)
    usual_row_tiles = row_tiles if isinstance(row_tiles, int) else 4

    def column_tiles(shape: tuple[int, int]) -> int:
        return -(-projection.N * projection.matrices // (64 * math.prod(shape)))

    def time(shape: tuple[int, int]) -> float:
        waves = -(-usual_row_tiles * column_tiles(shape) // profile.info.compute_units)
        return waves * math.prod(shape) * _SHAPE_COSTS[shape]

    warp_groups, blocks = min((shape for shape in _SHAPE_COSTS if shape[1] % projection.matrices == 0), key=time)
    packed = Buffer(FLOAT16, row_tiles * enabled * _ROWS * k_tiles * _K_TILE)

    def offset(row: Index, vector: Index) -> Index:
        """As wgmma.cl has its right operand."""
        position = row // _ROWS, vector // 8, row % _ROWS // 8, vector % 8, row % 8
        return flatten(position, (1, k_tiles * _K_TILE // 64, _ROWS // 8, 8, 8))

    units = k_tiles * _K_TILE // UNIT
    packing = projection.packing_kernel(profile, row_tiles * _ROWS, units, _slot, packed, offset, _PACKING_ITEMS)
    builder = KernelBuilder(profile)
    row, pair, lane = ix.Var(projection.M, "row"), ix.Var(projection.N // 2, "pair"), ix.Var(2)
    sums = [named(f"sum{number}", FLOAT32, lane) for number in range(projection.matrices)]
    builder.store_hook("store", [row, pair], sums, projection.stores(row, 2 * pair + lane, sums), lane)
    stage_bytes = 2 * _ROWS * _K_TILE
    kernel = builder.build(
        "backends/nvidia/mixed_input",
        row_tiles * enabled * column_tiles((warp_groups, blocks)),
        128 * warp_groups,
        projection=projection,
        tables=projection.define_weights(builder),
        packed=packed,
        rows=_ROWS,
        row_tiles=row_tiles,
        k_tile=_K_TILE,
        k_tiles=k_tiles,
        blocks=blocks,
        stages=min(profile.local_bytes // stage_bytes - 1, _MOST_STAGES),
        **template_values(fragment_format("fp16")),
    )
    return [packing.only_if(enabled), kernel]
