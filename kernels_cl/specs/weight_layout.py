"""How a back end has the constant operand of a matmul stored."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Expr
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten
from onnxruntime_ep_opencl.kernels_cl.specs.paged_arrays import paged_copy
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile


class WeightSlice(NamedTuple):
    """Some columns of one batch of weights, and how they lie in the memory that they are packed from."""

    batch: Index
    first_column: Index
    column_step: Index
    all_columns: Index
    N: Index
    K: Index
    column_stride: Index
    k_stride: Index


class Packer(Protocol):
    """A kernel that packs one slice of weights at a time. Its buffers are the slice and the packed weights."""

    kernel: Kernel

    def launch(self, piece: WeightSlice) -> tuple[int, list[int]]:
        """The work-groups and the scalars."""


@dataclass(frozen=True)
class WeightLayout:
    """How weights are stored for a back end: in blocks of N by K, each dense with k fastest."""

    N: int
    K: int

    def offset(self, batch: Index, column: Index, k: Index, columns: int, depth: int) -> Index:
        position = (batch, column // self.N, k // self.K, column % self.N, k % self.K)
        blocks = (1, ix.ceil_div(columns, self.N), ix.ceil_div(depth, self.K), self.N, self.K)
        return flatten(position, blocks)

    def size(self, batches: int, columns: int, depth: int) -> int:
        """In elements."""
        return batches * (columns + -columns % self.N) * (depth + -depth % self.K)

    def value(self, stored: Expr) -> Expr:
        return stored

    def padded(self, weights: np.ndarray) -> np.ndarray:
        batches, columns, depth = weights.shape
        shape = batches, columns + -columns % self.N, depth + -depth % self.K
        return weights if shape == weights.shape else paged_copy(weights, shape)

    def pack(self, weights: np.ndarray) -> np.ndarray:
        """A view of `weights[batch, column, k]` in the stored order, for one copy straight to their place."""
        weights = self.padded(weights)
        blocks = weights.reshape(len(weights), -1, self.N, weights.shape[2] // self.K, self.K)
        return blocks.transpose(0, 1, 3, 2, 4)

    def packer(self, dtype: np.dtype, profile: Profile) -> Packer | None:
        """The kernel that packs weights of this type on the device; None if `pack` does that on the host."""
        return None
