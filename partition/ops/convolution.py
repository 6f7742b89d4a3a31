"""Convolution: a product whose left operand is gathered on the fly, or a window if each channel stands alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT32, Arithmetic, Expr, below, call, cast, const, guarded
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, Input, Pointwise, Position, Tensor, variables
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.oplib.upsampled_convolution import before_upsampling
from onnxruntime_ep_opencl.partition.oplib.windows import (
    Window,
    channel_last,
    for_vectors,
    sliding_window,
    with_margins,
)

_MANY_TAPS, _MANY_TAPS_ON_CPU = 1 << 20, 1 << 14
_FEW_CHANNELS, _MANY_CHANNELS = 8, 32
_UNROLLED_TERMS = 32


@lowers("Conv")
def conv(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
) -> Tensor:
    geometry: dict[str, Any] = {"auto_pad": auto_pad, "pads": pads, "strides": strides, "dilations": dilations}
    return with_bias(node, convolve(node, x, weights, group, **geometry), bias)


def with_bias(node: Node, result: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return result
    fits = bias.rank == 1 and node.guards.equal(bias.shape[0], result.shape[1])
    node.require(fits, "a bias of {} does not fit a result of {}", bias.shape, result.shape)
    return Pointwise(result.shape, lambda *at: result[at] + bias[at[1]])


def convolve(
    node: Node, x: Tensor, weights: Tensor, group: int, arithmetic: Arithmetic | None = None, **geometry: Any
) -> Tensor:
    """`geometry` is as for `sliding_window`."""
    misfit = "weights of {} do not fit an input of {}" + f" in {group} group(s)"
    node.require(weights.rank == x.rank > 2 and group > 0, misfit, weights.shape, x.shape)
    outputs, inputs, *size = (node.guards.fixed(extent) for extent in weights.shape)
    fits = outputs % group == 0 and node.guards.equal(x.shape[1], inputs * group)
    node.require(fits, misfit, weights.shape, x.shape)
    window = sliding_window(node, x, size, **geometry)
    shape = (x.shape[0], outputs, *window.output)
    has_thin_groups = node.profile.is_cpu and inputs <= outputs // group <= node.profile.lanes // 2
    if group > 1 and (inputs == 1 or (has_thin_groups and arithmetic != "exact" and outputs % node.profile.lanes == 0)):
        result = _as_window(node, x, weights, window, shape, outputs // group, arithmetic == "exact")
        result.halved = [x] if (arithmetic or node.precision) == "fp16" and not node.profile.is_cpu else []
        return result
    if group == 1 and arithmetic is None and (on_small_image := before_upsampling(node, x, weights, window)):
        return on_small_image
    taps = size_hint(ix.product((x.shape[0], *window.output, *size)))
    if node.profile.is_cpu:
        origins = x.sources if arithmetic == "exact" else [x]  # bytes are centred as they are read
        is_wide_input = inputs >= _MANY_CHANNELS and any(isinstance(origin, Input) for origin in origins)
        is_scattered = inputs < _FEW_CHANNELS or is_wide_input
        if group == 1 and is_scattered and size_hint(ix.product(size)) > 1 and taps > _MANY_TAPS_ON_CPU:
            # In a padded, channel-last copy, each line of a patch lies in one piece, and is read in place.
            x, window = with_margins(x, window, 0, channel_last(x.rank))
    elif group == 1 and inputs == 3 and isinstance(weights, Constant) and taps > _MANY_TAPS:
        x, weights, inputs = *_with_fourth_channel(x, weights), 4
    image, part, column, channel = variables((x.shape[0], group, outputs // group, inputs))
    place, tap = variables(window.output), variables(window.size)
    output_channel = part * (outputs // group) + column
    return algebra.product(
        node,
        shape,
        (image, output_channel, *place),
        batch=[part],
        rows=[image, *place],
        columns=[column],
        depth=[*tap, channel],
        left=window.patch(x, (image, part * inputs + channel), place, tap, 0),
        right=weights[(output_channel, channel, *tap)],
        arithmetic=arithmetic or node.precision,
    )


def _with_fourth_channel(x: Tensor, weights: Constant) -> tuple[Tensor, Tensor]:
    """Patches of a large colour image are gathered much faster once each pixel is one vector."""

    def pixel(image: Index, channel: Index, *place: Index) -> Expr:
        return guarded(below(channel, 3), x[(image, channel, *place)], 0)

    widths = [(0, int(axis == 1)) for axis in range(weights.rank)]
    shape = [ix.static(extent) for extent in algebra.replaced(weights.shape, 1, 4)]
    padded = Pointwise(algebra.replaced(x.shape, 1, 4), pixel, order=channel_last(x.rank), stored=True)
    return padded, weights.transformed("fourth channel", shape, lambda array: np.pad(array, widths))


def _as_window(
    node: Node, x: Tensor, weights: Tensor, window: Window, shape: Sequence[Index], outputs: int, exact: bool
) -> Tensor:
    """For groups of so few `outputs` that they would fill no tile. Vectors then run across the groups."""
    inputs = node.guards.fixed(weights.shape[1])
    if inputs == 1:
        order = range(x.rank) if isinstance(x, Input) else channel_last(x.rank)
        x, window = for_vectors(node, x, window, 0)
    else:
        order = channel_last(x.rank)
        x = algebra.laid_out(x, order)
    if isinstance(weights, Constant):
        weights = weights.in_order([*range(1, weights.rank), 0])
    dtype = INT32 if exact and not ix.always_below(ix.product(window.size), 257) else x.dtype

    def element(image: Index, channel: Index, *place: Index) -> Expr:
        def step(tap: Position, total: Expr) -> Expr:
            for member in range(inputs):
                value = window.patch(x, (image, channel // outputs * inputs + member), place, tap, 0)
                total = call("multiply_add", cast(value, dtype), cast(weights[(channel, member, *tap)], dtype), total)
            return total

        total = window.combined("add", const(0, dtype), step)
        return cast(total, INT32) if exact else total

    if inputs > 1:
        window = replace(window, unrolled_taps=_UNROLLED_TERMS // inputs)
    return Pointwise(shape, element, order=order, stored=window.is_large or inputs > 1)
