"""Activation functions."""

import math
from collections.abc import Callable

from onnxruntime_ep_opencl.kernels_cl.ir.expr import Expr, call, const, where
from onnxruntime_ep_opencl.partition.ir.tensor import Tensor
from onnxruntime_ep_opencl.partition.oplib.algebra import pointwise
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers


def logistic(x: Expr) -> Expr:
    return 1 / (1 + call("exp", -x))


def softplus(x: Expr) -> Expr:
    return call("max", x, 0) + call("log1p", call("exp", -call("abs", x)))


def hard_sigmoid(x: Expr, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return call("max", call("min", alpha * x + beta, 1), 0)


def elu(x: Expr, alpha: float = 1.0) -> Expr:
    return where(x < 0, alpha * call("expm1", x), x)


def shrink(x: Expr, bias: float = 0.0, lambd: float = 0.5) -> Expr:
    return where(x < -lambd, x + bias, where(x > lambd, x - bias, const(0, x.dtype)))


def leaky_relu(x: Expr, alpha: float = 0.01) -> Expr:
    return where(x < 0, alpha * x, x)


def thresholded_relu(x: Expr, alpha: float = 1.0) -> Expr:
    return where(x > alpha, x, 0)


def celu(x: Expr, alpha: float = 1.0) -> Expr:
    return call("max", x, 0) + call("min", alpha * call("expm1", x / alpha), 0)


def selu(x: Expr, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Expr:
    return gamma * elu(x, alpha)


def swish(x: Expr, alpha: float = 1.0) -> Expr:
    return x * logistic(alpha * x)


def tanh_gelu(x: Expr) -> Expr:
    return 0.5 * x * (1 + call("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


ACTIVATIONS: dict[str, Callable[..., Expr]] = {
    "Relu": lambda x: call("max", x, 0),
    "Sigmoid": logistic,
    "Tanh": lambda x: call("tanh", x),
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + call("abs", x)),
    "LeakyRelu": leaky_relu,
    "ThresholdedRelu": thresholded_relu,
    "Elu": elu,
    "Celu": celu,
    "Selu": selu,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": lambda x: x * hard_sigmoid(x, 1 / 6, 0.5),
    "Mish": lambda x: x * call("tanh", softplus(x)),
    "Swish": swish,
    "Shrink": shrink,
    "Affine": lambda x, alpha, beta: alpha * x + beta,
    "ScaledTanh": lambda x, alpha, beta: alpha * call("tanh", beta * x),
}


@lowers(*ACTIVATIONS.keys() - {"Affine", "ScaledTanh"})  # these two exist only inside recurrent layers
def activate(node: Node, x: Tensor, **parameters: float) -> Tensor:
    node.require_kind(x, "fi" if node.op_type == "Relu" else "f")
    parameters.pop("consumed_inputs", None)  # a hint to optimisers, before opset 6
    return pointwise(node, lambda value: ACTIVATIONS[node.op_type](value, **parameters), x)


@lowers("PRelu")
def parametric_relu(node: Node, x: Tensor, slope: Tensor) -> Tensor:
    return pointwise(node, lambda value, factor: where(value > 0, value, value * factor), x, slope)


@lowers("Gelu", "com.microsoft.Gelu")
def gelu(node: Node, x: Tensor, *, approximate: str = "none") -> Tensor:
    def element(value: Expr) -> Expr:
        if approximate == "tanh":
            return tanh_gelu(value)
        return 0.5 * value * (1 + call("erf", value * math.sqrt(0.5)))

    return pointwise(node, element, x)
