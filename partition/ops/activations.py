"""Activation functions."""

import math
from collections.abc import Callable

from onnxruntime_ep_opencl.kernels_cl.expr import Expr, call, const, where
from onnxruntime_ep_opencl.partition.algebra import pointwise
from onnxruntime_ep_opencl.partition.registry import Node, lowers
from onnxruntime_ep_opencl.partition.tensor import Tensor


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


ACTIVATIONS: dict[str, Callable[..., Expr]] = {
    "Relu": lambda x: call("max", x, 0),
    "Sigmoid": logistic,
    "Tanh": lambda x: call("tanh", x),
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + call("abs", x)),
    "LeakyRelu": lambda x, alpha=0.01: where(x < 0, alpha * x, x),
    "ThresholdedRelu": lambda x, alpha=1.0: where(x > alpha, x, 0),
    "Elu": elu,
    "Celu": lambda x, alpha=1.0: call("max", x, 0) + call("min", alpha * call("expm1", x / alpha), 0),
    "Selu": lambda x, alpha=1.67326319217681884765625, gamma=1.05070102214813232421875: gamma * elu(x, alpha),
    "HardSigmoid": hard_sigmoid,
    "HardSwish": lambda x: x * hard_sigmoid(x, 1 / 6, 0.5),
    "Mish": lambda x: x * call("tanh", softplus(x)),
    "Swish": lambda x, alpha=1.0: x * logistic(alpha * x),
    "Shrink": shrink,
    "Affine": lambda x, alpha=1.0, beta=0.0: alpha * x + beta,
    "ScaledTanh": lambda x, alpha=1.0, beta=1.0: alpha * call("tanh", beta * x),
}


@lowers(*ACTIVATIONS)
def activate(node: Node, x: Tensor, **parameters: float) -> Tensor:
    node.require_kind(x, "fi" if node.op_type == "Relu" else "f")
    parameters.pop("consumed_inputs", None)
    return pointwise(node, lambda value: ACTIVATIONS[node.op_type](value, **parameters), x)


@lowers("PRelu")
def parametric_relu(node: Node, x: Tensor, slope: Tensor) -> Tensor:
    return pointwise(node, lambda value, factor: where(value > 0, value, value * factor), x, slope)


@lowers("Gelu", "com.microsoft.Gelu")
def gelu(node: Node, x: Tensor, *, approximate: str = "none") -> Tensor:
    def element(value: Expr) -> Expr:
        if approximate == "tanh":
            return 0.5 * value * (1 + call("tanh", math.sqrt(2 / math.pi) * (value + 0.044715 * value * value * value)))
        return 0.5 * value * (1 + call("erf", value * math.sqrt(0.5)))

    return pointwise(node, element, x)
