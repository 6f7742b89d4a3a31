"""Sequences of tensors, as PyTorch's exporters write them around split, unbind and stack. They cost nothing.

The parts of a split are not listed, so their number can change from run to run like any other size.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Expr
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.host_values import host_index, host_sizes, opaque
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, Pointwise, Tensor, TensorSequence
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers


@dataclass(frozen=True)
class _Span:
    """`count` consecutive parts of `x`, from number `first`. Without an `axis`, the only part is `x` itself."""

    x: Tensor
    count: Index = 1
    first: Index = 0
    axis: int | None = None
    keeps_axis: bool = True
    total: Index = 1
    """How many parts `x` has."""
    share: Index = 1
    """The length of every part but the last, unless `edges` lists where each starts."""
    edges: Sequence[Index] = ()

    @property
    def part_rank(self) -> int:
        return self.x.rank - (not self.keeps_axis)

    def only(self, start: Index, stop: Index) -> _Span:
        return replace(self, first=self.first + start, count=stop - start)

    def _edge(self, node: Node, number: Index) -> Index:
        assert self.axis is not None
        if self.edges:
            return self.edges[node.guards.fixed(number)]
        is_end = self.share != 1 and node.guards.equal(number, self.total)
        return self.x.shape[self.axis] if is_end else number * self.share

    def _block(self, node: Node) -> Tensor:
        """Its parts as they lie in `x`."""
        assert self.axis is not None
        start, end = self._edge(node, self.first), self._edge(node, self.first + self.count)
        return algebra.narrow(self.x, self.axis, start, node.size(end - start))

    def part(self, node: Node, number: Index) -> Tensor:
        if self.axis is None:
            return self.x
        block = self.only(number, number + 1)._block(node)
        return block if self.keeps_axis else algebra.reshape(block, _without(block.shape, self.axis))

    def joined(self, node: Node, axis: int, is_new: bool) -> list[Tensor]:
        """As few tensors as give the same concatenation as its parts."""
        if self.axis == axis and self.keeps_axis and not is_new:
            return [self._block(node)]
        if self.axis is None or not self._is_even(node):
            parts = [self.part(node, number) for number in range(node.guards.fixed(self.count))]
            return [algebra.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts] if is_new else parts
        own, start = self.axis, self._edge(node, self.first)
        share = node.size(self._edge(node, self.first + 1) - start) if self.edges else self.share
        shape = algebra.replaced(self.x.shape, own, share) if self.keeps_axis else _without(self.x.shape, own)

        def element(*position: Index) -> Expr:
            at = _without(position, axis)
            at = at if self.keeps_axis else (*at[:own], 0, *at[own:])
            return self.x[algebra.replaced(at, own, start + position[axis] * share + at[own])]

        stack = Pointwise((*shape[:axis], node.size(self.count), *shape[axis:]), element)
        return [
            stack if is_new else algebra.reshape(stack, algebra.replaced(shape, axis, stack.shape[axis] * shape[axis]))
        ]

    def _is_even(self, node: Node) -> bool:
        if not self.edges:
            length = self._edge(node, self.first + self.count) - self._edge(node, self.first)
            return node.guards.equal(length, self.count * self.share)
        edges = self.edges[node.guards.fixed(self.first) : node.guards.fixed(self.first + self.count) + 1]
        return all(node.guards.equal(end - start, edges[1] - edges[0]) for start, end in itertools.pairwise(edges))


def _without(values: Sequence[Index], axis: int) -> tuple[Index, ...]:
    return (*values[:axis], *values[axis + 1 :])


class _Sequence(TensorSequence):
    def __init__(self, spans: Sequence[_Span]) -> None:
        self.spans = [span for span in spans if span.count != 0]
        self.length = ix.total(span.count for span in self.spans)
        super().__init__([span.x for span in self.spans])

    def cut(self, node: Node, place: Index) -> tuple[list[_Span], list[_Span]]:
        """What lies before `place`, and the rest, whose first span is not empty."""
        if place != self.length:
            for number, span in enumerate(self.spans):
                if not node.guards.at_least(place, span.count):
                    place = node.guards.fixed(place) if span.axis is None else place
                    before, rest = span.only(0, place), span.only(place, span.count)
                    return [*self.spans[:number], before], [rest, *self.spans[number + 1 :]]
                place -= span.count
        return self.spans, []


def _checked(node: Node, sequence: Tensor) -> _Sequence:
    if not isinstance(sequence, _Sequence):
        node.fail("its input is not a sequence")
    return sequence


def _cut(node: Node, sequence: Tensor, position: Tensor | None, may_append: bool) -> tuple[list[_Span], list[_Span]]:
    sequence = _checked(node, sequence)
    last = sequence.length - (not may_append)
    given = last if position is None else host_index(node.value(position))
    place = given if position is None or node.guards.at_least(given, 0) else given + sequence.length
    if not (node.guards.at_least(place, 0) and node.guards.at_least(last, place)):
        node.fail(f"position {node.guards.peek(given)} is outside a sequence of {node.guards.peek(sequence.length)}")
    return sequence.cut(node, place)


@lowers("SequenceConstruct", "SequenceEmpty", moves_data=True)
def construct(node: Node, *parts: Tensor, dtype: int = 0) -> Tensor:
    return _Sequence([*map(_Span, parts)])


@lowers("SplitToSequence", moves_data=True)
def split(node: Node, x: Tensor, given: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> Tensor:
    axis = node.axis(axis, x.rank)
    extent, lengths = x.shape[axis], [1] if given is None else node.sizes(given)
    if given is None or given.rank == 0:
        node.require(node.guards.at_least(lengths[0], 1), "cannot split {} into parts of {}", x.shape, lengths)
        share = ix.as_size(lengths[0])
        count = ix.as_size(ix.ceil_div(extent, share))
        return _Sequence([_Span(x, count, 0, axis, given is not None or bool(keepdims), count, share)])
    edges = [*itertools.accumulate(map(node.size, lengths), initial=0)]
    node.require(node.guards.equal(edges[-1], extent), "cannot split {} into {}", x.shape, lengths)
    count = len(lengths) if isinstance(given, Constant) else opaque(len(lengths))
    return _Sequence([_Span(x, count, 0, axis, total=count, edges=[*edges[:-1], extent])])


@lowers("SequenceAt", moves_data=True)
def at(node: Node, sequence: Tensor, position: Tensor) -> Tensor:
    return _cut(node, sequence, position, may_append=False)[1][0].part(node, 0)


@lowers("SequenceInsert", moves_data=True)
def insert(node: Node, sequence: Tensor, x: Tensor, position: Tensor | None = None) -> Tensor:
    before, rest = _cut(node, sequence, position, may_append=True)
    return _Sequence([*before, _Span(x), *rest])


@lowers("SequenceErase", moves_data=True)
def erase(node: Node, sequence: Tensor, position: Tensor | None = None) -> Tensor:
    before, (first, *rest) = _cut(node, sequence, position, may_append=False)
    return _Sequence([*before, first.only(1, first.count), *rest])


@lowers("SequenceLength", moves_data=True)
def length(node: Node, sequence: Tensor) -> Tensor:
    return algebra.reshape(host_sizes([_checked(node, sequence).length]), ())


@lowers("ConcatFromSequence", moves_data=True)
def concat(node: Node, sequence: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    spans = [span for span in _checked(node, sequence).spans if node.guards.at_least(span.count, 1)]
    node.require(len(spans) > 0, "the sequence is empty")
    node.require(len({span.part_rank for span in spans}) == 1, "the tensors of the sequence differ in rank")
    axis = node.axis(axis, spans[0].part_rank + bool(new_axis))
    return node.lower_as("Concat", *(x for span in spans for x in span.joined(node, axis, bool(new_axis))), axis=axis)
