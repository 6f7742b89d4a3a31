"""Weights prepacked as the MMA fragments that `wgmma` reads, so that a bulk copy brings them to local memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.fragments import FragmentFormat, template_values
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import evaluate
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    FLOAT32,
    INT32,
    Buffer,
    Expr,
    below,
    bitcast,
    from_index,
    guarded,
    load,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import Packer, WeightLayout, WeightSlice
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

WIDEST_TILE = 256
_HALF_A_DIGIT = 0x1000
"""Of tf32. Tensor cores cut a float short, so adding this rounds it, and taking it away gives the float back."""
_GROUP_SIZE = 128


@dataclass(frozen=True)
class FragmentLayout(WeightLayout):
    """The layout of wgmma.cl, one plane after another. Four values are `words` words."""

    fragment: FragmentFormat
    in_order: bool
    """Whether a piece holds eight neighbouring halves, to suit a left operand that is only copied."""

    @property
    def words(self) -> int:
        return self.fragment.words

    @property
    def plane_depth(self) -> int:
        return 128 // self.words

    @property
    def values_per_word(self) -> int:
        return 2 if self.words == 2 else 1

    def offset(self, batch: Index, column: Index, k: Index, columns: Index, depth: Index) -> Index:
        per_word = self.values_per_word
        piece, word = k % self.plane_depth // 16 * self.words + k % 4 // per_word, k % 16 // 4
        if self.in_order:
            piece, word = k % self.plane_depth // 8, k % 8 // 2
        planes = ix.ceil_div(depth, self.K) * (self.K // self.plane_depth)
        position = (batch, k // self.plane_depth, column // 8, piece, column % 8, word, k % per_word)
        return flatten(position, (1, planes, ix.ceil_div(columns, 8), 8, 8, 4, per_word))

    def size(self, batches: int, columns: int, depth: int) -> int:
        """The last tile reads past the last column."""
        size = super().size(batches, columns, depth) + WIDEST_TILE * self.plane_depth
        return 2 * size if self.words == 8 else size

    def value(self, stored: Expr) -> Expr:
        return stored if self.words == 2 else bitcast(bitcast(stored, INT32) + -_HALF_A_DIGIT, FLOAT32)

    def packer(self, dtype: np.dtype, profile: Profile) -> Packer:
        return FragmentPacker(self, dtype, profile)


class FragmentPacker:
    def __init__(self, layout: FragmentLayout, dtype: np.dtype, profile: Profile) -> None:
        self._piece = piece = WeightSlice(*(ix.Symbol() for _ in WeightSlice._fields))
        builder, chunks = KernelBuilder(profile), ix.ceil_div(piece.K, 16)
        column, quad, lane = ix.Var(piece.N, "column"), ix.Var(4 * chunks, "quad"), ix.Var(4)
        k = 4 * quad + lane
        value = load(Buffer(dtype, piece.N * piece.K), column * piece.column_stride + k * piece.k_stride)
        builder.load_hook("weights", [column, quad], guarded(below(k, piece.K), value, 0), lane)
        own_column = piece.first_column + column * piece.column_step
        offset = layout.offset(piece.batch, own_column, 4 * quad, piece.all_columns, piece.K)
        builder.load_hook("place", [column, quad], from_index(offset // layout.values_per_word, INT32))
        self.kernel = builder.build(
            "backends/nvidia/pack_fragments",
            ix.ceil_div(ix.ceil_div(piece.N, 8) * chunks * 32, _GROUP_SIZE),
            _GROUP_SIZE,
            columns=piece.N,
            chunks=chunks,
            packed=Buffer(np.dtype(np.uint32), 0),
            word_step=1 if layout.in_order else 32,
            half_a_digit=_HALF_A_DIGIT,
            **template_values(layout.fragment),
        )

    def launch(self, piece: WeightSlice) -> tuple[int, list[int]]:
        numbers: dict[Any, Any] = dict(zip(self._piece, piece, strict=True))
        groups, *scalars = (evaluate(n, numbers.__getitem__) for n in (self.kernel.groups, *self.kernel.scalars))
        return groups, scalars


def fragment_layout(fragment: FragmentFormat, in_order: bool) -> FragmentLayout:
    return FragmentLayout(8, 128 if fragment.words == 2 else 64, fragment, in_order)
