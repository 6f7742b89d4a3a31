"""Softmax and the normalisations. Fusion makes each of them one pass over a row."""

from collections.abc import Sequence

from onnxruntime_ep_opencl.kernels_cl.expr import call
from onnxruntime_ep_opencl.partition import algebra
from onnxruntime_ep_opencl.partition.ops.reductions import mean
from onnxruntime_ep_opencl.partition.registry import Node, lowers
from onnxruntime_ep_opencl.partition.tensor import Map, Tensor


@lowers("Softmax")
def softmax(node: Node, x: Tensor, *, axis: int | None = None) -> Tensor:
    first = node.axis((1 if node.opset < 13 else -1) if axis is None else axis, x.rank)
    return algebra.softmax(x, range(first, x.rank) if node.opset < 13 else [first])


def standardised(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with zero mean and unit variance over `axes`, the mean, and the inverse of the standard deviation."""
    centre = mean(x, axes)
    centred = Map(x.shape, lambda *at: x[at] - centre[at])
    variance = mean(centred, axes, lambda value: value * value)
    inverse = Map(variance.shape, lambda *at: 1 / call("sqrt", variance[at] + epsilon))
    return Map(x.shape, lambda *at: centred[at] * inverse[at]), centre, inverse


def scaled(node: Node, x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    x = algebra.pointwise(node, lambda value, factor: value * factor, x, algebra.aligned(node, scale, x.shape))
    return x if bias is None else algebra.pointwise(node, lambda a, b: a + b, x, algebra.aligned(node, bias, x.shape))


@lowers("LayerNormalization")
def layer_norm(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    result, centre, inverse = standardised(x, range(node.axis(axis, x.rank), x.rank), epsilon)
    return [scaled(node, result, scale, bias), centre, inverse]
