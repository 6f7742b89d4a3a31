"""Operators that combine tensors element by element."""

import functools

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.kernels_cl.expr import FLOAT16, Expr, call, cast, computed_as, equal, where
from onnxruntime_ep_opencl.partition.algebra import pointwise
from onnxruntime_ep_opencl.partition.errors import Unsupported
from onnxruntime_ep_opencl.partition.registry import Node, lowers
from onnxruntime_ep_opencl.partition.tensor import Constant, Tensor

_FUNCTIONS = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Sum": "add",
    "Max": "max",
    "Min": "min",
}
_FUNCTIONS |= {"Equal": "equal", "Less": "less", "LessOrEqual": "less_equal", "And": "and", "Or": "or", "Xor": "xor"}
_MIRRORED = {"Greater": "less", "GreaterOrEqual": "less_equal"}


@lowers(*_FUNCTIONS)
def combine(node: Node, *tensors: Tensor) -> Tensor:
    function = functools.partial(call, _FUNCTIONS[node.op_type])
    return functools.reduce(lambda left, right: pointwise(node, function, left, right), tensors)


@lowers(*_MIRRORED)
def greater(node: Node, left: Tensor, right: Tensor) -> Tensor:
    return pointwise(node, functools.partial(call, _MIRRORED[node.op_type]), right, left)


@lowers("Where")
def select(node: Node, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return pointwise(node, where, condition, if_true, if_false)


@lowers("Pow")
def power(node: Node, base: Tensor, exponent: Tensor) -> Tensor:
    node.require_kind(base, "f")
    fixed = node.numbers(exponent)[0] if isinstance(exponent, Constant) and exponent.size == 1 else None
    if fixed in (2, 3):
        return pointwise(node, lambda x, _: x * x if fixed == 2 else x * x * x, base, exponent)
    return pointwise(node, lambda x, y: call("pow", x, cast(y, x.dtype)), base, exponent)


@lowers("IsNaN")
def is_nan(node: Node, x: Tensor) -> Tensor:
    return pointwise(node, lambda value: ~equal(value, value), x)


def converted(value: Expr, dtype: np.dtype) -> Expr:
    """ONNX's Cast. A float16 is held as a float32, so converting to it only rounds."""
    result = cast(value, computed_as(dtype))
    return call("round_to_half", result) if dtype == FLOAT16 else result


@lowers("Cast")
def cast_to(node: Node, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    dtype = np.dtype(ir.DataType(to).numpy())
    if dtype.kind not in "fiub" or not dtype.isbuiltin == 1:
        raise Unsupported(f"the type {ir.DataType(to).name.lower()} is not implemented")
    return x if dtype == x.dtype else pointwise(node, lambda value: converted(value, dtype), x)
