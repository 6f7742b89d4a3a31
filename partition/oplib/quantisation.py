"""Going between integers and the real numbers they stand for, in a way that keeps the integers in memory."""

from collections.abc import Callable, Sequence

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, INT32, Expr, bit_field, bitcast, call, cast, const, where
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten
from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, Formula, Pointwise, Tensor, as_data
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.algebra import quotient
from onnxruntime_ep_opencl.partition.oplib.registry import Node

UINT8, INT8 = np.dtype(np.uint8), np.dtype(np.int8)
type Parameter = Callable[[Sequence[Index]], Expr]
"""A scale or zero point, as float32, for the element at a position."""
_NARROW_TYPES = {"int4": (4, -8), "uint4": (4, 0), "int2": (2, -2), "uint2": (2, 0)}
"""The bits and the lowest value of the integers that share a byte."""
_UNITS = np.float32(1.5 * 2**23)
"""Near this float the last bit is worth 1, so the low bits of a sum with it are the rounded integer."""


def packed_fields(fields: np.ndarray, bits: int) -> np.ndarray:
    """Bytes that hold `fields` one after the other."""
    flat = np.pad(fields.astype(UINT8).ravel(), (0, -fields.size % (8 // bits))).reshape(-1, 8 // bits)
    return np.bitwise_or.reduce(flat << np.arange(0, 8, bits, dtype=UINT8), axis=1)


def readable[Given: (Tensor, Tensor | None)](integers: Given) -> Given:
    """Weights of 2 or 4 bits as 8-bit integers, which stay packed on the device."""
    if integers is None or (integers.dtype.kind in "iu" and integers.dtype.isbuiltin == 1):
        return integers
    if not isinstance(integers, Constant) or integers.dtype.name not in _NARROW_TYPES:
        raise Unsupported(f"quantisation to {integers.dtype} is not implemented")
    bits, lowest = _NARROW_TYPES[integers.dtype.name]
    shape, per_byte = integers.shape, 8 // bits
    length = ix.static(ix.ceil_div(integers.size, per_byte))
    packed = integers.transformed("packed", [length], lambda a: packed_fields(a.astype(INT8) - lowest, bits), UINT8)

    def element(*at: Index) -> Expr:
        offset = flatten(at, shape)
        return cast(bit_field(packed[offset // per_byte], offset % per_byte, bits), INT8) + lowest

    return Formula(shape, element)


def _is_zero(values: Tensor) -> bool:
    return isinstance(values, Constant) and not values.fetch().any()


def parameter(node: Node, values: Tensor | None, x: Tensor, axis: int | None = None, block_size: int = 0) -> Parameter:
    """One value for all of `x`, one for each place or block along `axis`, or values that broadcast. None is zero."""
    if values is None:
        return lambda at: const(0, FLOAT32)
    is_zero, given = _is_zero(values), as_data(values)
    misfit = "a scale or zero point of {} does not fit a tensor of {}"
    place: Callable[[Sequence[Index]], Sequence[Index]]
    if block_size > 0 and axis is not None:
        along = node.axis(axis, x.rank)
        blocks = algebra.replaced(x.shape, along, ix.ceil_div(x.shape[along], block_size))
        fits = given.rank == x.rank and all(map(node.guards.equal, given.shape, blocks))
        node.require(fits, f"{misfit} in blocks of {block_size}", given.shape, x.shape)
        place = lambda at: algebra.replaced(at, along, at[along] // block_size)  # noqa: E731
    elif node.guards.equal(given.size, 1):
        place = lambda at: [0] * given.rank  # noqa: E731
    elif given.rank == 1 and axis is not None:
        along = node.axis(axis, x.rank)
        node.require(node.guards.equal(given.shape[0], x.shape[along]), misfit, given.shape, x.shape)
        place = lambda at: [at[along]]  # noqa: E731
    else:
        node.require(given.rank > 1, misfit, given.shape, x.shape)
        given = algebra.aligned(node, given, x.shape)
        place = lambda at: at[x.rank - given.rank :]  # noqa: E731
    return lambda at: const(0, FLOAT32) if is_zero else cast(given[place(at)], FLOAT32)


def _less(node: Node, integer: Expr, zero: Expr) -> Expr:
    if node.profile.has_slow_conversions and integer.dtype.itemsize <= 2:
        return bitcast(cast(integer, INT32) + _UNITS.view(INT32), FLOAT32) - (zero + _UNITS)
    value = cast(integer, FLOAT32)
    return value if zero.op == "const" and zero.attr == 0 else value - zero


def centred(node: Node, x: Tensor, zero_point: Tensor | None, axis: int | None = None, block_size: int = 0) -> Tensor:
    """`x - zero_point` as float32: an operand of an exact product, if `x` has 8 bits."""
    x, zero = readable(x), parameter(node, readable(zero_point), x, axis, block_size)
    if isinstance(x, Constant) and x.rank > 2 and x.shape[1] == 1:  # as a depthwise convolution reads its weights
        x = x.in_order([*range(1, x.rank), 0])
    return Formula(x.shape, lambda *at: _less(node, x[at], zero(at)))


def dequantised(
    node: Node, x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int | None = None, block_size: int = 0
) -> Tensor:
    integers, factor = centred(node, x, zero_point, axis, block_size), parameter(node, scale, x, axis, block_size)
    function = "scaled_byte" if x.dtype.itemsize == 1 else "multiply"
    return Formula(x.shape, lambda *at: call(function, integers[at], factor(at)))


def saturated(value: Expr, zero: Expr, dtype: np.dtype) -> Expr:
    """Round ties to even, add the zero point, and clamp. NaN becomes the lowest integer, as on the CPU."""
    limits = np.iinfo(dtype)
    # The clamp comes first, so that no product in `value` can be fused with the addition that rounds.
    rounded = call("fmin", call("fmax", value, limits.min - zero), limits.max - zero) + _UNITS
    return cast(bitcast(rounded if zero.op == "const" and zero.attr == 0 else rounded + zero, INT32), dtype)


def _division_by(
    node: Node, scale: Tensor, x: Tensor, axis: int | None = None, block_size: int = 0
) -> Callable[[Expr, Sequence[Index]], Expr]:
    """Divides a value by the scale at a position, correctly rounded."""
    divisor = parameter(node, scale, x, axis, block_size)
    if not (node.profile.has_slow_division and isinstance(scale, Constant) and _is_moderate(scale.fetch())):
        return lambda value, at: quotient(value, divisor(at))
    # Given the rounded reciprocal, one step with the exact remainder has the same result,
    # as long as nothing overflows; a quotient that large saturates anyway.
    inverses = scale.transformed("inverse", scale.shape, lambda array: 1 / array.astype(FLOAT32), FLOAT32)
    inverse = parameter(node, inverses, x, axis, block_size)

    def divide(value: Expr, at: Sequence[Index]) -> Expr:
        rough = value * inverse(at)
        refined = call("fma", call("fma", -rough, divisor(at), value), inverse(at), rough)
        return where(call("abs", rough) < 2**24, refined, rough)

    return divide


def _is_moderate(scales: np.ndarray) -> bool:
    magnitudes = np.abs(scales.astype(FLOAT32))
    return bool(np.all((magnitudes > 2.0**-60) & (magnitudes < 2.0**60)))


def quantised(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    dtype: np.dtype,
    axis: int | None = None,
    block_size: int = 0,
) -> Tensor:
    divide, zero = _division_by(node, scale, x, axis, block_size), parameter(node, zero_point, x, axis, block_size)

    def element(*at: Index) -> Expr:
        return saturated(divide(cast(x[at], FLOAT32), at), zero(at), dtype)

    return Pointwise(x.shape, element, stored=True)


def rescaled(sums: Tensor, factor: Parameter, bias: Parameter | None = None) -> Tensor:
    """The real value of an exact product."""

    def element(*at: Index) -> Expr:
        value = cast(sums[at], FLOAT32) * factor(at)
        return value if bias is None else value + bias(at)

    return Pointwise(sums.shape, element)


def requantised(node: Node, sums: Tensor, factor: Parameter, scale: Tensor, zero_point: Tensor) -> Tensor:
    """An exact product in another scale. The scales are combined first, as on the CPU."""
    assert sums.dtype == INT32
    divide, zero = _division_by(node, scale, sums), parameter(node, zero_point, sums)

    def element(*at: Index) -> Expr:
        value = cast(sums[at], FLOAT32) * divide(factor(at), at)
        return saturated(value, zero(at), zero_point.dtype)

    return Pointwise(sums.shape, element, stored=True)
