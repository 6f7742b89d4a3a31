"""Concatenations that need no kernel, because those of their parts write straight into one buffer.

A concatenation whose parts are a run of another's lies in the same buffer, so a dense block needs only one.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Buffer
from onnxruntime_ep_opencl.partition.ir.tensor import Concatenation, Pointwise, Reduction, Tensor
from onnxruntime_ep_opencl.partition.scheduler.layouts import Layouts, Order, Storage, fastest_axis

_VECTOR = 4
_MOST_PIECES = 256
_MOST_ASSEMBLIES = 4
"""That one kernel writes to."""


@dataclass(eq=False)
class Assembly:
    axis: int
    order: Order
    pieces: list[Tensor]
    concatenations: dict[Tensor, Tensor] = field(default_factory=dict)
    """Each with its first piece."""
    export: Tensor | None = None
    """Set if the buffer is an output, which holds nothing else."""

    def storages(self, dtype: np.dtype) -> Iterator[tuple[Tensor, Storage]]:
        """Where each piece and each concatenation lies in a new buffer."""
        *edges, length = itertools.accumulate((piece.shape[self.axis] for piece in self.pieces), initial=0)
        shape = list(self.pieces[0].shape)
        shape[self.axis] = ix.as_size(length)
        buffer, starts = Buffer(dtype, ix.product(shape)), dict(zip(self.pieces, edges, strict=True))
        for tensor in (*self.pieces, *self.concatenations):
            start = starts[self.concatenations.get(tensor, tensor)]
            yield tensor, Storage(buffer, shape, self.order, (self.axis, start))


def is_aligned(storage: Storage) -> bool:
    """Whether vectors can read a piece where it lies as well as in a buffer of its own."""
    axis, start = storage.window
    inner = ix.product(storage.shape[faster] for faster in storage.order[storage.order.index(axis) + 1 :])
    return all(ix.is_multiple(inner * extent, _VECTOR) for extent in (start, storage.shape[axis]))


def _is_run_of(some: list[Tensor], pieces: list[Tensor]) -> bool:
    return some[0] in pieces and pieces[(start := pieces.index(some[0])) : start + len(some)] == some


class Kernels(Protocol):
    """What has been fused so far."""

    layouts: Layouts

    @property
    def readers(self) -> Mapping[Tensor, Sequence[Tensor]]: ...

    def members_with(self, tensor: Tensor) -> Collection[Tensor]:
        """The tensors of the kernel that computes it element by element, if one does."""

    def add_copy(self, copy: Pointwise) -> None: ...


class Assembler:
    """Its methods give the pieces of a tensor that they assemble, and otherwise nothing."""

    def __init__(self, kernels: Kernels, exported: Container[Tensor]) -> None:
        self._kernels, self._exported = kernels, exported
        self.assemblies: dict[Assembly, None] = {}
        self._of_piece: dict[Tensor, list[Assembly]] = defaultdict(list)
        self._parts: dict[Tensor, list[Tensor]] = {}
        """Of each concatenation that has no kernel. Parts that are such themselves are opened."""
        self._done: set[Tensor] = set()
        self._copies: dict[Tensor, Tensor] = {}

    def offered(self, tensor: Tensor) -> list[Tensor]:
        """An output is assembled by itself, in its own layout. A copy pays if several concatenations use it."""
        readers = self._kernels.readers
        if isinstance(tensor, Concatenation):
            self._parts[tensor] = parts = [each for part in tensor.parts for each in self._opened(part, tensor.axis)]
            if len(readers[tensor]) == 1 and readers[tensor][0] in self._exported:
                return []
            is_dense = _joins(readers[tensor]) > 0 or any(_joins(readers[part]) > 1 for part in parts)
            return self._assemble(tensor, tensor, may_copy=is_dense)
        whole = tensor.sources[0] if tensor in self._exported and len(tensor.sources) == 1 else None
        if isinstance(whole, Concatenation) and whole in self._parts and whole not in self._done:
            return self._assemble(tensor, whole, may_copy=True)
        return []

    def instead_of_storing(self, whole: Concatenation) -> list[Tensor]:
        """Copying one part takes no more launches than copying all, unless readers would have joined that kernel."""
        has_followers = any(isinstance(reader, Pointwise | Reduction) for reader in self._kernels.readers[whole])
        pieces = [] if has_followers else self._assemble(whole, whole, may_copy=True)
        if not pieces:
            del self._parts[whole]
        return pieces

    def _opened(self, part: Tensor, axis: int) -> list[Tensor]:
        is_open = isinstance(part, Concatenation) and part.axis == axis and part in self._parts
        return self._parts[part] if is_open and len(self._parts[part]) < _MOST_PIECES else [part]

    def _assemble(self, tensor: Tensor, whole: Concatenation, may_copy: bool) -> list[Tensor]:
        parts, layouts, is_export = self._parts[whole], self._kernels.layouts, tensor is not whole
        pieces = [self._copies.get(part, part) for part in parts]
        placed = [piece for piece in pieces if self._kernels.members_with(piece)]
        if not placed or len(set(pieces)) < len(pieces) or whole.is_small or whole.size == 0:
            return []
        order, related = tuple(range(whole.rank)), []
        if not is_export:
            related = self._related(pieces, whole.axis)
            order = related[0].order if related else layouts.of(max(placed, key=lambda piece: size_hint(piece.size)))
            placed = [p for p in placed if fastest_axis(layouts.of(p), p.shape) == fastest_axis(order, p.shape)]
        missing = set(pieces).difference(placed)
        if not placed or len(missing) > may_copy or not missing.issubset(parts):
            return []
        others = (set(self._holding(self._kernels.members_with(piece))).difference(related) for piece in placed)
        if max(map(len, others)) >= _MOST_ASSEMBLIES:
            return []
        pieces = [self._copy(piece, order, whole.node) if piece in missing else piece for piece in pieces]
        assembly = Assembly(whole.axis, order, pieces, {tensor: pieces[0]}, tensor if is_export else None)
        self._add(assembly, [other for other in related if missing.isdisjoint(other.pieces)])
        self._done.add(tensor)
        layouts.orders[tensor] = order
        return pieces

    def _copy(self, part: Tensor, order: Order, node: str | None) -> Tensor:
        copy = self._copies[part] = Pointwise(part.shape, lambda *at: part[at], order=order)
        copy.node = node
        self._kernels.add_copy(copy)
        return copy

    def _holding(self, pieces: Iterable[Tensor]) -> list[Assembly]:
        return list(dict.fromkeys(assembly for piece in pieces for assembly in self._of_piece.get(piece, ())))

    def _related(self, pieces: list[Tensor], axis: int) -> list[Assembly]:
        """The one that holds these pieces already, or else those that a buffer for them would hold."""
        others = [other for other in self._holding(pieces) if other.axis == axis and other.export is None]
        holders = [other for other in others if _is_run_of(pieces, other.pieces)]
        return holders[:1] or [other for other in others if _is_run_of(other.pieces, pieces)]

    def _add(self, new: Assembly, related: Sequence[Assembly]) -> None:
        if related and len(related[0].pieces) >= len(new.pieces):
            related[0].concatenations |= new.concatenations
            return
        for absorbed in related:
            new.concatenations |= absorbed.concatenations
            del self.assemblies[absorbed]
            for piece in absorbed.pieces:
                self._of_piece[piece].remove(absorbed)
        self.assemblies[new] = None
        for piece in new.pieces:
            self._of_piece[piece].append(new)


def _joins(readers: Iterable[Tensor]) -> int:
    return sum(isinstance(reader, Concatenation) for reader in readers)
