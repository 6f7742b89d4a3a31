"""A convolution of an image whose pixels were repeated, as in decoders and upscalers, done on the small image.

Taps that fall on copies of one pixel have their weights added first: after a doubling, nine become four.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, TRUE, Expr, call, const, fold, guarded, where, within
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import unflatten
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, Pointwise, Repeated, Tensor, variables
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node
from onnxruntime_ep_opencl.partition.oplib.windows import Window

_FEWEST_INPUTS = 16  # with fewer, storing the results takes longer than computing them


def _summed(weights: np.ndarray, factors: Sequence[int], taps: Sequence[int], before: Sequence[int]) -> np.ndarray:
    """By [*phase, *tap, output, input]. A phase is where an output lies among the copies of a pixel."""
    by_tap = np.ascontiguousarray(np.moveaxis(weights, (0, 1), (-2, -1)), FLOAT32)
    result = np.zeros((*factors, *taps, *weights.shape[:2]), FLOAT32)
    for phase, tap in itertools.product(np.ndindex(*factors), np.ndindex(weights.shape[2:])):
        first = np.subtract(phase, before)
        result[*phase, *((first + tap) // factors - first // factors)] += by_tap[tap]
    return result


def _with_plain_infinities(sums: Tensor, x: Tensor, weights: Tensor, window: Window) -> Tensor:
    """An infinite pixel under taps of both signs gives NaN, so what came out infinite is computed again, tap by tap."""
    depth = (*window.size, weights.shape[1])

    def element(image: Index, column: Index, *place: Index) -> Expr:
        def step(k: Index, total: Expr) -> list[Expr]:
            *tap, channel = unflatten(k, depth)
            return [total + window.patch(x, (image, channel), place, tap, 0) * weights[(column, channel, *tap)]]

        value = sums[(image, column, *place)]
        (plain,) = fold(ix.product(depth), [const(0, FLOAT32)], step)
        return where(call("abs", value) > np.finfo(FLOAT32).max, plain, value)

    return Pointwise(sums.shape, element)


def before_upsampling(node: Node, x: Tensor, weights: Tensor, window: Window) -> Tensor | None:
    """The convolution, unless `x` is not repeated or some phases would have more taps than others."""
    large, factors = x, [1] * len(window.size)
    while isinstance(x, Repeated) and x.axis >= 2:
        factors[x.axis - 2], x = factors[x.axis - 2] * x.factor, x.source
    before = tuple(pad for pad in window.before if isinstance(pad, int))
    is_plain = {*window.strides, *window.dilations} == {1} and len(before) == len(factors)
    if not (is_plain and isinstance(weights, Constant) and weights.dtype == FLOAT32):
        return None
    (outputs, inputs, *size), periods = weights.shape, [n // f for n, f in zip(window.output, factors, strict=True)]
    taps = [(extent - 1) // factor + 1 for extent, factor in zip(size, factors, strict=True)]
    parts = zip(size, window.output, factors, strict=True)
    is_even = all((extent - 1) % factor == 0 and ix.is_multiple(ix.unwrapped(n), factor) for extent, n, factor in parts)
    if taps == size or not is_even or inputs < _FEWEST_INPUTS:
        return None
    if not math.prod(factors) * weights.largest_magnitude < float(np.finfo(FLOAT32).max):
        return None
    name, shape = ("summed taps", *factors, *before), (*factors, *taps, outputs, inputs)
    summed = weights.transformed(name, shape, lambda array: _summed(array, factors, taps, before), FLOAT32)
    image, column, channel = variables((x.shape[0], outputs, inputs))
    period, phase, tap = variables(list(map(ix.as_size, periods))), variables(factors), variables(taps)
    place, source, inside = [], [], TRUE
    for axis, (factor, pad) in enumerate(zip(factors, before, strict=True)):
        place.append(period[axis] * factor + phase[axis])
        source.append(period[axis] + tap[axis] + (phase[axis] + (factor - 1) * pad) // factor - pad)
        inside &= within(source[-1], x.shape[2 + axis])
    sums = algebra.product(
        node,
        (x.shape[0], outputs, *window.output),
        (image, column, *place),
        batch=phase,
        rows=[image, *period],
        columns=[column],
        depth=[*tap, channel],
        left=guarded(inside, x[(image, channel, *source)], 0),
        right=summed[(*phase, *tap, column, channel)],
        arithmetic=node.precision,
    )
    result = _with_plain_infinities(sums, large, weights, window)
    result.halved = [large, sums] if node.precision == "fp16" else []
    return result
