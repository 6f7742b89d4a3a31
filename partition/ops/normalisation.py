"""Softmax and the normalisations. Fusion makes each of them one pass over a row."""

from collections.abc import Sequence

from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT16, Expr, call, cast, equal, guarded, where, within
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.ir.tensor import Pointwise, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.group_statistics import group_statistics, has_long_groups
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.ops.reductions import REDUCTIONS, mean, without


@lowers("Softmax", "LogSoftmax")
def softmax(node: Node, x: Tensor, *, axis: int | None = None) -> Tensor:
    first = node.axis((1 if node.opset < 13 else -1) if axis is None else axis, x.rank)
    axes = range(first, x.rank) if node.opset < 13 else [first]
    if node.op_type == "Softmax":
        return algebra.softmax(x, axes, may_split=not node.profile.is_cpu)
    largest = algebra.reduce(x, axes, "max")
    total = algebra.reduce_terms(x.shape, axes, "add", lambda *at: call("exp", x[at] - largest[at]))
    logarithm = Pointwise(total.shape, lambda *at: call("log", total[at]))
    return Pointwise(x.shape, lambda *at: x[at] - largest[at] - logarithm[at])


def standardised(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with zero mean and unit variance over `axes`, the mean, and the inverse of the standard deviation."""
    centre = mean(x, axes)
    centred = Pointwise(x.shape, lambda *at: x[at] - centre[at])
    variance = mean(centred, axes, lambda value: value * value)
    inverse = Pointwise(variance.shape, lambda *at: 1 / call("sqrt", variance[at] + epsilon))
    return Pointwise(x.shape, lambda *at: centred[at] * inverse[at]), centre, inverse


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


def _per_channel(node: Node, x: Tensor, *vectors: Tensor) -> list[Tensor]:
    """Each of `vectors`, ready to be read at a position in `x`."""
    node.require(x.rank > 1, "the input {} has no channels", x.shape)
    for vector in vectors:
        node.require_shape(vector, x.shape[1:2], "a scale, bias or statistic")
    return [algebra.with_rank(_as_type(vector, x), x.rank, axis=1) for vector in vectors]


def _as_type(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor if tensor.dtype == like.dtype else Pointwise(tensor.shape, lambda *at: cast(tensor[at], like.dtype))


@lowers("BatchNormalization")
def batch_norm(
    node: Node,
    x: Tensor,
    *given: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Tensor]:
    if not spatial or (node.opset < 14 and node.wants(1)):
        raise Unsupported("BatchNormalization per activation, or for training before opset 14, is not implemented")
    shape, x = x.shape, algebra.with_rank(x, max(x.rank, 2), axis=0)
    scale, bias, centre, variance = _per_channel(node, x, *given)
    running = []
    if training_mode:
        axes, before = [0, *range(2, x.rank)], (centre, variance)
        centre = mean(x, axes)
        variance = mean(Pointwise(x.shape, lambda *at: x[at] - centre[at]), axes, lambda value: value * value)
        for old, new, like in zip(before, (centre, variance), given[2:], strict=True):
            blend = algebra.pointwise(node, lambda a, b: a * momentum + b * (1 - momentum), old, new)
            running.append(_as_type(without(blend, axes), like))
    factor = Pointwise(scale.shape, lambda *at: scale[at] / call("sqrt", variance[at] + epsilon))
    return [
        algebra.reshape(Pointwise(x.shape, lambda *at: (x[at] - centre[at]) * factor[at] + bias[at]), shape),
        *running,
    ]


def _in_groups(node: Node, x: Tensor, groups: Index, epsilon: float) -> Tensor:
    """`x` with zero mean and unit variance in each group of neighbouring channels."""
    members = x.shape[1] // groups
    if not has_long_groups(x, groups):
        grouped = algebra.reshape(x, (x.shape[0], groups, members, *x.shape[2:]))
        return algebra.reshape(standardised(grouped, range(2, grouped.rank), epsilon)[0], x.shape)
    x.is_half = node.declared_type(0) == FLOAT16
    centre, inverse = group_statistics(node, x, groups, epsilon)

    def element(image: Index, channel: Index, *pixel: Index) -> Expr:
        group = image, channel // members, 0, 0
        return (x[(image, channel, *pixel)] - centre[group]) * inverse[group]

    return Pointwise(x.shape, element)


def _scaled_by_group(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    members = x.shape[1] // scale.shape[1]

    def element(*at: Index) -> Expr:
        group = algebra.replaced(at, 1, at[1] // members)
        return x[at] * scale[group] + bias[group]

    return Pointwise(x.shape, element)


def _whole_groups(x: Tensor) -> Tensor | None:
    """The image that `x` is a view of, if each channel of `x` is some whole channels of that."""
    if not (isinstance(x, algebra.Reshaped) and x.origin.rank > 2 and x.origin.shape[0] == x.shape[0]):
        return None
    channels, groups = x.origin.shape[1], x.shape[1]
    return x.origin if isinstance(channels, int) and isinstance(groups, int) and channels % groups == 0 else None


@lowers("InstanceNormalization")
def instance_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    """Exporters write a group norm as this one between two Reshapes, which would hide the image's layout."""
    scale, bias = _per_channel(node, x, scale, bias)
    image = _whole_groups(x) or x
    if not (isinstance(x.shape[1], int) and has_long_groups(image, x.shape[1])):
        return scaled(node, standardised(x, range(2, x.rank), epsilon)[0], scale, bias)
    scale, bias = (algebra.with_rank(algebra.reshape(each, x.shape[1:2]), image.rank, axis=1) for each in (scale, bias))
    return algebra.reshape(_scaled_by_group(_in_groups(node, image, x.shape[1], epsilon), scale, bias), x.shape)


@lowers("GroupNormalization")
def group_norm(
    node: Node, x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    fits = x.rank > 1 and num_groups > 0 and node.guards.equal(x.shape[1] % num_groups, 0)
    node.require(fits, f"the channels of {{}} do not make {num_groups} groups", x.shape)
    result = _in_groups(node, x, num_groups, epsilon)
    if node.opset >= 21:
        return scaled(node, result, *_per_channel(node, x, scale, bias))
    by_group = algebra.full(algebra.replaced(x.shape, 1, num_groups), 0, x.dtype)
    return _scaled_by_group(result, *_per_channel(node, by_group, scale, bias))


@lowers("LpNormalization")
def lp_norm(node: Node, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise Unsupported("p must be 1 or 2")
    norm = REDUCTIONS[f"ReduceL{p}"](x, [node.axis(axis, x.rank)])
    return Pointwise(x.shape, lambda *at: where(equal(norm[at], 0), 0, x[at] / norm[at]))


@lowers("LRN")
def local_response_norm(
    node: Node, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    node.require(x.rank > 1 and size > 0, "the input {} has no channels, or the size is not positive", x.shape)

    def square(*at: Index) -> Expr:
        channel = at[1] + at[-1] - (size - 1) // 2
        value = guarded(within(channel, x.shape[1]), x[algebra.replaced(at[:-1], 1, channel)], 0)
        return value * value

    total = algebra.reduce_terms((*x.shape, size), [x.rank], "add", square)
    return Pointwise(x.shape, lambda *at: x[at] * call("pow", bias + alpha / size * total[(*at, 0)], -beta))


@lowers("MeanVarianceNormalization")
def mean_variance_norm(node: Node, x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    chosen = [node.axis(axis, x.rank) for axis in axes]
    centre = mean(x, chosen)
    centred = Pointwise(x.shape, lambda *at: x[at] - centre[at])
    variance = mean(centred, chosen, lambda value: value * value)
    return Pointwise(x.shape, lambda *at: centred[at] / (call("sqrt", variance[at]) + epsilon))
