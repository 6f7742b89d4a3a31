"""Operators that combine tensors element by element."""

import functools
import operator

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    Expr,
    bitcast,
    call,
    cast,
    computed_as,
    const,
    equal,
    where,
)
from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.ir.host_values import simplified
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, HostTensor, Pointwise, Tensor
from onnxruntime_ep_opencl.partition.oplib import integers
from onnxruntime_ep_opencl.partition.oplib.algebra import pointwise, quotient
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers

_FUNCTIONS = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Sum": "add",
    "Max": "max",
    "Min": "min",
}
_FUNCTIONS |= {"Equal": "equal", "Less": "less", "LessOrEqual": "less_equal", "And": "and", "Or": "or", "Xor": "xor"}
_FUNCTIONS |= {"BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor"}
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


def _divisor(node: Node, x: Tensor) -> Tensor:
    """An integer 0 is an error, as on the CPU."""
    message = "an integer is divided by zero"
    if x.dtype.kind == "f":
        return x
    if isinstance(x, Constant):
        node.require(bool(x.fetch().all()), message)
    elif isinstance(x, HostTensor):
        node.require(not any(node.guards.holds(equal(value, 0)) for value in x.elements), message)
    else:
        # It is stored, since a tile that took it in would check the zeros that fill up its edge.
        return Pointwise(
            x.shape, lambda *at: x[at] + cast(node.checked(equal(x[at], 0), 1, message), x.dtype), stored=True
        )
    return x


@lowers("Div")
def divide(node: Node, left: Tensor, right: Tensor) -> Tensor:
    return pointwise(node, quotient, left, _divisor(node, right))


@lowers("Mean")
def average(node: Node, *tensors: Tensor) -> Tensor:
    total = functools.reduce(lambda left, right: pointwise(node, operator.add, left, right), tensors)
    return pointwise(node, lambda value: quotient(value, const(len(tensors), value.dtype)), total)


@lowers("Mod")
def modulo(node: Node, left: Tensor, right: Tensor, *, fmod: int = 0) -> Tensor:
    def element(dividend: Expr, divisor: Expr) -> Expr:
        rest = simplified(call("fmod", dividend, divisor))
        if fmod or rest.dtype.kind == "u":
            return rest
        rest = where(((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0)), rest + divisor, rest)
        return call("copysign", rest, divisor) if rest.dtype.kind == "f" else rest

    return pointwise(node, element, left, _divisor(node, right))


@lowers("BitShift")
def shift(node: Node, x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    return pointwise(node, functools.partial(call, "shift_left" if direction == "LEFT" else "shift_right"), x, amount)


@lowers("Pow")
def power(node: Node, base: Tensor, exponent: Tensor) -> Tensor:
    fixed = node.numbers(exponent)[0] if isinstance(exponent, Constant) and exponent.size == 1 else None

    def element(x: Expr, y: Expr) -> Expr:
        """Like the CPU provider, it multiplies for a single exponent of 2 or 3, so that integers wrap around."""
        if fixed in (2, 3):
            return x * x if fixed == 2 else x * x * x
        result = call("pow_exactly", x, cast(y, x.dtype)) if x.dtype.kind == "f" else integers.power(x, y)
        if fixed is not None or not (isinstance(exponent.size, int) and exponent.size == 1):
            return result
        return where(equal(y, 2), x * x, where(equal(y, 3), x * x * x, result))

    return pointwise(node, element, base, exponent)


def plain_type(code: int) -> np.dtype:
    """The NumPy type that an attribute names."""
    dtype = np.dtype(ir.DataType(code).numpy())
    if dtype != BFLOAT16 and (dtype.kind not in "fiub" or dtype.isbuiltin != 1):
        raise Unsupported(f"the type {ir.DataType(code).name.lower()} is not implemented")
    return dtype


def converted(value: Expr, dtype: np.dtype) -> Expr:
    """ONNX's Cast. Floats of 16 bits are held as float32, so converting to them only rounds."""
    result = cast(value, computed_as(dtype))
    rounding = {FLOAT16: "round_to_half", BFLOAT16: "round_to_bfloat16"}.get(dtype)
    return call(rounding, result) if rounding else result


@lowers("Cast")
def cast_to(node: Node, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    dtype = plain_type(to)
    return x if dtype == x.dtype else pointwise(node, lambda value: converted(value, dtype), x)


@lowers("CastLike")
def cast_like(node: Node, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    dtype = node.declared_type(1) or like.dtype
    return x if dtype == x.dtype else pointwise(node, lambda value: converted(value, dtype), x)


@lowers("BitCast")
def reinterpret(node: Node, x: Tensor, *, to: int) -> Tensor:
    dtype = plain_type(to)
    if {FLOAT16, BFLOAT16} & {dtype, node.declared_type(0)} or dtype == BOOL or dtype.itemsize != x.dtype.itemsize:
        raise Unsupported("BitCast of 16-bit floats, or to bool, is not implemented")
    return pointwise(node, lambda value: bitcast(value, dtype), x)
