"""Reductions along axes."""

from collections.abc import Callable, Sequence

from onnxruntime_ep_opencl.kernels_cl import index as ix
from onnxruntime_ep_opencl.kernels_cl.expr import Expr, equal, from_index, where
from onnxruntime_ep_opencl.kernels_cl.index import Index
from onnxruntime_ep_opencl.kernels_cl.rows import identity
from onnxruntime_ep_opencl.partition import algebra
from onnxruntime_ep_opencl.partition.ops.shapes import axes_of
from onnxruntime_ep_opencl.partition.registry import Node, lowers
from onnxruntime_ep_opencl.partition.tensor import Map, Tensor


def mean(x: Tensor, axes: Sequence[int], term: Callable[[Expr], Expr] | None = None) -> Tensor:
    total = algebra.reduce(x, axes, "add", term)
    count = from_index(ix.product(x.shape[axis] for axis in axes), total.dtype)
    return Map(total.shape, lambda *at: total[at] / count)


_REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "ReduceMean": mean,
    "ReduceSum": lambda x, axes: algebra.reduce(x, axes, "add"),
    "ReduceMax": lambda x, axes: algebra.reduce(x, axes, "max"),
    "ReduceMin": lambda x, axes: algebra.reduce(x, axes, "min"),
}


def without(reduced: Tensor, axes: Sequence[int]) -> Tensor:
    return algebra.reshape(reduced, [extent for axis, extent in enumerate(reduced.shape) if axis not in axes])


@lowers(*_REDUCTIONS)
def reduce(
    node: Node,
    x: Tensor,
    given: Tensor | None = None,
    *,
    axes: Sequence[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    chosen = sorted(set(axes_of(node, given, axes, x.rank) or (() if noop_with_empty_axes else range(x.rank))))
    result = _REDUCTIONS[node.op_type](x, chosen)
    return result if keepdims else without(result, chosen)


@lowers("ArgMax", "ArgMin")
def arg_extreme(node: Node, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    axis = node.axis(axis, x.rank)
    best = algebra.reduce(x, [axis], "max" if node.op_type == "ArgMax" else "min")
    choose = "max" if select_last_index else "min"

    def candidate(*at: Index) -> Expr:
        place = from_index(at[axis])
        return where(equal(x[at], best[at]) | ~equal(x[at], x[at]), place, identity(choose, place.dtype))

    result = algebra.reduce_terms(x.shape, [axis], choose, candidate)
    return result if keepdims else without(result, [axis])
