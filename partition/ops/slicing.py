"""Operators that cut tensors apart, join them, or pick from them."""

import itertools
from collections.abc import Sequence

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Expr
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.host_values import opaque
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, Gathered, HostTensor, Pointwise, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.ops.shapes import axes_of

_FEW_CUTS = 8
_BEYOND_ANY_AXIS = 2**31 - 1
_TO_THE_END = (2**31 - 1, 2**63 - 1)  # for the CPU provider, whichever way the steps go


@lowers("Concat", moves_data=True)
def concat(node: Node, *parts: Tensor, axis: int) -> Tensor:
    # The CPU provider ignores the other dimensions of an empty part.
    filled = [part for part in parts if node.guards.peek(part.size) > 0]
    first = (filled or parts)[0]
    axis = node.axis(axis, first.rank)
    joined = []
    for part in parts:
        fits = part.rank == first.rank and all(
            number == axis or node.guards.equal(*pair)
            for number, pair in enumerate(zip(part.shape, first.shape, strict=True))
        )
        if fits:
            joined.append(part)
        else:
            node.require(node.guards.equal(part.size, 0), "cannot join {} and {}", first.shape, part.shape)
    return algebra.concatenate(joined, axis)


def _readers(node: Node) -> int:
    source = node.source.inputs[0]
    return 0 if source is None else len(source.uses())


def _offset(x: Tensor, number: Index, cuts: int) -> Index:
    """One of many cuts takes its numbers as arguments, so that they all share a few kernels."""
    may_hold_sizes = x.is_small and x.dtype.kind == "i"
    if cuts <= _FEW_CUTS or may_hold_sizes or isinstance(x, Constant | HostTensor):
        return number
    terms = ix.terms_of(number)
    if min(terms.values()) < 0:
        return number
    # Vectors need to know what divides it.
    unit = next(unit for unit in (16, 4, 1) if ix.is_multiple(number, unit))
    return unit * ix.total(opaque(count // unit) * ix.product(key) for key, count in terms.items())


def parts_of(node: Node, x: Tensor, axis: int, lengths: Sequence[Index]) -> list[Tensor]:
    """The caller has checked that `lengths` add up."""
    kinds, starts = len(set(lengths)), itertools.accumulate(lengths, initial=0)
    return [
        algebra.narrow(x, axis, _offset(x, start, len(lengths)), node.size(_offset(x, length, kinds)))
        for start, length in zip(starts, lengths, strict=False)
    ]


def _bound(node: Node, position: Index, extent: Index, low: Index, high: Index) -> Index:
    """A start or end of Slice. Its sign is assumed, so that sizes stay simple, unless they cannot be simple anyway."""
    if isinstance(position, int) and abs(position) >= _BEYOND_ANY_AXIS:
        return high if position > 0 else low
    if isinstance(position, ix.Value):
        position = position + extent * ix.at_least(-1, position)
    elif not node.guards.at_least(position, 0):
        position = position + extent
    return ix.minimum(ix.maximum(position, low), high)


@lowers("Slice", moves_data=True)
def slice_(
    node: Node,
    x: Tensor,
    *given: Tensor | None,
    starts: Sequence[Index] = (),
    ends: Sequence[Index] = (),
    axes: Sequence[int] | None = None,
) -> Tensor:
    given_starts, given_ends, given_axes, given_steps = (*given, None, None, None, None)[:4]
    if given_starts is not None and given_ends is not None:
        starts, ends = node.sizes(given_starts), node.sizes(given_ends)
    chosen = axes_of(node, given_axes, axes or range(len(starts)), x.rank)
    steps = [1] * len(starts) if given_steps is None else node.numbers(given_steps)
    node.require(
        len(starts) == len(ends) == len(set(chosen)) == len(steps), "starts, ends, axes and steps do not match"
    )
    node.require(0 not in steps, "a step is 0")
    for axis, start, end, step in zip(chosen, starts, ends, steps, strict=True):
        extent, step = x.shape[axis], max(min(step, _BEYOND_ANY_AXIS), -_BEYOND_ANY_AXIS)
        if step > 0:
            first, last = _bound(node, start, extent, 0, extent), _bound(node, end, extent, 0, extent)
            span = last - first
        else:
            end = -_BEYOND_ANY_AXIS if any(node.guards.equal(end, greatest) for greatest in _TO_THE_END) else end
            first, last = _bound(node, start, extent, 0, extent - 1), _bound(node, end, extent, -1, extent - 1)
            first = ix.minimum(first, extent - 1)
            span = first - last
        x = algebra.narrow(
            x, axis, _offset(x, first, _readers(node)), ix.ceil_div(ix.maximum(span, 0), abs(step)), step
        )
    return x


@lowers("Split", moves_data=True)
def split(
    node: Node,
    x: Tensor,
    given: Tensor | None = None,
    *,
    axis: int = 0,
    split: Sequence[Index] = (),
    num_outputs: int = 0,
) -> list[Tensor]:
    axis, count = node.axis(axis, x.rank), len(node.source.outputs)
    lengths = list(split if given is None else node.sizes(given))
    if not lengths:
        share = ix.ceil_div(x.shape[axis], count)
        lengths = [share] * (count - 1) + [x.shape[axis] - share * (count - 1) if num_outputs else share]
    fits = len(lengths) == count and node.guards.equal(ix.total(lengths), x.shape[axis])
    node.require(fits, "cannot split {} into {}", x.shape, lengths)
    return parts_of(node, x, axis, lengths)


@lowers("Gather", moves_data=True)
def gather(node: Node, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = node.axis(axis, x.rank)
    extent, shape = x.shape[axis], (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if isinstance(indices, Constant | HostTensor) and indices.size == 1:
        (place,) = node.sizes(indices)
        place = place if node.guards.at_least(place, 0) else place + extent
        inside = node.guards.at_least(place, 0) and node.guards.at_least(extent - 1, place)
        node.require(inside, "the index {} is out of range for {}", node.sizes(indices), x.shape)
        place = _offset(x, place, _readers(node))
        return Pointwise(shape, lambda *at: x[(*at[:axis], place, *at[axis + indices.rank :])])

    def element(*at: Index) -> Expr:
        place = node.index_into(indices[at[axis : axis + indices.rank]], extent, indices.size)
        return x[(*at[:axis], place, *at[axis + indices.rank :])]

    return Gathered(shape, element, indices, axis)
