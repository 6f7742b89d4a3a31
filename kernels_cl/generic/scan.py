"""The scan: running sums or products along rows."""

from collections.abc import Callable
from dataclasses import dataclass

from onnxruntime_ep_opencl.kernels_cl.codegen.c_types import c_type
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import lane_of, power_of_two_from, vector_width
from onnxruntime_ep_opencl.kernels_cl.codegen.watchdog import cycles_of, parts_of
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, Buffer, Expr, Store, call, named
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_SHORT_ROW, _MANY_ROWS = 32, 4096
_CPU_BLOCK = 256
_COMBINING_CYCLES = 32  # for each element of a stretch


@dataclass(frozen=True)
class Scan:
    rows: Index
    length: Index
    combine: str
    start: Callable[[Index], Expr]
    term: Callable[[Index, Index], Expr]
    stores: Callable[[Index, Index, Expr], list[Store]]
    """Takes the row, the place in it, and the result up to and including that place."""
    total_stores: Callable[[Index, Expr], list[Store]] = lambda row, total: []
    interleaved: Index = 1
    """So many neighbours in memory belong to different rows."""


def scan_kernel(scan: Scan, profile: Profile) -> Kernel:
    builder, dtype = KernelBuilder(profile), scan.start(ix.Var(scan.rows)).dtype
    by_blocks = profile.is_cpu and scan.interleaved != 1
    width = vector_width(scan.interleaved, profile) if by_blocks and dtype == FLOAT32 else 1
    vector, lane, place = ix.Var(scan.rows // width, "row"), lane_of(width), ix.Var(scan.length, "place")
    row, left, right = vector * width + lane, named("left", dtype, lane), named("right", dtype, lane)
    builder.load_hook("start", [vector], scan.start(row), lane)
    builder.load_hook("term", [vector, place], term := scan.term(row, place), lane)
    builder.load_hook("combine", [], call(scan.combine, left, right), lane, [left, right])
    builder.store_hook("store", [vector, place], [left], stores := scan.stores(row, place, left), lane)
    builder.store_hook("store_total", [vector], [left], scan.total_stores(row, left), lane)
    if by_blocks:
        block = max(min(_CPU_BLOCK, size_hint(scan.interleaved)) // width, 1)
        groups, name = ix.ceil_div(vector.extent, block), c_type(dtype, width)
        return builder.build("generic/scan_cpu", groups, 1, scan=scan, vectors=vector.extent, block=block, type=name)
    length = size_hint(scan.length)
    is_shared = not profile.is_cpu and length > _SHORT_ROW and size_hint(scan.rows) < _MANY_ROWS
    group_size = min(profile.group_size, power_of_two_from(length) if is_shared else 64)
    groups = scan.rows if is_shared else ix.ceil_div(scan.rows, group_size)
    steps = ix.ceil_div(scan.length, group_size) if is_shared else scan.length
    cycles = cycles_of([term], stores, group_size, profile) + is_shared * group_size * _COMBINING_CYCLES
    return builder.build(
        "generic/scan",
        groups,
        group_size,
        in_parts=parts_of(groups, cycles, profile, steps),
        carried=Buffer(dtype, scan.rows),
        scan=scan,
        is_shared=is_shared,
        type=c_type(dtype),
        in_order=dtype.kind == "f",
    )
