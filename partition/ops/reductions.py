"""Reductions along axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from onnxruntime_ep_opencl.kernels_cl.generic.reduction import identity
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, INT64, Expr, call, cast, equal, from_index, where
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.tensor import HostTensor, Pointwise, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra, integers
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.ops.shapes import axes_of


def mean(x: Tensor, axes: Sequence[int], term: Callable[[Expr], Expr] | None = None) -> Tensor:
    total = algebra.reduce(x, axes, "add", term)
    count = from_index(ix.maximum(ix.product(x.shape[axis] for axis in axes), 1), total.dtype)
    return Pointwise(total.shape, lambda *at: total[at] / count)


def exact_mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """For a mean that the model sees, and may round down."""
    total = algebra.reduce(x, axes, "add")
    count = from_index(ix.maximum(ix.product(x.shape[axis] for axis in axes), 1), total.dtype)
    return Pointwise(total.shape, lambda *at: algebra.quotient(total[at], count))


def _then(function: str, x: Tensor) -> Tensor:
    return Pointwise(x.shape, lambda *at: call(function, x[at]))


def _sum_of_squares(x: Tensor, axes: Sequence[int]) -> Tensor:
    return algebra.reduce(x, axes, "add", lambda value: value * value)


def log_sum_exp(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """As two parts to be added: the largest finite element, and the rest."""
    largest = algebra.reduce(x, axes, "max")
    shift = Pointwise(largest.shape, lambda *at: where(call("abs", largest[at]) < math.inf, largest[at], 0))
    total = algebra.reduce_terms(x.shape, axes, "add", lambda *at: call("exp", x[at] - shift[at]))
    return shift, _then("log", total)


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    shift, rest = log_sum_exp(x, axes)
    return Pointwise(shift.shape, lambda *at: shift[at] + rest[at])


type _Reduce = Callable[[Tensor, Sequence[int]], Tensor]
_REAL: dict[str, _Reduce] = {
    "ReduceL2": lambda x, axes: _then("sqrt_exactly", _sum_of_squares(x, axes)),
    "ReduceLogSum": lambda x, axes: _then("log", algebra.reduce(x, axes, "add")),
    "ReduceLogSumExp": _log_sum_exp,
}
REDUCTIONS: dict[str, _Reduce] = _REAL | {
    "ReduceMean": exact_mean,
    "ReduceSum": lambda x, axes: algebra.reduce(x, axes, "add"),
    "ReduceProd": lambda x, axes: algebra.reduce(x, axes, "multiply"),
    "ReduceMax": lambda x, axes: algebra.reduce(x, axes, "max"),
    "ReduceMin": lambda x, axes: algebra.reduce(x, axes, "min"),
    "ReduceL1": lambda x, axes: algebra.reduce(x, axes, "add", lambda value: call("abs", value)),
    "ReduceSumSquare": _sum_of_squares,
}
_OF_INTEGERS: dict[str, _Reduce] = {
    "ReduceMean": integers.truncated_mean,
    "ReduceSum": integers.saturated_sum,
    "ReduceProd": integers.saturated_product,
    "ReduceL1": partial(integers.saturated_sum, term=integers.magnitude),
    "ReduceSumSquare": partial(integers.saturated_sum, term=integers.square),
}


def reduced(op_type: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Sizes do not overflow, and plain arithmetic keeps them simple."""
    may_overflow = x.dtype.kind in "iu" and op_type in _OF_INTEGERS and not isinstance(x, HostTensor)
    return (_OF_INTEGERS if may_overflow else REDUCTIONS)[op_type](x, axes)


def without(x: Tensor, axes: Sequence[int]) -> Tensor:
    return algebra.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


@lowers(*REDUCTIONS)
def reduce(
    node: Node,
    x: Tensor,
    given: Tensor | None = None,
    *,
    axes: Sequence[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    if node.op_type in _REAL:
        node.require_kind(x, "f")
    chosen = sorted(set(axes_of(node, given, axes, x.rank) or (() if noop_with_empty_axes else range(x.rank))))
    result = reduced(node.op_type, x, chosen)
    return result if keepdims else without(result, chosen)


def place_of_extreme(x: Tensor, axis: int, combine: str, last: bool = False) -> Tensor:
    best = algebra.reduce(x, [axis], combine)
    choose = "max" if last else "min"
    dtype = FLOAT32 if x.dtype == FLOAT32 and ix.always_below(x.shape[axis], 2**24) else INT64  # floats run as vectors

    def candidate(*at: Index) -> Expr:
        place = from_index(at[axis], dtype)
        return where(equal(x[at], best[at]) | ~equal(x[at], x[at]), place, identity(choose, place.dtype))

    found = algebra.reduce_terms(x.shape, [axis], choose, candidate)
    return Pointwise(found.shape, lambda *at: cast(found[at], INT64))


@lowers("ArgMax", "ArgMin")
def arg_extreme(node: Node, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    axis = node.axis(axis, x.rank)
    node.require(node.guards.at_least(x.shape[axis], 1), f"axis {axis} of {{}} is empty", x.shape)
    result = place_of_extreme(x, axis, "max" if node.op_type == "ArgMax" else "min", bool(select_last_index))
    return result if keepdims else without(result, [axis])


@lowers("Hardmax")
def hardmax(node: Node, x: Tensor, *, axis: int | None = None) -> Tensor:
    along = node.axis((1 if node.opset < 13 else -1) if axis is None else axis, x.rank)
    rows = algebra.reshape(x, (*x.shape[:along], ix.product(x.shape[along:]))) if node.opset < 13 else x
    best = place_of_extreme(rows, along, "max")
    return algebra.reshape(
        Pointwise(rows.shape, lambda *at: cast(equal(best[at], from_index(at[along])), x.dtype)), x.shape
    )
