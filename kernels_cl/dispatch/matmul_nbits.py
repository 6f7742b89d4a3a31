"""Products with weights that are quantised in blocks along k. One copy of the weights serves any number of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import lane_of
from onnxruntime_ep_opencl.kernels_cl.dispatch.matmul import matmul_kernels
from onnxruntime_ep_opencl.kernels_cl.generic.reduction import Rows, row_kernel
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    FLOAT32,
    Arithmetic,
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
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul, Packing
from onnxruntime_ep_opencl.kernels_cl.target.profiles import Profile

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
class MatmulNBits:
    rows: Index
    columns: int
    depth: int
    left: Callable[[Index, Index], Expr]
    norm: Norm | None
    weights: Sequence[BlockWeights]
    """Matrices of one form, such as the gate and the up projection. `stores` takes a sum for each."""
    stores: Callable[[Index, Index, Sequence[Expr]], list[Store]]
    arithmetic: Arithmetic


def matmul_nbits_kernels(product: MatmulNBits, profile: Profile) -> list[Kernel]:
    """A few rows stream the weights once each, in one launch; more rows are a tiled product."""
    many = ix.at_least(product.rows, _FEW_ROWS[profile.is_cpu] + 1)
    kernels = [] if many == 1 else [_streaming(product, profile, 1 - many)]
    if many != 0:
        kernels += [replace(kernel, groups=kernel.groups * many) for kernel in _tiled_kernels(product, profile)]
    return kernels


def _tiled_kernels(product: MatmulNBits, profile: Profile) -> list[Kernel]:
    norm, inverses = product.norm, Buffer(FLOAT32, product.rows)

    def left(_: Index, row: Index, k: Index) -> Expr:
        return product.left(row, k) * load(inverses, row) * norm.gain(k) if norm else product.left(row, k)

    earlier = [Buffer(FLOAT32, product.rows * product.columns) for _ in product.weights[1:]]

    def multiply(number: int) -> list[Kernel]:
        def stores(_: Index, row: Index, column: Index, value: Expr) -> list[Store]:
            offset = row * product.columns + column
            if number < len(earlier):
                return [Store(earlier[number], offset, value)]
            return product.stores(row, column, [*(load(buffer, offset) for buffer in earlier), value])

        def right(_: Index, column: Index, k: Index, packing: Packing) -> Expr:
            return product.weights[number].at(column, k)

        sizes = product.rows, product.columns, product.depth
        described = Matmul(1, *sizes, left, right, stores, product.arithmetic, depth_run=product.depth)
        return matmul_kernels(described, profile)

    kernels = [kernel for number in range(len(product.weights)) for kernel in multiply(number)]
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


def _streaming(product: MatmulNBits, profile: Profile, enabled: Index) -> Kernel:
    builder, form, norm = KernelBuilder(profile), product.weights[0], product.norm
    width = TILE if profile.is_cpu else 4
    unit_size, per_word = min(form.block_size, _UNIT), 32 // form.bits
    units, tiles, across = -(-product.depth // unit_size), -(-product.columns // TILE), TILE // width
    row, tile, part = ix.Var(product.rows, "row"), ix.Var(tiles, "tile"), ix.Var(across, "part")
    quad, lane = ix.Var(units * unit_size // 4, "quad"), lane_of(4)
    k = quad * 4 + lane
    builder.load_hook("left", [row, quad], guarded(below(k, product.depth), product.left(row, k), 0), lane)
    if norm:
        builder.load_hook("gain", [quad], guarded(below(k, product.depth), norm.gain(k), 0), lane)
    word, unit, lane = ix.Var(units * unit_size // per_word, "word"), ix.Var(units, "unit"), lane_of(width)
    in_blocks = tile, unit * unit_size // form.block_size, part * width + lane
    for number, weights in enumerate(product.weights):
        builder.load_hook(f"words{number}", [tile, word, part], weights.words(tile, word, part * width + lane), lane)
        builder.load_hook(f"scales{number}", [tile, unit, part], weights.scales(*in_blocks), lane)
        builder.load_hook(f"zeros{number}", [tile, unit, part], weights.zeros(*in_blocks), lane)
    column, squares = ix.Var(product.columns, "column"), named("squares", FLOAT32)
    sums = [named(f"sum{number}", FLOAT32) for number in range(len(product.weights))]
    results = [total * norm.inverse(squares, product.depth) for total in sums] if norm else sums
    builder.store_hook("store", [row, column], [*sums, squares], product.stores(row, column, results))

    turns = -(-units * across // profile.group_size)
    team = 1 if profile.is_cpu else max(-(-units // turns), width)
    tiles_per_group = _CPU_TILES if profile.is_cpu else 1
    return builder.build(
        "dispatch/gemv_nbits",
        product.rows * -(-tiles // tiles_per_group) * enabled,
        team * across,
        name="block_product",
        product=product,
        width=width,
        across=across,
        team=team,
        units=units,
        unit_size=unit_size,
        tiles=tiles,
        tiles_per_group=tiles_per_group,
        bits=form.bits,
        whole_zeros=[weights.zeros(*in_blocks).op in ("const", "cast") for weights in product.weights],
    )
