"""ConvTranspose. Outputs that lie a stride apart use the same taps, so each such phase is a small convolution."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import TRUE, Expr, below, call, const, guarded, within
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, Pointwise, Position, Tensor, variables
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.oplib.windows import Window, channel_last, sliding_window
from onnxruntime_ep_opencl.partition.ops.convolution import with_bias


def _spread(weights: Tensor, dilations: Sequence[int], size: Sequence[int]) -> Tensor:
    """The weights dilated, and filled up to `size`, with zeros."""
    shape = (*weights.shape[:2], *size)
    if shape == weights.shape and set(dilations) == {1}:
        return weights

    def on_host(values: np.ndarray) -> np.ndarray:
        result = np.zeros((*values.shape[:2], *size), values.dtype)
        taps = (slice(0, extent * step, step) for extent, step in zip(values.shape[2:], dilations, strict=True))
        result[(slice(None), slice(None), *taps)] = values
        return result

    def element(*at: Index) -> Expr:
        present, tap = TRUE, [place // step for place, step in zip(at[2:], dilations, strict=True)]
        for place, step, extent in zip(at[2:], dilations, weights.shape[2:], strict=True):
            present &= below(place % step, 1) & below(place // step, extent)
        return guarded(present, weights[(*at[:2], *tap)], 0)

    if isinstance(weights, Constant):
        return weights.transformed(("spread", *dilations, *size), [ix.size_hint(extent) for extent in shape], on_host)
    return Pointwise(shape, element)


def _tap_weight(weights: Tensor, lead: Position, phase: Position, tap: Position, strides: Sequence[int]) -> Expr:
    parts = zip(phase, tap, strides, weights.shape[2:], strict=True)
    return weights[(*lead, *(extent - (number + 1) * stride + offset for offset, number, stride, extent in parts))]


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
    taps = [math.ceil(extent / stride) for extent, stride in zip(reach, strides, strict=True)]
    weights = _spread(weights, dilations, [count * stride for count, stride in zip(taps, strides, strict=True)])
    # A period is one output of each phase. Those before `first` are cropped whole.
    first = [crop // stride for crop, stride in zip(crops, strides, strict=True)]
    crops = [crop % stride for crop, stride in zip(crops, strides, strict=True)]
    periods = tuple(ix.as_size(ix.ceil_div(n + crop, s)) for n, crop, s in zip(spatial, crops, strides, strict=True))
    lead = [count - 1 - start for count, start in zip(taps, first, strict=True)]
    window = Window(tuple(taps), [1] * rank, [1] * rank, lead, [0] * rank, x.shape[2:], periods)
    if channels == group > 1:
        return with_bias(node, _depthwise(x, weights, window, strides, crops, spatial), bias)
    result = with_bias(node, _by_phases(node, x, weights, window, strides, group), bias)
    for axis, (crop, extent) in enumerate(zip(crops, spatial, strict=True), 2):
        result = algebra.narrow(result, axis, crop, extent)
    return result


def _by_phases(node: Node, x: Tensor, weights: Tensor, window: Window, strides: Sequence[int], group: int) -> Tensor:
    inputs, outputs = (node.guards.fixed(extent) for extent in (weights.shape[0] // group, weights.shape[1]))
    image, part, column, channel = variables((x.shape[0], group, outputs, inputs))
    period, phase, tap = variables(window.output), variables(strides), variables(window.size)
    place = [at * stride + offset for at, stride, offset in zip(period, strides, phase, strict=True)]
    return algebra.product(
        (x.shape[0], group * outputs, *(count * stride for count, stride in zip(window.output, strides, strict=True))),
        (image, part * outputs + column, *place),
        batch=[part],
        rows=[image, *period],
        columns=[*phase, column],
        depth=[*tap, channel],
        left=window.patch(x, (image, part * inputs + channel), period, tap, 0),
        right=_tap_weight(weights, (part * inputs + channel, column), phase, tap, strides),
        arithmetic=node.precision,
    )


def _depthwise(
    x: Tensor, weights: Tensor, window: Window, strides: Sequence[int], crops: Sequence[Index], spatial: Sequence[Index]
) -> Tensor:
    channels, multiplier = weights.shape[:2]
    if isinstance(weights, Constant):
        weights = weights.in_order([*range(1, weights.rank), 0])

    def element(image: Index, channel: Index, *place: Index) -> Expr:
        period = [(at + crop) // stride for at, crop, stride in zip(place, crops, strides, strict=True)]
        phase = tuple((at + crop) % stride for at, crop, stride in zip(place, crops, strides, strict=True))

        def step(tap: Position, total: Expr) -> list[Expr]:
            value = window.patch(x, (image, channel // multiplier), period, tap, 0)
            weight = _tap_weight(weights, (channel // multiplier, channel % multiplier), phase, tap, strides)
            return [call("multiply_add", value, weight, total)]

        return window.over_taps([const(0, x.dtype)], step)[0]

    return Pointwise((x.shape[0], channels * multiplier, *spatial), element, order=channel_last(x.rank))


@lowers("Col2Im")
def columns_to_image(node: Node, x: Tensor, image_shape: Tensor, block_shape: Tensor, **geometry: Any) -> Tensor:
    spatial, block = [node.size(extent) for extent in node.sizes(image_shape)], node.numbers(block_shape)
    taps = math.prod(block)
    node.require(x.rank == 3 and min(block, default=0) > 0, "{} does not hold blocks of {}", x.shape, block)
    shape = (x.shape[0], ix.as_size(x.shape[1] // taps), *spatial)
    window = sliding_window(node, algebra.full(shape, 0, x.dtype), block, **geometry)
    node.require_shape(x, (shape[0], shape[1] * taps, ix.product(window.output)), "the input")

    def element(image: Index, channel: Index, *at: Index) -> Expr:
        def step(tap: Position, total: Expr) -> list[Expr]:
            present, origin = TRUE, []
            for place, first, stride, count in zip(
                at, window.source([0] * len(at), tap), window.strides, window.output, strict=True
            ):
                origin.append((place - first) // stride)
                present &= below((place - first) % stride, 1) & within(origin[-1], count)
            value = x[image, channel * taps + ix.flatten(tap, block), ix.flatten(origin, window.output)]
            return [total + guarded(present, value, 0)]

        return window.over_taps([const(0, x.dtype)], step)[0]

    return Pointwise(shape, element)
