"""Sequences of tensors, as PyTorch's exporters write them around split, unbind and stack. They cost nothing."""

import itertools
from collections.abc import Sequence

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT64
from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.ir.host_values import host_index
from onnxruntime_ep_opencl.partition.ir.tensor import Tensor, TensorSequence
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers

_MOST_PARTS = 1024


def _parts(node: Node, sequence: Tensor) -> list[Tensor]:
    if not isinstance(sequence, TensorSequence):
        node.fail("its input is not a sequence")
    return sequence.parts


def _place(node: Node, position: Tensor | None, length: int, last: int) -> int:
    place = last if position is None else node.guards.fixed(host_index(node.value(position)))
    node.require(-length <= place <= last and last >= 0, f"position {place} is outside a sequence of {length}")
    return place + length if place < 0 else place


@lowers("SequenceConstruct", "SequenceEmpty", moves_data=True)
def construct(node: Node, *parts: Tensor, dtype: int = 0) -> Tensor:
    return TensorSequence(parts)


@lowers("SplitToSequence", moves_data=True)
def split(node: Node, x: Tensor, given: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> Tensor:
    axis = node.axis(axis, x.rank)
    extent, lengths = x.shape[axis], [1] if given is None else node.sizes(given)
    if given is None or given.rank == 0:
        (share,) = lengths
        node.require(node.guards.at_least(share, 1), "cannot split {} into parts of {}", x.shape, lengths)
        count = node.guards.fixed(ix.ceil_div(extent, share))
        if count > _MOST_PARTS:
            raise Unsupported(f"a sequence of more than {_MOST_PARTS:,} tensors stays on the CPU")
        lengths = [share] * (count - 1) + [1 if share == 1 else extent - share * (count - 1)] * (count > 0)
    node.require(node.guards.equal(ix.total(lengths), extent), "cannot split {} into {}", x.shape, lengths)
    starts = itertools.accumulate(lengths, initial=0)
    parts = [algebra.narrow(x, axis, start, node.size(length)) for start, length in zip(starts, lengths, strict=False)]
    if given is None and not keepdims:
        parts = [algebra.reshape(part, (*x.shape[:axis], *x.shape[axis + 1 :])) for part in parts]
    return TensorSequence(parts)


@lowers("SequenceAt", moves_data=True)
def at(node: Node, sequence: Tensor, position: Tensor) -> Tensor:
    parts = _parts(node, sequence)
    return parts[_place(node, position, len(parts), len(parts) - 1)]


@lowers("SequenceInsert", moves_data=True)
def insert(node: Node, sequence: Tensor, x: Tensor, position: Tensor | None = None) -> Tensor:
    parts = _parts(node, sequence)
    place = _place(node, position, len(parts), len(parts))
    return TensorSequence([*parts[:place], x, *parts[place:]])


@lowers("SequenceErase", moves_data=True)
def erase(node: Node, sequence: Tensor, position: Tensor | None = None) -> Tensor:
    parts = _parts(node, sequence)
    place = _place(node, position, len(parts), len(parts) - 1)
    return TensorSequence([*parts[:place], *parts[place + 1 :]])


@lowers("SequenceLength", moves_data=True)
def length(node: Node, sequence: Tensor) -> Tensor:
    return algebra.scalar(len(_parts(node, sequence)), INT64)


@lowers("ConcatFromSequence", moves_data=True)
def concat(node: Node, sequence: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    parts: Sequence[Tensor] = _parts(node, sequence)
    node.require(len(parts) > 0, "the sequence is empty")
    if new_axis:
        axis = node.axis(axis, parts[0].rank + 1)
        parts = [algebra.reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts]
    return node.lower_as("Concat", *parts, axis=axis)
