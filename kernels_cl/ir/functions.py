"""The scalar functions that expressions can call, as OpenCL C and as NumPy."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class Function:
    on_host: Callable[..., Any]
    code: dict[str, str]
    """C by NumPy's kind letters. {0}, {1}, ... are operands, {T} is their type and {U} an unsigned one as wide."""
    is_test: bool = False
    cost: int = 1
    helper: str = ""
    """A template in codegen/functions/ that defines what the code calls, for the type {T}."""

    def code_for(self, dtype: np.dtype) -> str:
        for kinds, code in self.code.items():
            if dtype.kind in kinds:
                return code
        raise TypeError(f"this function is not defined for {dtype}")


def _wrapping(on_host: Callable[..., Any], symbol: str) -> Function:
    # Signed overflow is undefined in C, and wraps on the CPU provider.
    return Function(on_host, {"f": f"{{0}} {symbol} {{1}}", "iu": f"({{U}}){{0}} {symbol} ({{U}}){{1}}"})


def _test(on_host: Callable[..., Any], symbol: str) -> Function:
    return Function(on_host, {"fiub": f"{{0}} {symbol} {{1}}"}, is_test=True)


def _builtin(name: str, on_host: Callable[..., Any], cost: int = 12) -> Function:
    return Function(on_host, {"f": f"{name}({{0}})"}, cost=cost)


def _divide(left: Any, right: Any) -> Any:
    if left.dtype.kind == "f":
        return left / right
    return (left - np.fmod(left, right)) // right


def _fractional_power(base: Any, exponent: Any) -> Any:
    return np.uint64(min(np.float64(base) ** (exponent / 2**58), 2**63))


_BUILTINS: dict[str, Callable[..., Any]] = {"log": np.log, "log1p": np.log1p, "expm1": np.expm1, "sqrt": np.sqrt}
_BUILTINS |= {"sinh": np.sinh, "cosh": np.cosh}
_BUILTINS |= {"asin": np.arcsin, "acos": np.arccos, "atan": np.arctan}
_BUILTINS |= {"asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh}
_BUILTINS |= {"sinpi": lambda x: np.sin(np.pi * np.float64(x)), "cospi": lambda x: np.cos(np.pi * np.float64(x))}
_OWN_ON_CPU: dict[str, Callable[..., Any]] = {"exp": np.exp, "erf": math.erf, "tanh": np.tanh}
"""CPU drivers' versions are several times slower."""
_PERIODIC = {"sin": np.sin, "cos": np.cos, "tan": np.tan}
_ROUNDINGS = {"floor": np.floor, "ceil": np.ceil, "rint": np.rint, "trunc": np.trunc}

FUNCTIONS: dict[str, Function] = {
    **{name: _builtin(name, on_host) for name, on_host in _BUILTINS.items()},
    **{name: _builtin(name, on_host, cost=1) for name, on_host in _ROUNDINGS.items()},
    **{name: Function(host, {"f": name + "_{T}({0})"}, cost=12, helper=name) for name, host in _OWN_ON_CPU.items()},
    **{name: Function(host, {"f": name + "_{T}({0})"}, cost=12, helper="periodic") for name, host in _PERIODIC.items()},
    "erf_plus_one": Function(lambda x: math.erfc(-x), {"f": "erf_plus_one_{T}({0})"}, cost=12, helper="erf_plus_one"),
    "add": _wrapping(np.add, "+"),
    "subtract": _wrapping(np.subtract, "-"),
    "multiply": _wrapping(np.multiply, "*"),
    "multiply_add": Function(lambda a, b, c: a * b + c, {"f": "{0} * {1} + {2}", "iu": "({U}){0} * {1} + {2}"}),
    "fma": Function(lambda a, b, c: np.float64(a) * b + c, {"f": "fma({0}, {1}, {2})"}),
    "negate": Function(np.negative, {"f": "-{0}", "iu": "-({U}){0}"}),
    # Integers divide towards zero; the two divisors that can trap never reach the instruction.
    "divide": Function(
        _divide,
        {"f": "{0} / {1}", "i": "{1} == 0 ? 0 : {1} == -1 ? ({T})-({U}){0} : {0} / {1}", "u": "{1} ? {0} / {1} : 0"},
        cost=6,
    ),
    # An integer of at most 9 bits times its scale. A product of two such operands runs on the integers.
    "scaled_byte": Function(np.multiply, {"f": "{0} * {1}"}),
    "divide_exactly": Function(np.divide, {"f": "divide_exactly_{T}({0}, {1})"}, cost=6, helper="divide_exactly"),
    "fmod": Function(
        np.fmod,
        {"f": "fmod({0}, {1})", "i": "{1} == 0 || {1} == -1 ? 0 : {0} % {1}", "u": "{1} ? {0} % {1} : 0"},
        cost=12,
    ),
    "pow": Function(np.power, {"f": "pow({0}, {1})"}, cost=30),
    "pow_exactly": Function(
        lambda x, y: np.float64(x) ** y, {"f": "pow_exactly_{T}({0}, {1})"}, cost=30, helper="pow_exactly"
    ),
    "log_exactly": Function(
        lambda x: np.log(np.float64(x)), {"f": "log_exactly_{T}({0})"}, cost=16, helper="log_exactly"
    ),
    "sqrt_exactly": Function(np.sqrt, {"f": "sqrt_exactly_{T}({0})"}, cost=12, helper="sqrt_exactly"),
    "fractional_power": Function(
        _fractional_power, {"u": "fractional_power_{T}({0}, {1})"}, cost=500, helper="fractional_power"
    ),
    "atan2": Function(np.arctan2, {"f": "atan2({0}, {1})"}, cost=20),
    # abs() in a loop crashes a CPU driver's vectoriser.
    "abs": Function(np.abs, {"f": "fabs({0})", "i": "{0} < 0 ? -({U}){0} : {0}", "u": "{0}"}),
    "fmax": Function(np.fmax, {"f": "fmax({0}, {1})"}),
    "fmin": Function(np.fmin, {"f": "fmin({0}, {1})"}),
    "copysign": Function(np.copysign, {"f": "copysign({0}, {1})"}),
    # These two pass NaN on, unlike fmax and fmin.
    "max": Function(np.maximum, {"f": "{0} > {1} || {0} != {0} ? {0} : {1}", "iub": "{0} > {1} ? {0} : {1}"}),
    "min": Function(np.minimum, {"f": "{0} < {1} || {0} != {0} ? {0} : {1}", "iub": "{0} < {1} ? {0} : {1}"}),
    "round_to_half": Function(np.float16, {"f": "round_to_half_{T}({0})"}, cost=3, helper="round_to_half"),
    "round_to_bfloat16": Function(ml_dtypes.bfloat16, {"f": "round_to_bfloat16_{T}({0})"}, cost=5, helper="bfloat16"),
    "less": _test(np.less, "<"),
    "less_equal": _test(np.less_equal, "<="),
    "equal": _test(np.equal, "=="),
    "and": Function(np.bitwise_and, {"iub": "{0} & {1}"}),
    "or": Function(np.bitwise_or, {"iub": "{0} | {1}"}),
    "xor": Function(np.bitwise_xor, {"iub": "{0} ^ {1}"}),
    "not": Function(np.invert, {"b": "!{0}", "iu": "~{0}"}),
    "shift_left": Function(np.left_shift, {"iu": "({U}){1} < 8 * sizeof({T}) ? ({U}){0} << {1} : 0"}),
    "shift_right": Function(
        np.right_shift,
        {"u": "{1} < 8 * sizeof({T}) ? {0} >> {1} : 0", "i": "{0} >> min(({U}){1}, ({U})(8 * sizeof({T}) - 1))"},
    ),
}
