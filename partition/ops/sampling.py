"""Operators that read an image between its pixels, at coordinates that the data gives."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.generic.reduction import identity
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    INT32,
    Expr,
    call,
    cast,
    const,
    fold,
    from_index,
    guarded,
    to_index,
    where,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import unflatten
from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.ir.tensor import Input, Pointwise, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.algebra import quotient
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.oplib.windows import channel_last, sliding_window
from onnxruntime_ep_opencl.partition.ops.convolution import convolve, with_bias
from onnxruntime_ep_opencl.partition.ops.resizing import cubic_weight

type Taps = list[tuple[Expr, Expr]]
"""Whole coordinates along one axis, as floats, each with its weight."""
_MOST_BIN_SAMPLES = 4096
_FARTHEST = 2.0**62  # the CPU provider moves a coordinate beyond this, or NaN, to the first edge


def _linear(place: Expr) -> Taps:
    low = call("floor", place)
    return [(low, low + 1 - place), (low + 1, place - low)]


def _cubic(place: Expr) -> Taps:
    low = call("floor", place)
    return [(low + step, cubic_weight(call("abs", place - low - step), -0.75)) for step in range(-1, 3)]


_TAPS: dict[str, Callable[[Expr], Taps]] = {"linear": _linear, "cubic": _cubic}
_TAPS |= {"nearest": lambda place: [(call("rint", place), const(1, place.dtype))]}


def _by_pixels(x: Tensor) -> Tensor:
    """All channels are sampled at the same places, so they can be vectors if they lie side by side."""
    return algebra.laid_out(x, channel_last(x.rank)) if isinstance(x, Input) and ix.is_multiple(x.shape[1], 4) else x


def _weighted(x: Tensor, lead: Sequence[Index], taps: Sequence[Taps], combine: str = "add") -> Expr:
    """Combines the pixels under all taps. Outside the image they are zero, whatever the coordinate, even NaN."""
    terms = []
    for corner in itertools.product(*taps):
        places = [cast(place, INT32) for place, _ in corner]
        tests = ((at >= 0) & (at < from_index(n, INT32)) for at, n in zip(places, x.shape[2:], strict=True))
        term = functools.reduce(operator.mul, (weight for _, weight in corner)) * x[(*lead, *map(to_index, places))]
        terms.append(guarded(functools.reduce(operator.and_, tests), term, 0))
    return functools.reduce(functools.partial(call, combine), terms)


def _clamped(place: Expr, extent: Index) -> Expr:
    return call("min", call("max", place, 0), from_index(extent - 1, place.dtype))


def _reflected(place: Expr, extent: Index, align_corners: int) -> Expr:
    low, span = (0.0, from_index(extent - 1, place.dtype)) if align_corners else (-0.5, from_index(extent, place.dtype))
    travelled = call("fmod", call("abs", place - low), 2 * span)
    return where(span > 0, low + call("min", travelled, 2 * span - travelled), 0)


@lowers("GridSample", "com.microsoft.GridSample")
def grid_sample(
    node: Node, x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    node.require_kind(x, "f")
    taps_at = _TAPS.get(mode.removeprefix("bi"))
    if taps_at is None or padding_mode not in ("zeros", "border", "reflection"):
        raise Unsupported("this mode of sampling is not implemented")
    node.require(grid.rank == x.rank > 2, "a grid of {} does not fit an input of {}", grid.shape, x.shape)
    node.require_shape(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2), "the grid")
    x = _by_pixels(x)

    def taps(share: Expr, extent: Index) -> Taps:
        size = from_index(extent, x.dtype)
        place = (share + 1) * 0.5 * (size - 1) if align_corners else ((share + 1) * size - 1) * 0.5
        found = taps_at(where(call("abs", place) < _FARTHEST, place, 0 if align_corners else -0.5))
        if padding_mode == "reflection":
            return [(_reflected(place, extent, align_corners), weight) for place, weight in found]
        return [(_clamped(place, extent), weight) for place, weight in found] if padding_mode == "border" else found

    def element(image: Index, channel: Index, *at: Index) -> Expr:
        shares = [cast(grid[(image, *at, axis)], x.dtype) for axis in reversed(range(len(at)))]
        return _weighted(x, (image, channel), list(map(taps, shares, x.shape[2:])))

    return Pointwise((*x.shape[:2], *grid.shape[1:-1]), element, stored=True)


@lowers("RoiAlign")
def roi_align(
    node: Node,
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str | None = None,
) -> Tensor:
    is_centred = (coordinate_transformation_mode or ("half_pixel" if node.opset >= 16 else "")) == "half_pixel"
    bins, combine = (output_height, output_width), "add" if mode == "avg" else "max"
    node.require(x.rank == 4 and images.rank == 1 and min(bins) > 0, "cannot pool {} bins from {}", bins, x.shape)
    node.require_shape(regions, (images.shape[0], 4), "the tensor of regions")
    x = _by_pixels(x)

    def element(region: Index, channel: Index, *at: Index) -> Expr:
        image = node.index_into(node.checked(images[region], x.shape[0]), x.shape[0], images.size)
        corners = [regions[region, n] * spatial_scale - 0.5 * is_centred for n in (1, 0, 3, 2)]
        spans = [end - start for start, end in zip(corners[:2], corners[2:], strict=True)]
        steps = [
            quotient(span if is_centred else call("max", span, 1), const(count, x.dtype))
            for span, count in zip(spans, bins, strict=True)
        ]
        counts = [const(sampling_ratio, x.dtype) if sampling_ratio > 0 else call("ceil", step) for step in steps]
        limited = [
            node.checked(cast(call("max", n, 0), INT32), _MOST_BIN_SAMPLES, "a region is too large") for n in counts
        ]
        down, across = map(to_index, limited)

        def step(number: Index, total: Expr) -> list[Expr]:
            row = to_index(from_index(number) / from_index(across))
            taps = []
            for axis, sample in enumerate((row, number - row * across)):
                offset = from_index(at[axis], x.dtype) + quotient(from_index(sample, x.dtype) + 0.5, counts[axis])
                place, extent = corners[axis] + offset * steps[axis], x.shape[2 + axis]
                is_near = (place >= -1) & (place <= from_index(extent, x.dtype))
                taps.append(_linear(where(is_near, _clamped(place, extent), -2)))
            value = _weighted(x, (image, channel), taps, combine)
            return [where(from_index(number) > 0, call(combine, total, value), value)]

        (total,) = fold(down * across, [const(0, x.dtype)], step)
        return total / from_index(ix.maximum(down * across, 1), x.dtype) if combine == "add" else total

    return Pointwise((images.shape[0], x.shape[1], *bins), element, order=channel_last(4), stored=True)


@lowers("DeformConv")
def deformable_conv(
    node: Node,
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **geometry: Any,
) -> Tensor:
    fits = weights.rank == x.rank > 2 and offset_group > 0 and node.guards.equal(x.shape[1] % offset_group, 0)
    node.require(fits, "weights of {} do not fit an input of {}", weights.shape, x.shape)
    window = sliding_window(node, x, [node.guards.fixed(extent) for extent in weights.shape[2:]], **geometry)
    rank, taps = x.rank - 2, ix.product(window.size)
    node.require_shape(offsets, (x.shape[0], offset_group * taps * rank, *window.output), "the tensor of offsets")
    node.require_shape(mask, (x.shape[0], offset_group * taps, *window.output), "the mask")
    x = _by_pixels(x)

    def element(image: Index, channel: Index, *position: Index) -> Expr:
        *at, tap = position
        moved = channel // (x.shape[1] // offset_group) * taps + tap
        source = window.source(at, unflatten(tap, window.size))
        places = [from_index(source[n], x.dtype) + offsets[(image, moved * rank + n, *at)] for n in range(rank)]
        value = _weighted(x, (image, channel), list(map(_linear, places)))
        return value * mask[(image, moved, *at)] if mask else value

    patches = Pointwise((*x.shape[:2], *window.output, taps), element, order=channel_last(x.rank + 1), stored=True)
    result = convolve(node, patches, algebra.reshape(weights, (*weights.shape[:2], *[1] * rank, taps)), group)
    return with_bias(node, algebra.reshape(result, result.shape[:-1]), bias)


@lowers("AffineGrid")
def affine_grid(node: Node, theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    images, _, *spatial = [node.size(extent) for extent in node.sizes(size)]
    node.require_shape(theta, (images, len(spatial), len(spatial) + 1), "theta")

    def element(image: Index, *at: Index) -> Expr:
        total = theta[image, at[-1], len(spatial)]
        for number, (place, extent) in enumerate(zip(at[-2::-1], spatial[::-1], strict=True)):
            twice, span = (2 * place, ix.maximum(extent - 1, 1)) if align_corners else (2 * place + 1, extent)
            share = quotient(from_index(twice, theta.dtype), from_index(span, theta.dtype))
            total += theta[image, at[-1], number] * (share - 1)
        return total

    return Pointwise((images, *spatial, len(spatial)), element)


@lowers("MaxRoiPool")
def max_roi_pool(
    node: Node, x: Tensor, regions: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    fits = x.rank == 4 and regions.rank == len(pooled_shape) == 2 and min(pooled_shape) > 0
    node.require(fits, "cannot pool {} bins from {}", pooled_shape, x.shape)
    node.require_shape(regions, (regions.shape[0], 5), "the tensor of regions")
    x = _by_pixels(x)

    def span(region: Index, axis: int, place: Index) -> tuple[Index, Index]:
        scaled = [regions[region, number - axis] * spatial_scale for number in (2, 4)]
        first, last = (call("trunc", corner + call("copysign", 0.5, corner)) for corner in scaled)
        step, extent = quotient(call("max", last - first + 1, 1), const(pooled_shape[axis], x.dtype)), x.shape[2 + axis]
        ends = (call("floor", from_index(place, x.dtype) * step), call("ceil", from_index(place + 1, x.dtype) * step))
        start, stop = (ix.minimum(ix.maximum(to_index(cast(first + end, INT32)), 0), extent) for end in ends)
        return start, ix.maximum(stop - start, 0)

    def element(region: Index, channel: Index, row: Index, column: Index) -> Expr:
        image = node.index_into(node.checked(cast(regions[region, 0], INT32), x.shape[0]), x.shape[0], regions.size)
        (top, height), (left, width) = span(region, 0, row), span(region, 1, column)

        def line(down: Index, best: Expr) -> list[Expr]:
            return fold(width, [best], lambda n, so_far: [call("max", so_far, x[image, channel, top + down, left + n])])

        return where(from_index(height * width) > 0, fold(height, [identity("max", x.dtype)], line)[0], 0)

    return Pointwise((regions.shape[0], x.shape[1], *pooled_shape), element, order=channel_last(4), stored=True)
