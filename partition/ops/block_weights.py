"""Operators on weights of 2, 4 or 8 bits with a scale for each block. The weights stay packed on the device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.dispatch.matmul_nbits import matmul_nbits_kernels
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, Expr, Store, bit_field, cast, const
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import unflatten
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Norm
from onnxruntime_ep_opencl.kernels_cl.specs.matmul_nbits import TILE, BlockWeights, MatmulNBits, tiled
from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.ir.tensor import (
    Constant,
    Formula,
    RootMeanSquareNormed,
    TemplateOp,
    Tensor,
    as_data,
)
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.large_weights import spans_of
from onnxruntime_ep_opencl.partition.oplib.quantisation import UINT8, dequantised, readable
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.ops.transformer import plus

_WORD = np.dtype(np.uint32)
_HASHED_ELEMENTS = 64


class _Contents:
    """A key that is the same for weights with the same bytes, such as an embedding table that is tied to the output."""

    def __init__(self, weight: Constant) -> None:
        self.weight = weight
        self._hash = hash(self.flat()[:: max(ix.static(weight.size) // _HASHED_ELEMENTS, 1)].tobytes())

    def flat(self) -> np.ndarray:
        return np.ascontiguousarray(self.weight.fetch()).reshape(-1)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Contents):
            return False
        return self.weight.key == other.weight.key or np.array_equal(self.flat().view(UINT8), other.flat().view(UINT8))


def _tiled_table(
    weight: Constant,
    columns: int,
    length: int,
    dtype: np.dtype,
    change: Callable[[np.ndarray], np.ndarray],
    bits: int = 0,
) -> Tensor:
    """`change` gives [column, length] of `dtype` from the weight with one row for each column."""
    contents, shape = _Contents(weight), (-(-columns // TILE), length, TILE)
    key = contents, columns, length, dtype, bits
    return as_data(Constant(key, shape, dtype, lambda: tiled(change(contents.flat().reshape(columns, -1)))))


def unpacked(rows: np.ndarray, bits: int) -> np.ndarray:
    return (rows[..., None] >> np.arange(0, 8, bits, dtype=UINT8) & (2**bits - 1)).reshape(len(rows), -1)


def _can_tile(parts: Sequence[Tensor | None], bits: int, block_size: int) -> bool:
    is_constant = all(isinstance(part, Constant | None) for part in parts)
    return is_constant and bits in (2, 4, 8) and block_size >= 16 and block_size.bit_count() == 1


def _tiled_tables(
    node: Node, parts: Sequence[Any], columns: int, depth: int, bits: int, block_size: int
) -> list[Tensor]:
    """The words, scales and zero points, each by tile, word or block, and column within the tile."""
    weights, scales, zero_points = parts
    blocks = -(-depth // block_size)
    words = blocks * block_size * bits // 32
    fits = depth > 0 and columns > 0 and weights.size == columns * words * 4 and scales.size == columns * blocks
    misfit = f"weights of {{}} and scales of {{}} do not fit K={depth} and N={columns}"
    node.require(fits, misfit, weights.shape, scales.shape)
    packed = _tiled_table(weights, columns, words, _WORD, lambda rows: rows.view(_WORD))
    factors = _tiled_table(scales, columns, blocks, scales.stored_type, lambda rows: rows)
    if zero_points is None:
        return [packed, factors, Formula(factors.shape, lambda *_: const(2 ** (bits - 1), FLOAT32))]
    is_packed = zero_points.dtype == UINT8
    fits = zero_points.size == columns * (-(-blocks * bits // 8) if is_packed else blocks)
    node.require(fits, "zero points of {} do not fit scales of {}", zero_points.shape, scales.shape)
    unpack = (lambda rows: unpacked(rows, bits)[:, :blocks]) if is_packed else (lambda rows: rows)
    return [packed, factors, _tiled_table(zero_points, columns, blocks, zero_points.stored_type, unpack, bits)]


def block_readers(tables: Sequence[Tensor], read: Callable[..., Expr], bits: int, block_size: int) -> BlockWeights:
    words, scales, zeros = tables
    return BlockWeights(
        bits,
        block_size,
        words=lambda *at: read(words, at),
        scales=lambda *at: read(scales, at),
        zeros=lambda *at: cast(read(zeros, at), FLOAT32),
    )


class _Projection(TemplateOp):
    tables: Sequence[Tensor]


@lowers("com.microsoft.MatMulNBits")
def matmul_bits(
    node: Node,
    x: Tensor,
    weights: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    group_indices: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    parts = weights, scales, zero_points
    if group_indices or weight_prepacked or not _can_tile(parts, bits, block_size):
        raise Unsupported("only constant weights of 2, 4 or 8 bits in plain blocks of 16, 32, 64, ... are implemented")
    tables = _tiled_tables(node, parts, N, K, bits, block_size)
    node.require(x.rank > 0 and node.guards.equal(x.shape[-1], K), f"an input of {{}} does not fit K={K}", x.shape)
    axis, spans = spans_of(words, node.profile) if isinstance(words := tables[0], Constant) else (0, [])
    if axis or not spans:
        return plus(node, _projection(node, x, tables, N, K, bits, block_size), bias)
    pieces = [
        _projection(
            node,
            x,
            [_tiles(t, span) for t in tables],
            min(span.stop * TILE, N) - span.start * TILE,
            K,
            bits,
            block_size,
        )
        for span in spans
    ]
    for piece in pieces:
        piece.kin = None
    return plus(node, algebra.concatenate(pieces, x.rank - 1), bias)


def _tiles(table: Tensor, span: range) -> Tensor:
    return Formula((len(span), *table.shape[1:]), lambda tile, *at: table[(tile + span.start, *at)])


def _projection(
    node: Node, x: Tensor, tables: Sequence[Tensor], N: int, K: int, bits: int, block_size: int
) -> _Projection:
    normed = x if isinstance(x, RootMeanSquareNormed) else None
    outer, left = x.shape[:-1], normed.x if normed else x

    def generate(read: Callable[..., Expr], stores: Callable[..., list[Store]], *twins: _Projection) -> list[Kernel]:
        product = MatmulNBits(
            ix.product(outer),
            N,
            K,
            left=lambda row, k: read(left, (*unflatten(row, outer), k)),
            norm=Norm(lambda k: read(normed.gain, [k]), normed.epsilon) if normed else None,
            weights=[block_readers(each.tables, read, bits, block_size) for each in (result, *twins)],
            stores=lambda row, column, sums: stores((*unflatten(row, outer), column), *sums),
            arithmetic=node.precision,
        )
        return matmul_nbits_kernels(product, node.profile)

    operands = [left, *tables, *([normed.gain] if normed else [])]
    result = _Projection((*outer, N), FLOAT32, operands, generate)
    result.tables, result.kin = tables, (x, N, bits, block_size)
    result.halved = [left] if node.precision == "fp16" and not normed else []
    return result


def _fields(packed: Tensor, bits: int, length: Index) -> Tensor:
    """`length` fields along the last axis."""
    per_byte = 8 // bits
    return Formula(
        (*packed.shape[:-1], length),
        lambda *at: bit_field(packed[(*at[:-1], at[-1] // per_byte)], at[-1] % per_byte, bits),
    )


@lowers("com.microsoft.GatherBlockQuantized", raw_types=True)
def gather_blocks(
    node: Node,
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    if bits not in (2, 4, 8) or block_size <= 0 or scales.dtype != FLOAT32:
        raise Unsupported("only weights of 2, 4 or 8 bits with float scales are implemented")
    parts = table, scales, zero_points
    if table.dtype == UINT8 and table.rank == 2 and quantize_axis in (1, -1) and _can_tile(parts, bits, block_size):
        rows, width = ix.static(table.shape[0]), ix.static(table.shape[1]) * 8 // bits
        if width % block_size == 0:  # laid out as for MatMulNBits, with which it may be shared
            tables = _tiled_tables(node, parts, rows, width, bits, block_size)
            weights = block_readers(tables, Tensor.__getitem__, bits, block_size)
            return node.lower_as("Gather", Formula((rows, width), weights.at), indices, axis=gather_axis)
    if table.dtype != UINT8:
        table = readable(table)
    else:
        node.require(node.axis(quantize_axis, table.rank) == table.rank - 1, "bytes are quantised along the last axis")
        table = _fields(table, bits, table.shape[-1] * (8 // bits))
        if zero_points is None:
            zero_points = Formula(scales.shape, lambda *_: const(2 ** (bits - 1), UINT8))
        else:
            fits = zero_points.rank == scales.rank > 0 and node.guards.equal(
                zero_points.shape[-1], ix.ceil_div(scales.shape[-1], 8 // bits)
            )
            node.require(fits, "zero points of {} do not fit scales of {}", zero_points.shape, scales.shape)
            zero_points = _fields(zero_points, bits, scales.shape[-1])
    real = dequantised(node, table, scales, zero_points, quantize_axis, block_size)
    return node.lower_as("Gather", real, indices, axis=gather_axis)
