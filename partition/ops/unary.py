"""Functions of one element."""

import math

from onnxruntime_ep_opencl.kernels_cl.expr import Expr, call
from onnxruntime_ep_opencl.partition.algebra import pointwise, scalar
from onnxruntime_ep_opencl.partition.registry import Node, lowers
from onnxruntime_ep_opencl.partition.tensor import Tensor

_FUNCTIONS = {name: name.lower() for name in ("Sqrt", "Erf", "Tanh", "Exp", "Log", "Floor", "Ceil", "Abs", "Not")}
_FUNCTIONS |= {"Neg": "negate"}


@lowers(*_FUNCTIONS)
def apply(node: Node, x: Tensor) -> Tensor:
    if node.op_type not in ("Abs", "Neg", "Not"):
        node.require_kind(x, "f")
    return pointwise(node, lambda value: call(_FUNCTIONS[node.op_type], value), x)


@lowers("Relu")
def relu(node: Node, x: Tensor) -> Tensor:
    return pointwise(node, lambda value: call("max", value, 0), x)


def logistic(x: Expr) -> Expr:
    return 1 / (1 + call("exp", -x))


@lowers("Sigmoid")
def sigmoid(node: Node, x: Tensor) -> Tensor:
    return pointwise(node, logistic, x)


@lowers("Gelu", "com.microsoft.Gelu")
def gelu(node: Node, x: Tensor, *, approximate: str = "none") -> Tensor:
    def element(value: Expr) -> Expr:
        if approximate == "tanh":
            return 0.5 * value * (1 + call("tanh", math.sqrt(2 / math.pi) * (value + 0.044715 * value * value * value)))
        return 0.5 * value * (1 + call("erf", value * math.sqrt(0.5)))

    return pointwise(node, element, x)


@lowers("Clip")
def clip(
    node: Node,
    x: Tensor,
    low: Tensor | None = None,
    high: Tensor | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Tensor:
    for function, limit, attribute in (("max", low, min), ("min", high, max)):
        limit = limit if attribute is None else scalar(attribute, x.dtype)
        if limit is not None:
            x = pointwise(node, lambda value, bound, function=function: call(function, value, bound), x, limit)
    return x
