"""A matmul whose weights are quantised in blocks along k. One copy of them serves any number of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, Arithmetic, Expr, Store, bit_field, cast, walk
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Norm

TILE = 16
"""So many columns lie side by side, for each word and for each block."""
type Tiled = Callable[[Index, Index, Index], Expr]
"""By tile, word or block, and column within the tile."""


def tiled(table: np.ndarray) -> np.ndarray:
    """Rearrange `table[column, word or block]`."""
    padded = np.pad(table, ((0, -len(table) % TILE), (0, 0)))
    return np.ascontiguousarray(padded.reshape(-1, TILE, table.shape[1]).transpose(0, 2, 1))


@dataclass(frozen=True)
class BlockWeights:
    bits: int
    block_size: int
    words: Tiled
    """32 bits that hold neighbouring k."""
    scales: Tiled
    zeros: Tiled

    def at(self, column: Index, k: Index) -> Expr:
        tile, place, block, per_word = column // TILE, column % TILE, k // self.block_size, 32 // self.bits
        field = bit_field(self.words(tile, k // per_word, place), k % per_word, self.bits)
        return (cast(field, FLOAT32) - self.zeros(tile, block, place)) * self.scales(tile, block, place)

    @property
    def has_whole_zeros(self) -> bool:
        return self.zeros(0, 0, ix.Var(TILE)).op in ("const", "cast")


@dataclass(frozen=True)
class MatmulNBits:
    M: Index
    N: int
    K: int
    left: Callable[[Index, Index], Expr]
    norm: Norm | None
    weights: Sequence[BlockWeights]
    """Matrices of one form, such as the gate and the up projection. `stores` takes a sum for each."""
    stores: Callable[[Index, Index, Sequence[Expr]], list[Store]]
    arithmetic: Arithmetic

    @property
    def has_whole_tables(self) -> bool:
        """Whether each lies in one buffer."""
        tile, place = ix.Var(-(-self.N // TILE)), ix.Var(TILE)
        elements = [
            table(tile, ix.Var(-(-self.K // step)), place)
            for form in self.weights
            for table, step in (
                (form.words, 32 // form.bits),
                (form.scales, form.block_size),
                (form.zeros, form.block_size),
            )
        ]
        return not any(node.op == "guard" for node in walk(*elements))
