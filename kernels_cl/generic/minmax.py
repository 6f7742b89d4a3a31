"""The least and the greatest element of a whole tensor, zero included, in one launch."""

from collections.abc import Callable, Sequence
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.codegen.emitter import runs_as_vectors
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import innermost, lane_of, vector_width
from onnxruntime_ep_opencl.kernels_cl.codegen.watchdog import cycles_of, parts_of
from onnxruntime_ep_opencl.kernels_cl.generic.memory_order import memory_order
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, INT32, Buffer, Expr, Store, named
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import unflatten
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_TALLY = Buffer(INT32, 3, zeroed=True)
_FEWEST_VECTORS = {True: 2048, False: 4}  # for each work-item, by whether it runs on a CPU
_GROUPS_PER_UNIT = 4


def minmax_kernel(
    shape: Sequence[Index],
    element: Callable[[Sequence[Index]], Expr],
    stores: Callable[[Expr, Expr], list[Store]],
    profile: Profile,
) -> Kernel:
    """Makes `stores(lowest, highest)` once. NaN is ignored."""
    order = memory_order(shape, element)
    walked = [shape[axis] for axis in order]

    def vector_of(width: int) -> tuple[ix.Var, Index, Expr]:
        vector, lane = ix.Var(ix.product(shape) // width, "vector"), lane_of(width)
        position = unflatten(vector * width + lane, walked)
        return vector, lane, element([position[order.index(axis)] for axis in range(len(shape))])

    width = vector_width(innermost(walked), profile)
    width = width if runs_as_vectors(vector_of(1)[2]) else 1
    vector, lane, value = vector_of(width)
    builder = KernelBuilder(profile)
    builder.load_hook("element", [vector], value, lane)
    limits = [named("lowest", FLOAT32), named("highest", FLOAT32)]
    builder.store_hook("finish", [], limits, stores(*limits))
    wanted = ix.ceil_div(vector.extent, profile.group_size * _FEWEST_VECTORS[profile.is_cpu])
    groups = ix.minimum(ix.maximum(wanted, 1), profile.info.compute_units * _GROUPS_PER_UNIT)
    share = ix.ceil_div(vector.extent, groups)
    values: dict[str, Any] = {"vectors": vector.extent, "share": share, "width": width, "tally": _TALLY}
    cycles = ix.ceil_div(share, profile.group_size) * cycles_of([value], [], profile.group_size * width, profile)
    parts = parts_of(groups, cycles, profile)
    values |= {"in_parts": parts, "all_groups": builder.size(groups) if parts else "get_num_groups(0)"}
    return builder.build("generic/minmax", groups, profile.group_size, name="value_range", **values)
