"""Resize, one axis after the other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Expr,
    call,
    cast,
    const,
    equal,
    fold,
    from_index,
    to_index,
    where,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.ir.host_values import host_index
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, Pointwise, Repeated, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.algebra import quotient
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers

_TIE = 1e-6  # so near to a half, a coordinate is a tie that rounding has moved
_NEARLY_WHOLE = 1 + 1e-6  # bytes are truncated, as on the CPU, but a level area must not lose a step to rounding
_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda x: where(x - call("floor", x) > 0.5 + _TIE, call("ceil", x), call("floor", x)),
    "round_prefer_ceil": lambda x: where(x - call("floor", x) < 0.5 - _TIE, call("floor", x), call("ceil", x)),
    "floor": partial(call, "floor"),
    "ceil": partial(call, "ceil"),
}
_TRANSFORMS = {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"}
_TRANSFORMS |= {"asymmetric", "align_corners", "tf_crop_and_resize"}
_REPEATING = {("asymmetric", "floor"), ("tf_half_pixel_for_nn", "floor")}
_REPEATING |= {(f"{kind}half_pixel", f"round_prefer_{way}") for kind in ("", "pytorch_") for way in ("floor", "ceil")}
"""With a whole scale, these pairs of transform and rounding repeat each element."""
_ONE = const(1, FLOAT32)


def _real(index: Index) -> Expr:
    return from_index(index, FLOAT32)


@dataclass(frozen=True)
class _Axis:
    number: int
    before: Index
    after: Index
    scale: Expr
    region: tuple[Expr, Expr]
    transform: str
    widest: np.dtype
    """The CPU provider sums a symmetric coordinate in float64, which decides where it is nearly whole."""

    def source(self, place: Index) -> Expr:
        """Where an output lies in the input."""
        if self.transform == "tf_crop_and_resize":
            return self._transformed(place)
        return where(equal(self.scale, 1), _real(place), self._transformed(place))

    def _transformed(self, place: Index) -> Expr:
        at, last, steps = _real(place), _real(self.before - 1), _real(ix.maximum(self.after - 1, 1))
        centred, is_single = quotient(at + 0.5, self.scale), _real(self.after) < 2
        match self.transform:
            case "asymmetric":
                return quotient(at, self.scale)
            case "align_corners":
                return quotient(at * last, steps)
            case "tf_half_pixel_for_nn":
                return centred
            case "pytorch_half_pixel":
                return where(is_single, 0, centred - 0.5)
            case "half_pixel_symmetric":
                shortfall = 1 - quotient(_real(self.after), self.scale * _real(self.before))
                offset, scale = (cast(part, self.widest) for part in (_real(self.before) * 0.5 * shortfall, self.scale))
                return cast(offset + quotient(cast(at + 0.5, self.widest), scale) - 0.5, FLOAT32)
            case "tf_crop_and_resize":
                start, end = self.region
                return where(
                    is_single, 0.5 * (start + end) * last, start * last + quotient(at * (end - start) * last, steps)
                )
        return centred - 0.5

    def clamped(self, place: Expr) -> Expr:
        return call("min", where(place > 0, place, 0), _real(self.before - 1))

    def whole(self, place: Expr) -> Expr:
        return call("min", cast(self.clamped(place), INT32), from_index(self.before - 1, INT32))

    def read(self, x: Tensor, at: Sequence[Index], place: Expr) -> Expr:
        return self.read_whole(x, at, self.whole(place))

    def read_whole(self, x: Tensor, at: Sequence[Index], whole: Expr) -> Expr:
        return x[algebra.replaced(at, self.number, to_index(whole, self.before))]

    def shape(self, x: Tensor) -> Sequence[Index]:
        return algebra.replaced(x.shape, self.number, self.after)


def _whole_scale(axis: _Axis) -> int | None:
    return int(axis.scale.attr) if axis.scale.op == "const" and float(axis.scale.attr).is_integer() else None


def _nearest(x: Tensor, axis: _Axis, rounding: str) -> Tensor:
    factor = _whole_scale(axis)
    if factor and (axis.transform, rounding) in _REPEATING and axis.after == axis.before * factor:
        return Repeated(x, axis.number, factor)
    if rounding == "by_scale":
        return Pointwise(axis.shape(x), lambda *at: axis.read(x, at, _rounded_by_scale(axis, at[axis.number])))
    return Pointwise(axis.shape(x), lambda *at: axis.read(x, at, _ROUNDINGS[rounding](axis.source(at[axis.number]))))


def _rounded_by_scale(axis: _Axis, place: Index) -> Expr:
    """Before opset 11."""
    return where(axis.scale < 1, call("ceil", axis.source(place)), call("floor", axis.source(place)))


def _linear(x: Tensor, axis: _Axis) -> Tensor:
    def element(*at: Index) -> Expr:
        source = axis.clamped(axis.source(at[axis.number]))
        low = call("floor", source)
        # Both neighbours of the last element are itself, and a weight of 0 would turn an infinity there into NaN.
        share = cast(where(low < _real(axis.before - 1), source - low, 0.5), x.dtype)
        return (1 - share) * axis.read(x, at, low) + share * axis.read(x, at, low + 1)

    return Pointwise(axis.shape(x), element)


def cubic_weight(distance: Expr, a: float) -> Expr:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return where(distance <= 1, near, where(distance < 2, far, 0))


def _filtered(x: Tensor, axis: _Axis, cubic: float | None, antialias: bool, exclude_outside: bool) -> Tensor:
    """A weighted mean of the neighbours. With `antialias`, the filter widens as the axis shrinks."""
    narrowing = call("min", axis.scale, 1) if antialias else _ONE
    radius = call("ceil", quotient(const(1 if cubic is None else 2, FLOAT32), narrowing))
    taps = 2 * host_index(cast(radius, INT64))

    def place_of(output: Index, tap: Index) -> Expr:
        return call("floor", axis.source(output)) - radius + _real(tap + 1)

    def whole_of(tap: Index, output: Index) -> Expr:
        return axis.whole(place_of(output, tap))

    def weight_of(tap: Index, output: Index) -> Expr:
        place = place_of(output, tap)
        distance = call("abs", place - axis.source(output)) * narrowing
        weight = call("max", 1 - distance, 0) if cubic is None else cubic_weight(distance, cubic)
        return where(equal(axis.clamped(place), place), weight, 0) if exclude_outside else weight

    def tabulated(entry: Callable[[Index, Index], Expr]) -> Callable[[Index, Index], Expr]:
        """A wide filter is worked out once, and not for every line again."""
        if not antialias:
            return entry
        table = Pointwise((taps, axis.after), entry, stored=True)
        return lambda tap, output: table[tap, output]

    weight_at, whole_at = tabulated(weight_of), tabulated(whole_of)

    def element(*at: Index) -> Expr:
        def step(tap: Index, total: Expr, weights: Expr) -> list[Expr]:
            weight, whole = weight_at(tap, at[axis.number]), whole_at(tap, at[axis.number])
            term = cast(weight, x.dtype) * axis.read_whole(x, at, whole)
            return [total + (where(equal(weight, 0), 0, term) if antialias else term), weights + weight]

        total, weights = fold(taps, [const(0, x.dtype), const(0, FLOAT32)], step)
        return quotient(total, cast(weights, x.dtype)) if antialias or exclude_outside else total

    return Pointwise(axis.shape(x), element, stored=antialias)


def _scaled_size(extent: Index, scale: Expr) -> Index:
    if scale.op == "const" and float(scale.attr).is_integer():
        return extent * int(scale.attr)
    if scale.op == "const" and (divisor := 1 / float(scale.attr)).is_integer():
        return extent // int(divisor)
    return host_index(cast(scale * _real(extent), INT64))


def _ratio(size: Index, extent: Index) -> Expr:
    factor = size // extent
    if isinstance(factor, int) and factor * extent == size and extent != 0:
        return const(factor, FLOAT32)
    return quotient(_real(size), _real(ix.maximum(extent, 1)))


def _targets(
    node: Node, extents: Sequence[Index], scales: Tensor | None, sizes: Tensor | None, policy: str
) -> list[tuple[Index, Expr]]:
    """The new size and the scale of each axis."""
    if sizes is None or node.guards.equal(sizes.size, 0):
        factors = node.values(scales) if scales else []
        node.require(len(factors) == len(extents), "there must be one scale or one size for each axis")
        node.require(all(node.guards.holds(factor > 0) for factor in factors), "a scale is not positive")
        return [(_scaled_size(extent, factor), factor) for extent, factor in zip(extents, factors, strict=True)]
    node.require_shape(sizes, [len(extents)], "the tensor of sizes")
    asked = [node.size(size) for size in node.sizes(sizes)]
    factors = list(map(_ratio, asked, extents))
    if policy == "stretch":
        return list(zip(asked, factors, strict=True))
    factor = reduce(partial(call, "min" if policy == "not_larger" else "max"), factors)
    return [(host_index(cast(factor * _real(extent) + 0.5, INT64)), factor) for extent in extents]


@lowers("Resize")
def resize(
    node: Node,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    transform = coordinate_transformation_mode
    if mode not in ("nearest", "linear", "cubic") or transform not in _TRANSFORMS or nearest_mode not in _ROUNDINGS:
        raise Unsupported("this mode of resizing is not implemented")
    stored_type = x.dtype
    if mode == "linear" and not antialias and x.dtype.itemsize == 1:
        x = algebra.pointwise(node, lambda value: cast(value, FLOAT32), x)
    if mode != "nearest":
        node.require_kind(x, "f")
    if node.opset < 11:
        scales, transform, nearest_mode = roi, "asymmetric", "floor" if node.op_type == "Upsample" else "by_scale"
    chosen = [node.axis(axis, x.rank) for axis in axes or range(x.rank)]
    targets = _targets(node, [x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    crops = transform == "tf_crop_and_resize"
    region = [const(0, FLOAT32)] * len(chosen) + [_ONE] * len(chosen)
    if crops and roi is not None:
        node.require_shape(roi, [len(region)], "roi")
        region = [cast(value, FLOAT32) for value in node.values(roi)]
    resized, widest = [], FLOAT64 if node.profile.has_double else FLOAT32
    for number, (size, scale), start, end in zip(chosen, targets, region, region[len(chosen) :], strict=False):
        # Only leaving an axis alone is an assumption: resizing it is right for a scale of 1 too.
        is_same = equal(start, 0) & equal(end, 1) & equal(scale, 1)
        if not (node.guards.peek(host_index(cast(is_same, INT64))) and node.guards.holds(is_same)):
            has_source = node.guards.at_least(x.shape[number], 1) or node.guards.equal(size, 0)
            node.require(has_source, f"axis {number} of {{}} is empty", x.shape)
            resized.append(_Axis(number, x.shape[number], node.size(size), scale, (start, end), transform, widest))
    for axis in resized if antialias else reversed(resized):  # the last axis is the dearest: do it on the smaller image
        if mode == "nearest":
            x = _nearest(x, axis, nearest_mode)
        elif mode == "linear" and not antialias:
            x = _linear(x, axis)
        else:
            x = _filtered(x, axis, cubic_coeff_a if mode == "cubic" else None, bool(antialias), bool(exclude_outside))
    x = reduce(partial(_extrapolated, extrapolation_value), resized, x) if crops else x
    if x.dtype == stored_type:
        return x
    return algebra.pointwise(node, lambda value: cast(value * _NEARLY_WHOLE, stored_type), x)


def _extrapolated(value: float, x: Tensor, axis: _Axis) -> Tensor:
    def element(*at: Index) -> Expr:
        source = axis.source(at[axis.number])
        return where(equal(axis.clamped(source), source), x[at], value)

    return Pointwise(x.shape, element)


@lowers("Upsample")
def upsample(
    node: Node, x: Tensor, given: Tensor | None = None, *, mode: str = "nearest", scales: Sequence[float] = ()
) -> Tensor:
    return resize(node, x, given or Constant.of(np.array(scales, np.float32)), mode=mode)
