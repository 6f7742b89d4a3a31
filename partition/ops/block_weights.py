"""Operators on weights of 2, 4 or 8 bits with a scale for each block. The weights stay packed on the device."""

from collections.abc import Callable, Sequence

import numpy as np

from onnxruntime_ep_opencl.kernels_cl import index as ix
from onnxruntime_ep_opencl.kernels_cl.block_product import TILE, BlockProduct, Tiled, block_product_kernels, tiled
from onnxruntime_ep_opencl.kernels_cl.expr import FLOAT32, Expr, Store, bit_field, cast, const
from onnxruntime_ep_opencl.kernels_cl.index import Index
from onnxruntime_ep_opencl.kernels_cl.kernel import Kernel
from onnxruntime_ep_opencl.partition.errors import Unsupported
from onnxruntime_ep_opencl.partition.ops.transformer import plus
from onnxruntime_ep_opencl.partition.quantisation import UINT8, dequantised, readable
from onnxruntime_ep_opencl.partition.registry import Node, lowers
from onnxruntime_ep_opencl.partition.tensor import Anchor, Constant, Formula, Tensor, as_data

_WORD = np.dtype(np.uint32)


def _tiled_table(
    weight: Constant,
    columns: int,
    length: int,
    dtype: np.dtype,
    change: Callable[[np.ndarray], np.ndarray],
    bits: int = 0,
) -> Tensor:
    """`change` gives [column, length] of `dtype` from the weight with one row for each column."""

    def make(array: np.ndarray) -> np.ndarray:
        return tiled(change(np.ascontiguousarray(array).reshape(columns, -1)))

    shape = (-(-columns // TILE), length, TILE)
    return as_data(weight.transformed(("tiled", columns, length, dtype, bits), shape, make, dtype))


def _unpacked(rows: np.ndarray, bits: int) -> np.ndarray:
    return (rows[..., None] >> np.arange(0, 8, bits, dtype=UINT8) & (2**bits - 1)).reshape(len(rows), -1)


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
    if not (
        isinstance(weights, Constant) and isinstance(scales, Constant) and isinstance(zero_points, Constant | None)
    ):
        raise Unsupported("the weights, scales and zero points must be constants")
    if group_indices or weight_prepacked or bits not in (2, 4, 8) or block_size < 16 or block_size.bit_count() != 1:
        raise Unsupported("only weights of 2, 4 or 8 bits in plain blocks of 16, 32, 64, ... are implemented")
    blocks = -(-K // block_size)
    words = blocks * block_size * bits // 32
    fits = K > 0 and N > 0 and weights.size == N * words * 4 and scales.size == N * blocks
    node.require(fits, f"weights of {{}} and scales of {{}} do not fit K={K} and N={N}", weights.shape, scales.shape)
    node.require(x.rank > 0 and node.assume.equal(x.shape[-1], K), f"an input of {{}} does not fit K={K}", x.shape)
    packed = _tiled_table(weights, N, words, _WORD, lambda rows: rows.view(_WORD))
    factors = _tiled_table(scales, N, blocks, scales.stored_type, lambda rows: rows)
    zeros: Tensor = Formula(factors.shape, lambda *_: const(2 ** (bits - 1), FLOAT32))
    if zero_points is not None:
        is_packed = zero_points.dtype == UINT8
        fits = zero_points.size == N * (-(-blocks * bits // 8) if is_packed else blocks)
        node.require(fits, "zero points of {} do not fit scales of {}", zero_points.shape, scales.shape)
        unpack = (lambda rows: _unpacked(rows, bits)[:, :blocks]) if is_packed else (lambda rows: rows)
        zeros = _tiled_table(zero_points, N, blocks, zero_points.stored_type, unpack, bits)
    outer = x.shape[:-1]

    def generate(read: Callable[..., Expr], stores: Callable[[Sequence[Index], Expr], list[Store]]) -> list[Kernel]:
        def floats(table: Tensor) -> Tiled:
            return lambda *at: cast(read(table, at), FLOAT32)

        product = BlockProduct(
            ix.product(outer),
            N,
            K,
            bits,
            block_size,
            left=lambda row, k: read(x, (*ix.unflatten(row, outer), k)),
            words=lambda *at: read(packed, at),
            scales=floats(factors),
            zeros=floats(zeros),
            stores=lambda row, column, value: stores((*ix.unflatten(row, outer), column), value),
            arithmetic=node.precision,  # type: ignore[arg-type]
        )
        return block_product_kernels(product, node.profile)

    return plus(node, Anchor((*outer, N), FLOAT32, [x, packed, factors, zeros], generate), bias)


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
    if table.dtype != UINT8:
        table = readable(table)
    else:
        node.require(node.axis(quantize_axis, table.rank) == table.rank - 1, "bytes are quantised along the last axis")
        table = _fields(table, bits, table.shape[-1] * (8 // bits))
        if zero_points is None:
            zero_points = Formula(scales.shape, lambda *_: const(2 ** (bits - 1), UINT8))
        else:
            fits = zero_points.rank == scales.rank > 0 and node.assume.equal(
                zero_points.shape[-1], ix.ceil_div(scales.shape[-1], 8 // bits)
            )
            node.require(fits, "zero points of {} do not fit scales of {}", zero_points.shape, scales.shape)
            zero_points = _fields(zero_points, bits, scales.shape[-1])
    real = dequantised(node, table, scales, zero_points, quantize_axis, block_size)
    return node.lower_as("Gather", real, indices, axis=gather_axis)
