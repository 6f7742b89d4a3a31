"""Finds the packed weights of matmuls that hold the same values as an embedding table."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Buffer, Expr, load
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import WeightLayout
from onnxruntime_ep_opencl.partition.ir.tensor import Constant

_COMPARED_ROWS = 64  # so many of a transposed matrix stay in the cache


class PackedMatrix(NamedTuple):
    columns: int
    depth: int
    layout: WeightLayout
    buffer: Buffer
    array: Callable[[], np.ndarray]
    """Gives it unpacked, as a batch of one."""

    def element(self, k: Index, column: Index) -> Expr:
        return self.layout.value(load(self.buffer, self.layout.offset(0, column, k, self.columns, self.depth)))


class TiedWeights:
    """Kernels are made last first, so an output layer is added before its embedding is asked for."""

    def __init__(self) -> None:
        self._offered: dict[Buffer, tuple[Hashable, int, PackedMatrix]] = {}
        self._matrices: dict[Hashable, dict[int, PackedMatrix]] = defaultdict(dict)
        self._found: dict[Hashable, list[PackedMatrix]] = {}

    def add(self, source: Constant, start: int, matrix: PackedMatrix) -> None:
        self._offered[matrix.buffer] = source.key, start, matrix

    def confirm(self, kernels: Sequence[Kernel]) -> None:
        """Generators also try layouts that no kernel then reads."""
        for buffer in (buffer for kernel in kernels if kernel.groups != 0 for buffer in kernel.buffers):
            if buffer in self._offered:
                key, start, matrix = self._offered.pop(buffer)
                self._matrices[key][start] = matrix

    def find(self, table: Constant, axis: int) -> list[PackedMatrix]:
        """Matrices whose columns, one after the other, are the table's slices along `axis`."""
        if (key := (table.key, axis)) not in self._found:
            candidates = ([pieces[start] for start in sorted(pieces)] for pieces in self._matrices.values())
            self._found[key] = next((pieces for pieces in candidates if _hold(pieces, table, axis)), [])
        return self._found[key]


def _hold(pieces: Sequence[PackedMatrix], table: Constant, axis: int) -> bool:
    forms = {(piece.depth, piece.buffer.dtype) for piece in pieces}
    if forms != {(table.shape[1 - axis], table.stored_type)} or sum(p.columns for p in pieces) != table.shape[axis]:
        return False
    bits = f"u{table.stored_type.itemsize}"
    remaining = np.moveaxis(table.fetch(), axis, 0).view(bits)
    for piece in pieces:
        own, remaining = np.split(remaining, [piece.columns])
        matrix = piece.array()[0].view(bits)
        blocks = (slice(start, start + _COMPARED_ROWS) for start in range(0, len(own), _COMPARED_ROWS))
        if not all(np.array_equal(own[block], matrix[block]) for block in blocks):
            return False
    return True
