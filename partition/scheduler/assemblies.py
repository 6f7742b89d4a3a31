"""Concatenations that need no kernel, because those of their parts write straight into one buffer.

A concatenation whose parts are a run of another's lies in the same buffer, so a dense block needs only one.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Buffer
from onnxruntime_ep_opencl.partition.ir.tensor import Tensor
from onnxruntime_ep_opencl.partition.scheduler.layouts import Order, Storage

_VECTOR = 4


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


class Assemblies:
    def __init__(self) -> None:
        self.all: dict[Assembly, None] = {}
        self._of_piece: dict[Tensor, list[Assembly]] = defaultdict(list)

    def of(self, pieces: Sequence[Tensor]) -> list[Assembly]:
        return list(dict.fromkeys(assembly for piece in pieces for assembly in self._of_piece.get(piece, ())))

    def related(self, pieces: list[Tensor], axis: int) -> list[Assembly]:
        """The one that holds these pieces already, or else those that a buffer for them would hold."""
        others = [other for other in self.of(pieces) if other.axis == axis and other.export is None]
        holders = [other for other in others if _is_run_of(pieces, other.pieces)]
        return holders[:1] or [other for other in others if _is_run_of(other.pieces, pieces)]

    def add(self, new: Assembly, related: Sequence[Assembly]) -> None:
        if related and len(related[0].pieces) >= len(new.pieces):
            related[0].concatenations |= new.concatenations
            return
        for absorbed in related:
            new.concatenations |= absorbed.concatenations
            del self.all[absorbed]
            for piece in absorbed.pieces:
                self._of_piece[piece].remove(absorbed)
        self.all[new] = None
        for piece in new.pieces:
            self._of_piece[piece].append(new)
