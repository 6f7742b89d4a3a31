"""GEMV and small batches on tensor cores, whose time is that of reading the weights once."""

from typing import NamedTuple

from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.chains import stage_kernel
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.projection import UNIT, Projection, UnitPlace
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder, Stage
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT16, FLOAT32, Buffer, named
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

GEMV_ROWS = 64
_WARPS = 16
_BATCH_ROWS = 16
"""Rows that share a pass over the weights. The passes of more rows run side by side, and meet in the cache."""
_OCCUPANCY, _LOAD_REGISTERS = (2, 1), (27, 56)
"""For one row and for several: groups on a compute unit, and the registers of a work-item's loads in flight."""


class _Division(NamedTuple):
    """A warp takes `down` tiles over one of `sliced_k` parts of K: `rounds` times `ahead` units."""

    down: int
    sliced_k: int
    ahead: int
    rounds: int

    @property
    def units(self) -> int:
        return self.sliced_k * self.rounds * self.ahead


def _divide(projection: Projection, rows: int, profile: Profile) -> _Division:
    """As many warps as the device holds at once, each with as many loads in flight as its registers hold."""
    # Two tiles share what a warp fetches of the activations, unless that would leave compute units idle.
    down = 2 if rows > 1 and projection.matrices == 1 and projection.tiles > profile.info.compute_units else 1
    resident = _WARPS * profile.info.compute_units * _OCCUPANCY[rows > 1]
    warps_down = -(-projection.tiles // down)
    sliced_k = next((n for n in (16, 8, 4, 2) if warps_down * n <= resident and 2 * n <= projection.units), 1)
    share = -(-projection.units // sliced_k)
    registers = down * projection.matrices * (projection.bits // 2 + 1) + (8 if rows > 1 else 0)
    most = max(_LOAD_REGISTERS[rows > 1] // registers, 1)
    ahead = min(range(most, most // 2, -1), key=lambda count: -share % count) if share > most else share
    return _Division(down, sliced_k, ahead, -(-share // ahead))


def _slot(place: UnitPlace) -> Index:
    return place.item * 8 + place.word * 2 + place.half


def _kernels(projection: Projection, rows: int, profile: Profile, fewest: int, most: int) -> list[Kernel]:
    """One row is staged in local memory by every group. More are packed by a launch of their own."""
    if (enabled := ix.at_least(projection.M, fewest) - ix.at_least(projection.M, most + 1)) == 0:
        return []
    steps = {ix.at_least(projection.M, count): int(count <= fewest) for count in (1, 2, GEMV_ROWS + 1)}
    stage = Stage(_OCCUPANCY[rows > 1], {step: value for step, value in steps.items() if isinstance(step, ix.Atom)})
    builder, division = KernelBuilder(profile), _divide(projection, rows, profile)
    blocks = ix.ceil_div(projection.M, rows) if rows > 1 else 1
    kernels, tables = [], projection.define_weights(builder)
    for weights in (table.buffer for matrix in tables for table in matrix.values() if table.buffer):
        builder.buffer(weights)
    if rows == 1:
        values, early = projection.define_row(builder, division.units, _slot)
    else:
        packed = Buffer(FLOAT16, blocks * enabled * rows * division.units * UNIT)
        values, early = {"packed": packed}, builder.buffer_names

        def offset(row: Index, vector: Index) -> Index:
            return flatten((row // rows, vector // 4, row % rows, vector % 4), (1, division.units, rows, 4))

        packing = projection.packing_kernel(
            profile, projection.M, division.units, _slot, packed, offset, 32 * _WARPS, stage
        )
        kernels.append(packing.only_if(enabled))
    row, column = ix.Var(projection.M, "row"), ix.Var(projection.N // projection.neighbours, "column")
    sums = [named(f"sum{number}", FLOAT32) for number in range(projection.matrices * projection.neighbours)]
    builder.store_hook("store", [row, column], sums, projection.stores(row, column, sums))
    builder.limit_registers(profile.unit_registers // (32 * _WARPS * stage.occupancy))
    kernel = stage_kernel(
        builder,
        "gemv",
        blocks * enabled * -(-projection.tiles // (division.down * _WARPS // division.sliced_k)),
        32 * _WARPS,
        stage._replace(read_early=early),
        projection=projection,
        tables=tables,
        division=division,
        rows=rows,
        blocks=blocks,
        **values,
    )
    return [*kernels, kernel]


def gemv_kernels(projection: Projection, profile: Profile) -> list[Kernel]:
    return [*_kernels(projection, 1, profile, 1, 1), *_kernels(projection, _BATCH_ROWS, profile, 2, GEMV_ROWS)]
