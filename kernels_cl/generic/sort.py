"""The sort: the first elements of each row in a stable order."""

from collections.abc import Callable

from onnxruntime_ep_opencl.kernels_cl.codegen.emitter import c_type
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import power_of_two_from
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT32, Buffer, Expr, Store, equal, named
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile


def sort_kernel(
    rows: Index,
    length: Index,
    kept: Index,
    key: Callable[[Index, Index], Expr],
    stores: Callable[[Index, Index, Expr, Expr], list[Store]],
    descending: bool,
    profile: Profile,
) -> Kernel:
    """Calls `stores(row, rank, key, place)` for the first `kept` ranks. NaN is greater than everything else."""
    builder = KernelBuilder(profile)
    row, place, rank = ix.Var(rows, "row"), ix.Var(length, "place"), ix.Var(kept, "rank")
    value = key(row, place)
    left, right, source = named("left", value.dtype), named("right", value.dtype), named("source", INT32)
    low, high = (right, left) if descending else (left, right)
    builder.load_hook("key", [row, place], value)
    builder.load_hook("precedes", [], (low < high) | (equal(low, low) & ~equal(high, high)), values=[left, right])
    builder.store_hook("store", [row, rank], [left, source], stores(row, rank, left, source))
    return builder.build(
        "generic/sort",
        rows,
        min(profile.group_size, max(power_of_two_from(ix.size_hint(length)), 32)),
        length=length,
        kept=kept,
        type=c_type(value.dtype),
        keys=Buffer(value.dtype, 2 * rows * length),
        places=Buffer(INT32, 2 * rows * length),
    )
