"""The discrete Fourier transform, along the last axis but one of a tensor whose last axis holds the complex parts.

A short transform is a product with its basis. A long one is an FFT whose radices are such products (Cooley and Tukey),
or a convolution by FFTs if its length has no small factor or changes between runs (Bluestein).
"""

import math

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import power_of_two_from
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Expr, below, call, cast, from_index, guarded, to_index, where
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, Pointwise, Tensor, variables
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node

_LONGEST_PRODUCT, _LONGEST_CHANGING_PRODUCT, _RADIX = 1024, 256, 128


def basis(length: Index, shape: tuple[Index, ...], dtype: np.dtype, sign: int) -> Tensor:
    """[sample, its part, bin, its part]: what a real or imaginary part adds to those of a bin.

    That is a cosine, whose angle is counted in steps of a quarter turn divided by `length`.
    """

    def on_host() -> np.ndarray:
        steps = 4 * ix.static(length)
        cosines = np.cos(2 * math.pi / steps * np.arange(steps))
        cosines[[steps // 4, 3 * steps // 4]] = 0
        sample, given, frequency, wanted = np.indices([ix.static(extent) for extent in shape], sparse=True)
        return cosines.astype(dtype)[(4 * sign * sample * frequency + (given - wanted) * (steps // 4)) % steps]

    def element(sample: Index, given: Index, frequency: Index, wanted: Index) -> Expr:
        turn = to_index(call("fmod", from_index(sample) * from_index(frequency), from_index(length)), length)
        return cosines[(4 * sign * turn + (given - wanted) * length) % (4 * length)]

    extents = [extent for extent in shape if isinstance(extent, int) and extent > 0]
    if isinstance(length, int) and len(extents) == len(shape):
        return Constant(("fourier", length, shape, dtype, sign), extents, dtype, on_host)
    cosines = Pointwise(
        [4 * length], lambda at: call("cospi", from_index(at, dtype) / from_index(2 * length, dtype)), stored=True
    )
    return Pointwise(shape, element)


def transform(node: Node, x: Tensor, length: Index, bins: Index, parts: int, sign: int) -> Tensor:
    """The first `parts` of the first `bins`. `x` is filled up with zeros to `length`."""
    node.require(node.guards.at_least(length, 1), "the length of the transform is not positive")
    if node.guards.at_least(_LONGEST_PRODUCT if isinstance(length, int) else _LONGEST_CHANGING_PRODUCT, length):
        return _by_product(node, x, length, bins, parts, sign)
    whole = _fast(node, x, length, sign)
    return algebra.narrow(algebra.narrow(whole, x.rank - 2, 0, bins), x.rank - 1, 0, parts)


def _by_product(node: Node, x: Tensor, length: Index, bins: Index, parts: int, sign: int) -> Tensor:
    matrix = basis(length, (*x.shape[-2:], ix.as_size(bins), parts), x.dtype, sign)
    rows, depth, columns = variables(x.shape[:-2]), variables(x.shape[-2:]), variables(matrix.shape[2:])
    return algebra.product(
        node,
        (*x.shape[:-2], *matrix.shape[2:]),
        (*rows, *columns),
        batch=[],
        rows=rows,
        columns=columns,
        depth=depth,
        left=x[(*rows, *depth)],
        right=matrix[(*depth, *columns)],
        arithmetic="fp32",
    )


def _filled_up(x: Tensor, length: Index) -> Tensor:
    if x.shape[-2] == length:
        return x
    shape = algebra.replaced(x.shape, x.rank - 2, length)
    return Pointwise(shape, lambda *at: guarded(below(at[-2], x.shape[-2]), x[at], 0))


def _times(x: Tensor, factors: Tensor) -> Tensor:
    """A complex product. `factors` broadcasts, and `x` may be real."""

    def element(*at: Index) -> Expr:
        *place, part = at
        if x.shape[-1] == 1:
            return x[(*place, 0)] * algebra.broadcast_read(factors, at)
        real, imaginary = (algebra.broadcast_read(factors, (*place, which)) for which in range(2))
        return x[at] * real + x[(*place, 1 - part)] * where(below(part, 1), -imaginary, imaginary)

    return Pointwise((*x.shape[:-1], 2), element)


def _radix(length: int) -> int | None:
    """The factor that comes closest to making all the radices equal."""
    ideal = length ** (1 / math.ceil(math.log(length, _RADIX) - 1e-9))
    factors = [factor for factor in range(2, min(length, _LONGEST_PRODUCT + 1)) if length % factor == 0]
    return min(factors, key=lambda factor: abs(math.log(factor / ideal)), default=None)


def _fast(node: Node, x: Tensor, length: Index, sign: int) -> Tensor:
    if not isinstance(length, int):
        return _by_convolution(node, x, length, sign)
    radix = _radix(length) if length > 2 * _RADIX else None
    if radix is None:
        is_short = length <= _LONGEST_PRODUCT
        return _by_product(node, x, length, length, 2, sign) if is_short else _by_convolution(node, x, length, sign)
    rest, lead = length // radix, x.shape[:-2]
    swap = [*range(len(lead)), len(lead) + 1, len(lead), len(lead) + 2]

    def twiddles() -> np.ndarray:
        angles = 2 * sign * math.pi / length * np.outer(np.arange(rest), np.arange(radix))
        return np.stack([np.cos(angles), np.sin(angles)], axis=-1).astype(x.dtype)

    columns = algebra.transpose(algebra.reshape(_filled_up(x, length), (*lead, radix, rest, x.shape[-1])), swap)
    factors = Constant(("twiddles", radix, rest, x.dtype, sign), (rest, radix, 2), x.dtype, twiddles)
    turned = _times(_by_product(node, columns, radix, radix, 2, sign), factors)
    rows = _fast(node, algebra.transpose(turned, swap), rest, sign)
    return algebra.reshape(algebra.transpose(rows, swap), (*lead, length, 2))


def _chirp(count: Index, length: Index, dtype: np.dtype, sign: int, cyclic: bool = False) -> Tensor:
    """e^(sign pi i n^2 / length). If `cyclic`, n is the distance to the nearer end."""

    def element(at: Index, part: Index) -> Expr:
        n = from_index(ix.minimum(at, count - at) if cyclic else at)
        turn = cast(call("fmod", n * n, from_index(2 * length)), dtype) / from_index(length, dtype)
        return where(below(part, 1), call("cospi", turn), sign * call("sinpi", turn))

    return Pointwise((count, 2), element, stored=True)


def _by_convolution(node: Node, x: Tensor, length: Index, sign: int) -> Tensor:
    """A length that changes gets a plan for each power of two."""
    size = power_of_two_from(2 * node.guards.peek(length))
    node.guards.at_least(size, 2 * length)
    node.guards.at_least(4 * length, size + 1)
    chirp = _chirp(length, length, x.dtype, sign)
    spectrum = _fast(node, _chirp(size, length, x.dtype, -sign, cyclic=True), size, -1)
    filtered = _times(_fast(node, _times(x, chirp), size, -1), spectrum)
    result = _times(algebra.narrow(_fast(node, filtered, size, 1), x.rank - 2, 0, length), chirp)
    return Pointwise(result.shape, lambda *at: result[at] * (1 / size))
