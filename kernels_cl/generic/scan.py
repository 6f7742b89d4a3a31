"""The scan: running sums or products along rows."""

from collections.abc import Callable
from dataclasses import dataclass

from onnxruntime_ep_opencl.kernels_cl.codegen.emitter import c_type
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import power_of_two_from
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Expr, Store, call, named
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_SHORT_ROW, _MANY_ROWS = 32, 4096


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


def scan_kernel(scan: Scan, profile: Profile) -> Kernel:
    builder = KernelBuilder(profile)
    row, place = ix.Var(scan.rows, "row"), ix.Var(scan.length, "place")
    start = scan.start(row)
    left, right = named("left", start.dtype), named("right", start.dtype)
    builder.load_hook("start", [row], start)
    builder.load_hook("term", [row, place], scan.term(row, place))
    builder.load_hook("combine", [], call(scan.combine, left, right), values=[left, right])
    builder.store_hook("store", [row, place], [left], scan.stores(row, place, left))
    builder.store_hook("store_total", [row], [left], scan.total_stores(row, left))
    length = ix.size_hint(scan.length)
    is_shared = not profile.is_cpu and length > _SHORT_ROW and ix.size_hint(scan.rows) < _MANY_ROWS
    group_size = min(profile.group_size, power_of_two_from(length) if is_shared else 64)
    return builder.build(
        "generic/scan",
        scan.rows if is_shared else ix.ceil_div(scan.rows, group_size),
        group_size,
        scan=scan,
        is_shared=is_shared,
        type=c_type(start.dtype),
        in_order=start.dtype.kind == "f",
    )
