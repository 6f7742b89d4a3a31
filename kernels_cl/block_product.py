"""Products with weights that are quantised in blocks along k. One copy of the weights serves any number of rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from onnxruntime_ep_opencl.kernels_cl import index as ix
from onnxruntime_ep_opencl.kernels_cl.contraction import Arithmetic, Contraction
from onnxruntime_ep_opencl.kernels_cl.expr import (
    FLOAT32,
    Buffer,
    Expr,
    Store,
    below,
    bit_field,
    call,
    cast,
    guarded,
    load,
    named,
)
from onnxruntime_ep_opencl.kernels_cl.index import Index
from onnxruntime_ep_opencl.kernels_cl.kernel import Kernel, KernelBuilder, lane_of
from onnxruntime_ep_opencl.kernels_cl.profiles import Profile
from onnxruntime_ep_opencl.kernels_cl.rows import Rows, row_kernel
from onnxruntime_ep_opencl.kernels_cl.steps import contraction_kernels

TILE = 16
"""So many columns lie side by side, for each word and for each block."""
_FEW_ROWS = {True: 4, False: 16}  # by whether the device is a CPU
_UNIT = 32  # the values of k that a work-item takes at a time
_CPU_TILES = 8
Tiled = Callable[[Index, Index, Index], Expr]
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


@dataclass(frozen=True)
class Norm:
    """Each row is first divided by its root mean square, and multiplied by `gain`."""

    gain: Callable[[Index], Expr]
    epsilon: float

    def inverse(self, squares: Expr, depth: int) -> Expr:
        return 1 / call("sqrt", squares / depth + self.epsilon)


@dataclass(frozen=True)
class BlockProduct:
    rows: Index
    columns: int
    depth: int
    left: Callable[[Index, Index], Expr]
    norm: Norm | None
    weights: BlockWeights
    stores: Callable[[Index, Index, Expr], list[Store]]
    arithmetic: Arithmetic


def block_product_kernels(product: BlockProduct, profile: Profile) -> list[Kernel]:
    """A few rows stream the weights once each, in one launch; more rows are a tiled product."""
    many = ix.at_least(product.rows, _FEW_ROWS[profile.is_cpu] + 1)
    kernels = [] if many == 1 else [_streaming(product, profile, 1 - many)]
    if many != 0:
        kernels += [replace(kernel, groups=kernel.groups * many) for kernel in _tiled_kernels(product, profile)]
    return kernels


def _tiled_kernels(product: BlockProduct, profile: Profile) -> list[Kernel]:
    norm, inverses = product.norm, Buffer(FLOAT32, product.rows)

    def left(_: Index, row: Index, k: Index) -> Expr:
        return product.left(row, k) * load(inverses, row) * norm.gain(k) if norm else product.left(row, k)

    described = Contraction(
        1,
        product.rows,
        product.columns,
        product.depth,
        left=left,
        right=lambda _, column, k, packing: product.weights.at(column, k),
        stores=lambda _, row, column, value: product.stores(row, column, value),
        arithmetic=product.arithmetic,
        depth_run=product.depth,
    )
    kernels = contraction_kernels(described, profile)
    if norm is None:
        return kernels
    squares = Rows(
        (product.rows,),
        (product.depth,),
        [("add", lambda at, _: product.left(*at) * product.left(*at))],
        element_stores=lambda at, sums: [],
        row_stores=lambda at, sums: [Store(inverses, at[0], norm.inverse(sums[0], product.depth))],
        interleaved=False,
    )
    return [row_kernel(squares, profile), *kernels]


def _streaming(product: BlockProduct, profile: Profile, enabled: Index) -> Kernel:
    builder, weights, norm = KernelBuilder(profile), product.weights, product.norm
    width = TILE if profile.is_cpu else 4
    unit_size, per_word = min(weights.block_size, _UNIT), 32 // weights.bits
    units, tiles, across = -(-product.depth // unit_size), -(-product.columns // TILE), TILE // width
    row, tile, part = ix.Var(product.rows, "row"), ix.Var(tiles, "tile"), ix.Var(across, "part")
    quad, lane = ix.Var(units * unit_size // 4, "quad"), lane_of(4)
    k = quad * 4 + lane
    builder.load_hook("left", [row, quad], guarded(below(k, product.depth), product.left(row, k), 0), lane)
    if norm:
        builder.load_hook("gain", [quad], guarded(below(k, product.depth), norm.gain(k), 0), lane)
    word, unit, lane = ix.Var(units * unit_size // per_word, "word"), ix.Var(units, "unit"), lane_of(width)
    builder.load_hook("words", [tile, word, part], weights.words(tile, word, part * width + lane), lane)
    in_blocks = tile, unit * unit_size // weights.block_size, part * width + lane
    zeros = weights.zeros(*in_blocks)
    builder.load_hook("scales", [tile, unit, part], weights.scales(*in_blocks), lane)
    builder.load_hook("zeros", [tile, unit, part], zeros, lane)
    column, total, squares = ix.Var(product.columns, "column"), named("sum", FLOAT32), named("squares", FLOAT32)
    result = total * norm.inverse(squares, product.depth) if norm else total
    builder.store_hook("store", [row, column], [total, squares], product.stores(row, column, result))

    turns = -(-units * across // profile.group_size)
    team = 1 if profile.is_cpu else max(-(-units // turns), width)
    tiles_per_group = _CPU_TILES if profile.is_cpu else 1
    return builder.build(
        "block_product",
        product.rows * -(-tiles // tiles_per_group) * enabled,
        team * across,
        product=product,
        width=width,
        across=across,
        team=team,
        units=units,
        unit_size=unit_size,
        tiles=tiles,
        tiles_per_group=tiles_per_group,
        whole_zeros=zeros.op in ("const", "cast"),
    )
