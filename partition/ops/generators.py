"""Operators whose elements follow from their positions."""

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    FLOAT64,
    INT64,
    Expr,
    call,
    cast,
    computed_as,
    equal,
    from_index,
    where,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.host_values import host_index
from onnxruntime_ep_opencl.partition.ir.tensor import Pointwise, Tensor
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.ops.arithmetic import plain_type


def _whole(value: Expr) -> Index | None:
    """A host value as an index, if it is an integer in every run."""
    if value.dtype.kind != "f":
        return host_index(value)
    if value.op == "cast" and value.args[0].op == "index":
        return value.args[0].args[0]
    return int(value.attr) if value.op == "const" and float(value.attr).is_integer() else None


@lowers("Range", moves_data=True)
def range_(node: Node, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    first, last, step = map(node.value, (start, limit, delta))
    node.require(not node.guards.holds(equal(step, 0)), "delta is 0")
    begin, end, stride = map(_whole, (first, last, step))
    if begin is None or end is None or stride is None:
        steps = (cast(last, FLOAT64) - cast(first, FLOAT64)) / cast(step, FLOAT64)
        count = host_index(cast(call("ceil", steps), INT64))
    elif node.guards.at_least(stride, 1):
        count = ix.ceil_div(end - begin, stride)
    else:
        count = ix.ceil_div(begin - end, -stride)
    return Pointwise([ix.maximum(count, 0)], lambda at: first + from_index(at, first.dtype) * step)


@lowers("EyeLike")
def eye_like(node: Node, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    wanted = x.dtype if dtype is None else computed_as(plain_type(dtype))
    node.require(x.rank == 2, "the input {} is not a matrix", x.shape)
    return Pointwise(x.shape, lambda row, column: cast(equal(from_index(column - row), k), wanted))


@lowers("Trilu", "com.microsoft.Trilu", moves_data=True)
def triangle(node: Node, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    node.require(x.rank > 1, "the input {} is not a matrix", x.shape)
    node.require(k is None or node.guards.equal(k.size, 1), "k is not a scalar")
    diagonal = 0 if k is None else k[[0] * k.rank]

    def element(*at: Index) -> Expr:
        offset = from_index(at[-1] - at[-2])
        return where(offset >= diagonal if upper else offset <= diagonal, x[at], 0)

    return Pointwise(x.shape, element)
