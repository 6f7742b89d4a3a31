"""A float16 matmul seen from its weights, which go from memory straight to MMA fragments in registers.

Weights are the left operand, and the activations are rounded and rearranged once to suit them. A warp takes one unit
at a time: a tile of 16 columns by 32 k, of which each work-item holds eight k of two columns.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.chains import stage_kernel
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.tile import MMA_LAYOUT
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.weight_layout import FragmentLayout
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder, Stage
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    FLOAT32,
    INT32,
    Buffer,
    Expr,
    Store,
    below,
    from_index,
    guarded,
    named,
    walk,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul, Norm
from onnxruntime_ep_opencl.kernels_cl.specs.matmul_nbits import TILE, MatmulNBits
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

UNIT = 32
_FEWEST_DENSE_WEIGHTS = 1 << 22  # with fewer, the time is all latency
_SCRATCH_BYTES = 12 * 1024
"""Local memory that a kernel needs beside a row of activations."""


class UnitPlace(NamedTuple):
    """Where a k lies in a unit."""

    item: Index
    """Among the four that share a column."""
    word: Index
    half: Index


class Table(NamedTuple):
    """What the hook `locate_NAME` gives offsets into, or else the one value that it would hold."""

    buffer: Buffer | None
    value: int = 0


@dataclass(frozen=True)
class Projection:
    M: Index
    N: int
    K: int
    left: Callable[[Index, Index], Expr]
    norm: Norm | None
    matrices: int
    stores: Callable[[Index, Index, Sequence[Expr]], list[Store]]
    bits: int
    place: Callable[[Index], UnitPlace]
    define_weights: Callable[[KernelBuilder], list[dict[str, Table]]]
    """Defines the hooks that units_dense.cl or units_nbits.cl needs, and gives the tables of each matrix."""
    neighbours: int = 1
    """So many neighbouring columns count as one for `stores`, which takes a sum for each."""

    @property
    def tiles(self) -> int:
        return -(-self.N // TILE)

    @property
    def units(self) -> int:
        return -(-self.K // UNIT)

    def define_row(
        self, builder: KernelBuilder, units: int, slot: Callable[[UnitPlace], Index]
    ) -> tuple[dict[str, Any], frozenset[str]]:
        """Define what stage_row.cl needs for a row that is padded to `units`. `slot` orders the halves of a unit.

        Also gives the buffers that the builder has before those of the row itself.
        """
        row, quad, lane = ix.Var(self.M, "row"), ix.Var(units * UNIT // 4, "quad"), ix.Var(4)
        k, single = 4 * quad + lane, ix.Var(units * UNIT, "k")
        builder.load_hook("slot", [single], from_index(single // UNIT * UNIT + slot(self.place(single % UNIT)), INT32))
        if self.norm:
            squares = named("squares", FLOAT32)
            builder.load_hook("gain", [quad], guarded(below(k, self.K), self.norm.gain(k), 0), lane)
            builder.load_hook("inverse", [], self.norm.inverse(squares, self.K), values=[squares])
        early = builder.buffer_names
        builder.load_hook("left", [row, quad], guarded(below(k, self.K), self.left(row, k), 0), lane)
        return {"row_quads": quad.extent, "has_norm": self.norm is not None}, early

    def packing_kernel(
        self,
        profile: Profile,
        rows: Index,
        units: int,
        slot: Callable[[UnitPlace], Index],
        target: Buffer,
        offset: Callable[[Index, Index], Index],
        group_size: int,
        stage: Stage | None = None,
    ) -> Kernel:
        """Writes eight halves at a time, at `offset(row, number)` times eight. Rows past the end repeat the last."""
        builder = KernelBuilder(profile)
        row, vector = ix.Var(rows, "row"), ix.Var(units * UNIT // 8, "vector")
        builder.load_hook("offset", [row, vector], from_index(offset(row, vector), INT32))
        values, early = self.define_row(builder, units, slot)
        stage = stage and stage._replace(read_early=early)
        return stage_kernel(builder, "pack_rows", rows, group_size, stage, M=self.M, target=target, **values)


def _row_fits(K: int, profile: Profile) -> bool:
    return 2 * K + _SCRATCH_BYTES <= profile.local_bytes * 7 // 8  # padding may add an eighth


def _table(builder: KernelBuilder, name: str, parameters: Sequence[ix.Var], value: Expr) -> Table:
    if value.op == "const":
        return Table(None, int(value.attr))
    source = next(node for node in walk(value) if node.op == "load")  # any others are part of its address
    builder.load_hook(f"locate_{name}", parameters, from_index(source.args[0], INT32))
    return Table(source.attr)


def suits_nbits(matmul: MatmulNBits, profile: Profile) -> bool:
    form = matmul.weights[0]
    has_whole_zeros = all(weights.has_whole_zeros for weights in matmul.weights)
    is_plain = form.bits in (4, 8) and form.block_size >= UNIT and has_whole_zeros and matmul.N % 2 == 0
    return matmul.arithmetic == "fp16" and is_plain and matmul.has_whole_tables and _row_fits(matmul.K, profile)


def nbits_projection(matmul: MatmulNBits) -> Projection:
    bits, block_size = matmul.weights[0].bits, matmul.weights[0].block_size
    units, per_word = -(-matmul.K // UNIT), 32 // bits

    def place(k: Index) -> UnitPlace:
        """One mask takes the two fields that lie 16 bits apart."""
        return UnitPlace(k // 8, k % 8 // per_word * 2 + k % (per_word // 2), k % per_word // (per_word // 2))

    def define_weights(builder: KernelBuilder) -> list[dict[str, Table]]:
        tile, pair = ix.Var(-(-matmul.N // TILE), "tile"), ix.Var(TILE // 2, "pair")
        word, unit = ix.Var(units * bits, "word"), ix.Var(units, "unit")
        block = tile, unit * UNIT // block_size, 2 * pair
        return [
            {
                "words": _table(builder, f"words{number}", [tile, word, pair], weights.words(tile, word, 2 * pair)),
                "scales": _table(builder, f"scales{number}", [tile, unit, pair], weights.scales(*block)),
                "zeros": _table(builder, f"zeros{number}", [tile, unit, pair], weights.zeros(*block)),
            }
            for number, weights in enumerate(matmul.weights)
        ]

    sizes = matmul.M, matmul.N, matmul.K
    return Projection(*sizes, matmul.left, matmul.norm, len(matmul.weights), matmul.stores, bits, place, define_weights)


def suits_dense_gemv(matmul: Matmul, profile: Profile) -> bool:
    N, K = matmul.N, matmul.K
    if not (matmul.arithmetic == "fp16" and matmul.has_plain_weights and matmul.batch == 1):
        return False
    is_large = isinstance(N, int) and isinstance(K, int) and N * K >= _FEWEST_DENSE_WEIGHTS
    return is_large and K % UNIT == 0 and _row_fits(ix.static(K), profile)


def dense_projection(matmul: Matmul) -> Projection:
    """Each work-item loads 16 bytes of a column, whichever k the layout has there."""
    N, K, layout = ix.static(matmul.N), ix.static(matmul.K), matmul.layout or MMA_LAYOUT
    as_fragments = isinstance(layout, FragmentLayout) and not layout.in_order

    def place(k: Index) -> UnitPlace:
        return (
            UnitPlace(k // 16 * 2 + k % 4 // 2, k % 16 // 4, k % 2)
            if as_fragments
            else UnitPlace(k // 8, k % 8 // 2, k % 2)
        )

    def define_weights(builder: KernelBuilder) -> list[dict[str, Table]]:
        column, unit, item = ix.Var(N, "column"), ix.Var(K // UNIT, "unit"), ix.Var(4, "item")
        first = unit * UNIT + (item // 2 * 16 + item % 2 * 2 if as_fragments else item * 8)
        return [{"words": _table(builder, "words", [column, unit, item], matmul.right(0, column, first, layout))}]

    def stores(row: Index, column: Index, values: Sequence[Expr]) -> list[Store]:
        return matmul.stores(0, row, column, *values)

    left, norm = matmul.unnormed or (partial(matmul.left, 0), None)
    return Projection(matmul.M, N, K, left, norm, 1, stores, 16, place, define_weights, matmul.sums_per_store)
