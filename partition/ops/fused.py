"""The operators that ONNX Runtime's optimisers make of standard ones. They are taken apart, and fused anew."""

from collections.abc import Sequence
from typing import Any

from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.ir.tensor import Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.ops.transformer import plus

_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "HardSwish", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def _parameter_names(activation: str) -> Sequence[str]:
    if activation and activation not in _ACTIVATIONS:
        raise Unsupported(f"the activation {activation} is not implemented")
    return _ACTIVATIONS.get(activation, ())


@lowers("com.microsoft.FusedConv")
def fused_conv(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    parameters = dict(zip(_parameter_names(activation), activation_params, strict=False))
    result = plus(node, node.lower_as("Conv", x, weights, bias, **attributes), addend)
    return node.lower_as(activation, result, **parameters) if activation else result


@lowers("com.microsoft.FusedGemm")
def fused_gemm(node: Node, *operands: Tensor | None, activation: str = "", **attributes: Any) -> Tensor:
    names = [name for name in _parameter_names(activation) if f"activation_{name}" in attributes]
    parameters = {name: attributes[f"activation_{name}"] for name in names}
    own = {name: value for name, value in attributes.items() if not name.startswith("activation_")}
    result = node.lower_as("Gemm", *operands, **own)
    return node.lower_as(activation, result, **parameters) if activation else result


@lowers("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    node: Node,
    left: Tensor,
    right: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, transposed: int, rows_first: int) -> Tensor:
        if rows_first and x.rank > 2:
            x = algebra.transpose(x, [*range(1, x.rank - 1), 0, x.rank - 1])
        return algebra.swap_last(x) if transposed and x.rank > 1 else x

    result = algebra.matmul(node, arranged(left, transA, transBatchA), arranged(right, transB, transBatchB))
    return result if alpha == 1 else algebra.pointwise(node, lambda value: value * alpha, result)


@lowers("com.microsoft.FastGelu", "com.microsoft.BiasGelu")
def bias_gelu(node: Node, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return node.lower_as("Gelu", plus(node, x, bias), approximate="tanh" if node.op_type == "FastGelu" else "none")


@lowers("com.microsoft.QuickGelu")
def quick_gelu(node: Node, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    gate = node.lower_as("Sigmoid", algebra.pointwise(node, lambda value: value * alpha, x))
    return algebra.pointwise(node, lambda value, share: value * share, x, gate)


@lowers("com.microsoft.GatherND", "com.microsoft.Range")
def later_standardised(node: Node, *inputs: Tensor | None, **attributes: Any) -> Tensor:
    if node.op_type == "Range" and len(inputs) < 3:
        raise Unsupported("Range without a step is not implemented")
    return node.lower_as(node.op_type, *inputs, **attributes)
