"""Functions of one element."""

import math
from functools import partial

import ml_dtypes

from onnxruntime_ep_opencl.kernels_cl.ir.expr import FALSE, Expr, call, cast, const, equal, where
from onnxruntime_ep_opencl.partition.ir.tensor import Tensor
from onnxruntime_ep_opencl.partition.oplib.algebra import pointwise, quotient, scalar
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers

_REAL = {name: name.lower() for name in ("Erf", "Exp", "Log1p", "Expm1", "Floor", "Ceil")}
_REAL |= {name: name.lower() for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")}
_REAL |= {name: name.lower() for name in ("Sinh", "Cosh", "Asinh", "Acosh", "Atanh")}
_REAL |= {"Round": "rint", "Sqrt": "sqrt_exactly", "Log": "log_exactly"}
_FUNCTIONS = _REAL | {"Abs": "abs", "Neg": "negate", "Not": "not", "BitwiseNot": "not"}


@lowers(*_FUNCTIONS)
def apply(node: Node, x: Tensor) -> Tensor:
    if node.op_type in _REAL:
        node.require_kind(x, "f")
    return pointwise(node, lambda value: call(_FUNCTIONS[node.op_type], value), x)


@lowers("Reciprocal")
def reciprocal(node: Node, x: Tensor) -> Tensor:
    return pointwise(node, lambda value: quotient(const(1, x.dtype), value), x)


@lowers("Sign")
def sign(node: Node, x: Tensor) -> Tensor:
    def element(value: Expr) -> Expr:
        return where(equal(value, value), cast(value > 0, x.dtype) - cast(value < 0, x.dtype), value)

    return pointwise(node, element, x)


@lowers("IsNaN")
def is_nan(node: Node, x: Tensor) -> Tensor:
    return pointwise(node, lambda value: ~equal(value, value), x)


@lowers("IsInf")
def is_infinite(node: Node, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    def element(value: Expr) -> Expr:
        negative = equal(value, -math.inf) if detect_negative else FALSE
        return negative | (equal(value, math.inf) if detect_positive else FALSE)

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
    if x.dtype.kind == "f":  # an omitted limit is the last finite number
        largest = float(ml_dtypes.finfo(node.declared_type(0) or x.dtype).max)
        min, max = -largest if min is None else min, largest if max is None else max
    for function, limit, attribute in (("max", low, min), ("min", high, max)):
        limit = limit if limit or attribute is None else scalar(attribute, x.dtype)
        if limit is not None:
            x = pointwise(node, partial(_limited, function), x, limit)
    return x


def _limited(function: str, value: Expr, bound: Expr) -> Expr:
    """A limit of NaN is none."""
    return where(equal(bound, bound), call(function, value, bound), value)
