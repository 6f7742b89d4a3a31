"""Flash attention: softmax(score(query . key)) . value in one kernel, with memory that is linear in the length."""

from collections.abc import Callable
from dataclasses import dataclass

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import lane_of
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, Arithmetic, Expr, Store, below, guarded, named
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

WIDEST_HEAD = 128
type Operand = Callable[[Index, Index, Index], Expr]


@dataclass(frozen=True)
class Attention:
    batch: Index
    queries: Index
    keys: Index
    head_dim: int
    value_dim: int
    query: Operand
    key: Operand
    value: Operand
    score: Callable[[Index, Index, Index, Expr], Expr]
    """Of a batch, a row, a key, and their product."""
    stores: Callable[[Index, Index, Index, Expr], list[Store]]
    zero_if_undefined: bool
    """Whether a row whose softmax is NaN gives zeros."""
    arithmetic: Arithmetic
    sharers: int = 1
    """So many neighbouring batches have the same keys and values."""
    visible: Callable[[Index, Index], Expr] | None = None
    """Of a batch and a row: from which key on its scores are all minus infinity. It never falls from row to row."""

    def fills(self, profile: Profile) -> Index:
        """1 for the sizes at which every compute unit gets 64 queries."""
        return ix.at_least(self.batch * ix.ceil_div(self.queries, 16), 4 * profile.info.compute_units)

    @property
    def description(self) -> tuple[object, ...]:
        """All that its code depends on."""
        position = batch, row, key, k, column = [
            *map(ix.Var, (self.batch, self.queries, self.keys, self.head_dim, self.value_dim))
        ]
        value = named("", FLOAT32)
        operands = self.query(batch, row, k), self.key(batch, key, k), self.value(batch, key, column)
        results = self.score(batch, row, key, value), self.stores(batch, row, column, value)
        masked = self.visible(batch, row) if self.visible else None
        return position, value, operands, results, masked, self.zero_if_undefined, self.arithmetic, self.sharers


def define_rows(
    builder: KernelBuilder, name: str, operand: Operand, sizes: tuple[Index, Index, int], padded: int, width: int
) -> None:
    """`name(batch, row, vector)`: past the last column it is zero."""
    batch, row, vector = ix.Var(sizes[0], "batch"), ix.Var(sizes[1], "row"), ix.Var(padded // width, "vector")
    lane = lane_of(width)
    column = vector * width + lane
    builder.load_hook(
        name, [batch, row, vector], guarded(below(column, sizes[2]), operand(batch, row, column), 0), lane
    )


def define_store(builder: KernelBuilder, attention: Attention, width: int) -> None:
    batch, row = ix.Var(attention.batch, "batch"), ix.Var(attention.queries, "row")
    vector, lane = ix.Var(attention.value_dim // width, "vector"), lane_of(width)
    result = named("result", FLOAT32, lane)
    builder.store_hook(
        "store", [batch, row, vector], [result], attention.stores(batch, row, vector * width + lane, result), lane
    )


def define_score(builder: KernelBuilder, name: str, attention: Attention, width: int) -> None:
    """`name(batch, row, vector, product)`, for a whole vector of keys."""
    batch, row = ix.Var(attention.batch, "batch"), ix.Var(attention.queries, "row")
    vector, lane = ix.Var(attention.keys // width, "vector"), lane_of(width)
    product = named("product", FLOAT32, lane)
    score = attention.score(batch, row, vector * width + lane, product)
    builder.load_hook(name, [batch, row, vector], score, lane, [product])


def define_visible(builder: KernelBuilder, attention: Attention) -> None:
    """`visible(batch, row)`, if the attention has it. Kernels skip the blocks of keys from there on."""
    if attention.visible:
        batch, row = ix.Var(attention.batch, "batch"), ix.Var(attention.queries, "row")
        builder.load_hook("visible", [batch, row], attention.visible(batch, row))


def define_keys_and_values(builder: KernelBuilder, attention: Attention, depth: int, columns: int) -> None:
    define_rows(builder, "key", attention.key, (attention.batch, attention.keys, attention.head_dim), depth, 4)
    define_rows(builder, "value", attention.value, (attention.batch, attention.keys, attention.value_dim), columns, 4)


def define_quads(builder: KernelBuilder, attention: Attention, depth: int, columns: int) -> int:
    """Define the hooks on vectors of four, for heads padded to `depth` and `columns`. Returns the width of stores."""
    batch_size, rows, keys = attention.batch, attention.queries, attention.keys
    define_rows(builder, "query", attention.query, (batch_size, rows, attention.head_dim), depth, 4)
    define_keys_and_values(builder, attention, depth, columns)
    batch, row, quad = ix.Var(batch_size, "batch"), ix.Var(rows, "row"), ix.Var(ix.ceil_div(keys, 4), "quad")
    lane = lane_of(4)
    product = named("product", FLOAT32, lane)
    score = attention.score(batch, row, ix.minimum(quad * 4 + lane, keys - 1), product)
    builder.load_hook("score", [batch, row, quad], score, lane, [product])
    store_width = 1 if attention.value_dim % 4 else 4
    define_store(builder, attention, store_width)
    return store_width
