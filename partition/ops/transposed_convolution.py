"""ConvTranspose and Col2Im. Nothing is multiplied by a zero that fills a gap, which would spread NaN and waste time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Expr
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, Formula, Input, Pointwise, Tensor, variables
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.oplib.windows import Window, channel_last, sliding_window
from onnxruntime_ep_opencl.partition.ops.convolution import with_bias


@lowers("ConvTranspose")
def conv_transpose(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> Tensor:
    misfit, rank = "weights of {} do not fit an input of {}" + f" in {group} group(s)", x.rank - 2
    node.require(weights.rank == x.rank > 2 and group > 0, misfit, weights.shape, x.shape)
    channels, outputs, *size = (node.guards.fixed(extent) for extent in weights.shape)
    fits = channels % group == 0 and min(channels, outputs, *size) > 0 and node.guards.equal(x.shape[1], channels)
    node.require(fits, misfit, weights.shape, x.shape)
    strides, dilations, extra = strides or [1] * rank, dilations or [1] * rank, output_padding or [0] * rank
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
    fits = len(strides) == len(dilations) == len(extra) == len(pads) / 2 and len(strides) == rank
    fits = fits and min(*strides, *dilations) > 0 and min(pads) >= 0 and len(output_shape) in (0, rank, x.rank)
    node.require(fits, "the attributes do not fit an input of {}", x.shape)
    reach = [(extent - 1) * step + 1 for extent, step in zip(size, dilations, strict=True)]
    crops: list[Index] = []
    spatial: list[Index] = []
    for axis, (extent, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
        whole = (extent - 1) * stride + reach[axis] + extra[axis]
        before, total = pads[axis], pads[axis] + pads[rank + axis]
        if output_shape or auto_pad.startswith("SAME"):
            total = node.guards.fixed(whole - (output_shape[axis - rank] if output_shape else extent * stride))
            total = total if output_shape else max(total, 0)
            before = (max(total, 0) + (auto_pad != "SAME_UPPER")) // 2
        crops.append(before)
        spatial.append(node.size(whole - total))
    window = Window(
        tuple(size),
        strides,
        dilations,
        crops,
        [0] * rank,
        tuple(spatial),
        x.shape[2:],
        False,
        node.profile.unrolled_taps,
    )
    if channels == group > 1:
        return with_bias(node, _depthwise(x, weights, window), bias)
    steps = zip(size, strides, dilations, strict=True)
    if all(stride == 1 or (gap == 1 and taps % stride == 0) for taps, stride, gap in steps) and _is_finite(weights):
        return _by_phases(node, x, weights, bias, window, group)
    return with_bias(node, _by_columns(node, x, weights, window, group), bias)


def _is_finite(weights: Tensor) -> bool:
    """Whether the weights can safely be multiplied by the zeros around the input."""
    if isinstance(weights, Constant):
        return weights.dtype.kind != "f" or bool(np.isfinite(weights.fetch()).all())
    return isinstance(weights, Formula) and all(map(_is_finite, weights.sources))


def _by_phases(node: Node, x: Tensor, weights: Tensor, bias: Tensor | None, window: Window, group: int) -> Tensor:
    """Outputs that lie a stride apart use the same taps, so each such phase is a small convolution."""
    inputs, outputs = (node.guards.fixed(extent) for extent in (weights.shape[0] // group, weights.shape[1]))
    strides = window.strides
    taps = tuple(extent // stride for extent, stride in zip(window.size, strides, strict=True))
    # A period is one output of each phase. The first few may be cropped whole.
    crops = [crop % stride for crop, stride in zip(window.before, strides, strict=True)]
    periods = [ix.as_size(ix.ceil_div(n + crop, s)) for n, crop, s in zip(window.input, crops, strides, strict=True)]
    parts = zip(taps, window.dilations, window.before, strides, strict=True)
    lead = [(count - 1) * gap - crop // stride for count, gap, crop, stride in parts]
    small = Window(taps, [1] * len(taps), window.dilations, lead, window.after, x.shape[2:], tuple(periods))
    if node.profile.is_cpu and isinstance(x, Input) and ix.product(taps) != 1:  # so that patches are read in place
        x = algebra.laid_out(x, channel_last(x.rank))
    image, part, column, channel = variables((x.shape[0], group, outputs, inputs))
    period, phase, tap = variables(periods), variables(strides), variables(taps)
    place = [at * stride + offset for at, stride, offset in zip(period, strides, phase, strict=True)]
    flipped = [(count - 1 - n) * s + offset for count, n, s, offset in zip(taps, tap, strides, phase, strict=True)]
    result = algebra.product(
        node,
        (x.shape[0], group * outputs, *(count * stride for count, stride in zip(periods, strides, strict=True))),
        (image, part * outputs + column, *place),
        batch=[part],
        rows=[image, *period],
        columns=[*phase, column],
        depth=[*tap, channel],
        left=small.patch(x, (image, part * inputs + channel), period, tap, 0),
        right=weights[(part * inputs + channel, column, *flipped)],
        arithmetic=node.precision,
    )
    result = with_bias(node, result, bias)
    for axis, (crop, extent) in enumerate(zip(crops, window.input, strict=True), 2):
        result = algebra.narrow(result, axis, crop, extent)
    return result


def _by_columns(node: Node, x: Tensor, weights: Tensor, window: Window, group: int) -> Tensor:
    """One product gives what each input adds under each tap, and col2im adds that up."""
    inputs, outputs = (node.guards.fixed(extent) for extent in (weights.shape[0] // group, weights.shape[1]))
    image, part, column, channel = variables((x.shape[0], group, outputs, inputs))
    place, tap = variables(x.shape[2:]), variables(window.size)
    columns = algebra.product(
        node,
        (x.shape[0], *x.shape[2:], *window.size, group * outputs),
        (image, *place, *tap, part * outputs + column),
        batch=[part],
        rows=[image, *place],
        columns=[*tap, column],
        depth=[channel],
        left=x[(image, part * inputs + channel, *place)],
        right=weights[(part * inputs + channel, column, *tap)],
        arithmetic=node.precision,
    )

    def element(image: Index, channel: Index, *at: Index) -> Expr:
        return window.sum_over(at, lambda origin, tap: columns[(image, *origin, *tap, channel)])

    return Pointwise((x.shape[0], group * outputs, *window.input), element, order=channel_last(x.rank), stored=True)


def _depthwise(x: Tensor, weights: Tensor, window: Window) -> Tensor:
    channels, multiplier = weights.shape[:2]
    if isinstance(weights, Constant):
        weights = weights.in_order([*range(1, weights.rank), 0])

    def element(image: Index, channel: Index, *at: Index) -> Expr:
        own, copy = channel // multiplier, channel % multiplier
        return window.sum_over(at, lambda origin, tap: x[(image, own, *origin)] * weights[(own, copy, *tap)])

    return Pointwise((x.shape[0], channels * multiplier, *window.input), element, order=channel_last(x.rank))


@lowers("Col2Im")
def columns_to_image(node: Node, x: Tensor, image_shape: Tensor, block_shape: Tensor, **geometry: Any) -> Tensor:
    spatial, block = [node.size(extent) for extent in node.sizes(image_shape)], node.numbers(block_shape)
    taps = math.prod(block)
    node.require(x.rank == 3 and min(block, default=0) > 0, "{} does not hold blocks of {}", x.shape, block)
    shape = (x.shape[0], ix.as_size(x.shape[1] // taps), *spatial)
    window = sliding_window(node, algebra.full(shape, 0, x.dtype), block, **geometry)
    node.require_shape(x, (shape[0], shape[1] * taps, ix.product(window.output)), "the input")

    columns, rank = algebra.reshape(x, (*shape[:2], *block, *window.output)), len(block)
    if not window.is_separable:
        return _gathered(columns, window, range(rank))
    for axis in range(rank):
        columns = _gathered(columns, window, [axis])
    return columns


def _gathered(columns: Tensor, window: Window, axes: Sequence[int]) -> Tensor:
    """Col2Im along `axes`. `columns` is [batch, channels, taps..., places...], and has lost the earlier axes' taps."""
    part, later_taps = window.part(axes), window.size[axes[-1] + 1 :]
    start = len(later_taps) + axes[0]

    def element(image: Index, channel: Index, *at: Index) -> Expr:
        before, place, after = at[:start], at[start : start + len(axes)], at[start + len(axes) :]
        return part.sum_over(place, lambda origin, tap: columns[(image, channel, *tap, *before, *origin, *after)])

    shape = (*columns.shape[:2], *later_taps, *window.input[: axes[-1] + 1], *window.output[axes[-1] + 1 :])
    return Pointwise(shape, element, order=range(len(shape)), stored=window.is_separable)
