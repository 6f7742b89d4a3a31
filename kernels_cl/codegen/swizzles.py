"""Loads whose lanes lie near each other, though not in order: a few dense vectors, and one shuffle of them."""

from typing import NamedTuple

from onnxruntime_ep_opencl.kernels_cl.codegen.lane_steps import steps_of
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Buffer, Rewriter
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index

_MOST_VECTORS = 4


class Swizzle(NamedTuple):
    width: int
    """Of the dense vectors."""
    lanes: list[tuple[Index, int]]
    """For each lane, where its dense vector starts, and its place in that."""


def swizzle_of(buffer: Buffer, offset: Index, lane: ix.Var) -> Swizzle | None:
    """No dense vector reaches outside the buffer."""
    width, steps = ix.static(lane.extent), steps_of(offset, lane)
    if steps is None or max(steps) - min(steps) >= _MOST_VECTORS * width:
        return None
    first = Rewriter({lane: 0}).index(offset)
    constant = ix.terms_of(first).get((), 0)
    base, places = first - constant, [constant + step for step in steps]
    if ix.is_multiple(base, width) and ix.is_multiple(buffer.size, width):  # neighbouring loads then share vectors
        return Swizzle(width, [(base + place // width * width, place % width) for place in places])
    low, high = min(places), max(places)
    width = min(width, 1 << (high - low + 1).bit_length() - 1)
    starts = [min(place - (place - low) % width, high + 1 - width) for place in places]
    lanes = [(base + start, place - start) for place, start in zip(places, starts, strict=True)]
    return Swizzle(width, lanes) if width > 1 else None
