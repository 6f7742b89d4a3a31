"""The operators that ONNX Runtime's optimiser writes for diffusion models. The CPU provider has none of them."""

from typing import Any

from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.oplib.windows import channel_last
from onnxruntime_ep_opencl.partition.ops.transformer import plus


def _channel_second(node: Node, x: Tensor) -> Tensor:
    node.require(x.rank > 2, "{} is not [batch, ..., channels]", x.shape)
    order = (0, x.rank - 1, *range(1, x.rank - 1))
    if isinstance(x, Constant):
        return x.transformed("channel second", [x.shape[axis] for axis in order], lambda array: array.transpose(order))
    return algebra.transpose(x, order)


@lowers("com.microsoft.NhwcConv")
def nhwc_conv(node: Node, x: Tensor, weights: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    """The weights are channel-last too."""
    operands = _channel_second(node, x), _channel_second(node, weights)
    return algebra.transpose(node.lower_as("Conv", *operands, bias, **attributes), channel_last(x.rank))


@lowers("com.microsoft.GroupNorm", "com.microsoft.SkipGroupNorm")
def group_norm(
    node: Node,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    skip: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    groups: int,
    activation: int,
    epsilon: float = 1e-5,
    channels_last: int = 1,
) -> list[Tensor]:
    if activation not in (0, 1):
        raise Unsupported(f"the activation {activation} is not implemented")
    total = _channel_second(node, x) if channels_last else x
    if skip is not None and skip.rank == 2:
        skip = algebra.with_rank(skip, x.rank, axis=0)
    elif skip is not None and channels_last:
        skip = _channel_second(node, skip)
    total = plus(node, plus(node, total, skip), bias and algebra.with_rank(bias, x.rank, axis=1))
    result = node.lower_as("GroupNormalization", total, scale, shift, num_groups=groups, epsilon=epsilon)
    result = node.lower_as("Swish", result) if activation else result
    return [algebra.transpose(part, channel_last(x.rank)) if channels_last else part for part in (result, total)]


@lowers("com.microsoft.BiasSplitGelu")
def bias_split_gelu(node: Node, x: Tensor, bias: Tensor) -> Tensor:
    node.require(x.rank > 0 and node.guards.equal(x.shape[-1] % 2, 0), "the last axis of {} has no halves", x.shape)
    total, half = plus(node, x, bias), x.shape[-1] // 2
    value, gate = (algebra.narrow(total, x.rank - 1, start, half) for start in (0, half))
    return node.lower_as("Mul", value, node.lower_as("Gelu", gate))


@lowers("com.microsoft.BiasAdd")
def bias_add(node: Node, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return plus(node, plus(node, x, bias), skip)


@lowers("com.microsoft.GemmFastGelu")
def gemm_fast_gelu(node: Node, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return node.lower_as("Gelu", plus(node, algebra.matmul(node, x, weights), bias), approximate="tanh")
