"""Integer arithmetic whose intermediate results need more bits than its type has. None of it needs float64.

The CPU provider does this in float64. The results here are exact, and where they do not fit they are as on the CPU.
"""

from collections.abc import Callable, Sequence

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    FLOAT32,
    INT64,
    Expr,
    call,
    cast,
    const,
    equal,
    fold,
    from_index,
    where,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.tensor import Pointwise, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra

_UINT64 = np.dtype(np.uint64)
_LOW_HALF = 2**32 - 1


def magnitude(value: Expr) -> Expr:
    """The absolute value, in a type that holds it."""
    if value.dtype.kind == "u":
        return value
    return cast(call("abs", value), np.dtype(f"u{value.dtype.itemsize}"))


def square(value: Expr) -> Expr:
    """Unsigned, and the greatest such number if it does not fit."""
    size = magnitude(value)
    return where(size < 2 ** (4 * size.dtype.itemsize), size * size, np.iinfo(size.dtype).max)


def _clamped(value: Expr, dtype: np.dtype) -> Expr:
    return cast(call("min", call("max", value, np.iinfo(dtype).min), np.iinfo(dtype).max), dtype)


def _long_sum(x: Tensor, axes: Sequence[int], term: Callable[[Expr], Expr]) -> Callable[..., tuple[Expr, Expr]]:
    """A sum of 64-bit terms as its upper bits and its lowest 32. Fewer than 2^31 halves cannot overflow."""
    high = algebra.reduce(x, axes, "add", lambda value: cast(call("shift_right", term(value), 32), INT64))
    # Fusion puts two reductions in one kernel only if the second reads the first.
    low = algebra.reduce_terms(x.shape, axes, "add", lambda *at: cast(term(x[at]) & _LOW_HALF, INT64) | high[at] & 0)
    return lambda *at: (high[at] + call("shift_right", low[at], 32), low[at] & _LOW_HALF)


def _kept_shape(x: Tensor, axes: Sequence[int]) -> list[Index]:
    return [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]


def saturated_sum(x: Tensor, axes: Sequence[int], term: Callable[[Expr], Expr] = lambda value: value) -> Tensor:
    if x.dtype.itemsize < 8:
        total = algebra.reduce(x, axes, "add", lambda value: cast(term(value), INT64))
        return Pointwise(total.shape, lambda *at: _clamped(total[at], x.dtype))
    parts, limits = _long_sum(x, axes, term), np.iinfo(x.dtype)

    def element(*at: Index) -> Expr:
        high, low = parts(*at)
        exact = cast(call("shift_left", high, 32) | low, x.dtype)
        return where(high > limits.max >> 32, limits.max, where(high < limits.min >> 32, limits.min, exact))

    return Pointwise(_kept_shape(x, axes), element)


def truncated_mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    count = from_index(ix.maximum(ix.product(x.shape[axis] for axis in axes), 1))
    if x.dtype.itemsize < 8:
        total = algebra.reduce(x, axes, "add", lambda value: cast(value, INT64))
        return Pointwise(total.shape, lambda *at: cast(total[at] / count, x.dtype))
    parts = _long_sum(x, axes, lambda value: value)

    def element(*at: Index) -> Expr:
        """Long division, which rounds down; a negative mean is then rounded up."""
        high, low = parts(*at)
        upper = high / count - cast(call("fmod", high, count) < 0, INT64)
        rest = call("shift_left", high - upper * count, 32) | low
        rounds_up = (high < 0) & (call("fmod", rest, count) > 0)
        return cast(call("shift_left", upper, 32) + rest / count + cast(rounds_up, INT64), x.dtype)

    return Pointwise(_kept_shape(x, axes), element)


def _overflows(wrapped: Expr, estimate: Expr) -> Expr:
    """Whether a product wrapped around, given the same product in float32. That is NaN only if a factor is 0."""
    limit = float(np.iinfo(wrapped.dtype).max)
    if wrapped.dtype.kind == "u":
        return (estimate > 1.5 * limit) | (estimate - cast(wrapped, FLOAT32) > 0.5 * limit)
    return (call("abs", estimate) > 1.5 * limit) | (estimate * cast(wrapped, FLOAT32) < 0)


def saturated_product(x: Tensor, axes: Sequence[int]) -> Tensor:
    wrapped, limits = algebra.reduce(x, axes, "multiply"), np.iinfo(x.dtype)
    estimate = algebra.reduce(x, axes, "multiply", lambda value: cast(value, FLOAT32))

    def element(*at: Index) -> Expr:
        nearest = where(estimate[at] < 0, const(limits.min, x.dtype), limits.max)
        return where(_overflows(wrapped[at], estimate[at]), nearest, wrapped[at])

    return Pointwise(wrapped.shape, element)


def _whole_power(base: Expr, exponent: Expr) -> Expr:
    # Beyond 64, only the exponent's parity matters.
    size = call("abs", exponent) if exponent.dtype.kind == "f" else magnitude(exponent)
    is_odd = equal(call("fmod", size, 2), 1)
    count = where(size > 64, 64 + cast(is_odd, INT64), cast(size, INT64))

    def step(bit: Index, wrapped: Expr, estimate: Expr) -> list[Expr]:
        is_set = equal(call("shift_right", count, from_index(6 - bit)) & 1, 1)
        factor = where(is_set, base, 1)
        return [wrapped * wrapped * factor, estimate * estimate * cast(factor, FLOAT32)]

    wrapped, estimate = fold(7, [const(1, base.dtype), const(1, FLOAT32)], step)
    lowest = const(np.iinfo(base.dtype).min, base.dtype)
    inverse = where(equal(base, 0), lowest, where(equal(magnitude(base), 1), wrapped, 0))
    return where(exponent < 0, inverse, where(_overflows(wrapped, estimate), lowest, wrapped))


def power(base: Expr, exponent: Expr) -> Expr:
    """Rounded towards zero. What does not fit, or is no number, becomes the lowest integer, as a float's cast does."""
    whole = _whole_power(base, exponent)
    if exponent.dtype.kind != "f":
        return whole
    limits = np.iinfo(base.dtype)
    lowest = const(limits.min, base.dtype)
    fixed = cast(call("min", call("max", exponent, 0), 63.5) * 2.0**58, _UINT64)
    root = call("fractional_power", cast(call("max", base, 1), _UINT64), fixed)
    positive = where(equal(base, 0), 0, where(root > limits.max, lowest, cast(root, base.dtype)))
    fractional = where((exponent > 0) & (base >= 0), positive, where((exponent < 0) & (base > 0), 0, lowest))
    return where(equal(exponent, call("trunc", exponent)) | equal(base, 1), whole, fractional)
