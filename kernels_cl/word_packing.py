"""Weights stored as the words that `wgmma` reads, so that a kernel copies them to local memory without looking."""

from dataclasses import dataclass

import numpy as np

from onnxruntime_ep_opencl.kernels_cl import index as ix
from onnxruntime_ep_opencl.kernels_cl.contraction import Packing
from onnxruntime_ep_opencl.kernels_cl.expr import FLOAT16, FLOAT32, INT32, Expr, bitcast
from onnxruntime_ep_opencl.kernels_cl.index import Index

WIDEST_TILE = 256
_HALF_A_DIGIT = 0x1000
"""Of tf32. Tensor cores cut a float short, so adding this rounds it, and taking it away gives the float back."""
_HIGH_BITS = 0xFFFFE000


def _cross_words(weights: np.ndarray, rounded: np.ndarray) -> np.ndarray:
    """As `to_words` in templates/tensor_core.cl makes them for the right operand."""
    high = rounded & _HIGH_BITS
    with np.errstate(invalid="ignore"):
        low = (weights - high.view(FLOAT32)).view(np.uint32)
    low += 0x8000
    low &= 0xFFFF0000
    high += 0x8000
    high >>= 16
    low |= high
    return low


@dataclass(frozen=True)
class WordPacking(Packing):
    """The layout of templates/warp_group_product.cl, one plane after another. Four values are `words` words."""

    words: int

    @property
    def plane_depth(self) -> int:
        return 128 // self.words

    def offset(self, batch: Index, column: Index, k: Index, columns: int, depth: int) -> Index:
        per_word = 2 if self.words == 2 else 1
        piece = k % self.plane_depth // 16 * self.words + k % 4 // per_word
        planes = ix.ceil_div(depth, self.depth) * (self.depth // self.plane_depth)
        position = (batch, k // self.plane_depth, column // 8, piece, column % 8, k % 16 // 4, k % per_word)
        return ix.flatten(position, (1, planes, ix.ceil_div(columns, 8), 8, 8, 4, per_word))

    def size(self, batches: int, columns: int, depth: int) -> int:
        """The last tile reads past the last column."""
        size = super().size(batches, columns, depth) + WIDEST_TILE * self.plane_depth
        return 2 * size if self.words == 8 else size

    def value(self, stored: Expr) -> Expr:
        return stored if self.words == 2 else bitcast(bitcast(stored, INT32) + -_HALF_A_DIGIT, FLOAT32)

    def pack(self, weights: np.ndarray) -> np.ndarray:
        weights = self.padded(weights)
        if weights.dtype == FLOAT16:
            parts = [np.ascontiguousarray(weights).view(np.uint32)]
        else:
            if np.isnan(weights.max()):  # adding to some NaNs would make numbers of them
                weights = np.where(np.isnan(weights), np.float32(np.nan), weights)
            parts = [weights.view(np.uint32) + _HALF_A_DIGIT]
            if self.words == 8:
                parts.append(_cross_words(weights, parts[0]))
        batch, columns, depth = weights.shape
        groups, planes, chunks = columns // 8, depth // self.plane_depth, self.plane_depth // 16
        size = batch * columns * planes * 32
        packed = np.zeros(self.size(*weights.shape) * weights.itemsize // 4, np.uint32)
        places = packed[:size].reshape(batch, planes, groups, chunks, len(parts), -1, 8, 4)
        for number, part in enumerate(parts):
            places[:, :, :, :, number] = part.reshape(batch, groups, 8, planes, chunks, 4, -1).transpose(
                0, 3, 1, 4, 6, 2, 5
            )
        return packed
