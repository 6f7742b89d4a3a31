"""Attention in one kernel: softmax(score(query . key)) . value, with memory that is linear in the length."""

from collections.abc import Callable
from dataclasses import dataclass

from onnxruntime_ep_opencl.kernels_cl import index as ix
from onnxruntime_ep_opencl.kernels_cl.contraction import Arithmetic
from onnxruntime_ep_opencl.kernels_cl.expr import FLOAT32, Expr, Store, below, guarded, named
from onnxruntime_ep_opencl.kernels_cl.index import Index
from onnxruntime_ep_opencl.kernels_cl.kernel import Kernel, KernelBuilder, lane_of
from onnxruntime_ep_opencl.kernels_cl.profiles import Profile
from onnxruntime_ep_opencl.kernels_cl.step_tensor import WORDS

WIDEST_HEAD = 128
_FEW_QUERIES = 4
Operand = Callable[[Index, Index, Index], Expr]


@dataclass(frozen=True)
class Attention:
    batch: Index
    rows: Index
    keys: Index
    depth: int
    columns: int
    query: Operand
    key: Operand
    value: Operand
    score: Callable[[Index, Index, Index, Expr], Expr]
    """Of a batch, a row, a key, and their product."""
    stores: Callable[[Index, Index, Index, Expr], list[Store]]
    zero_if_undefined: bool
    """Whether a row whose softmax is NaN gives zeros."""
    arithmetic: Arithmetic


def attention_kernels(attention: Attention, profile: Profile) -> list[Kernel]:
    if profile.is_cpu:
        return [_portable(attention, profile, 1, lanes=profile.lanes, rows=1, teams=1)]
    many = ix.at_least(attention.rows, _FEW_QUERIES + 1)
    group_size = min(profile.group_size, 128)
    kernels = [] if many == 1 else [_portable(attention, profile, 1 - many, lanes=1, rows=1, teams=group_size)]
    if many != 0 and profile.step == "tensor":
        kernels.append(_on_tensor_cores(attention, profile, many))
    elif many != 0:
        kernels.append(_portable(attention, profile, many, lanes=1, rows=group_size // 4, teams=4))
    return kernels


def _define_operand(
    builder: KernelBuilder, name: str, operand: Operand, sizes: tuple[Index, Index, int], padded: int, width: int
) -> None:
    """`name(batch, row, vector)`: past the last column it is zero."""
    batch, row, vector = ix.Var(sizes[0], "batch"), ix.Var(sizes[1], "row"), ix.Var(padded // width, "vector")
    lane = lane_of(width)
    column = vector * width + lane
    builder.load_hook(
        name, [batch, row, vector], guarded(below(column, sizes[2]), operand(batch, row, column), 0), lane
    )


def _define_store(builder: KernelBuilder, attention: Attention, width: int) -> None:
    batch, row = ix.Var(attention.batch, "batch"), ix.Var(attention.rows, "row")
    vector, lane = ix.Var(attention.columns // width, "vector"), lane_of(width)
    result = named("result", FLOAT32, lane)
    builder.store_hook(
        "store", [batch, row, vector], [result], attention.stores(batch, row, vector * width + lane, result), lane
    )


def _portable(attention: Attention, profile: Profile, enabled: Index, lanes: int, rows: int, teams: int) -> Kernel:
    builder = KernelBuilder(profile)
    depth, columns = attention.depth, attention.columns
    width = 4 if depth % 4 == columns % 4 == 0 and lanes == 1 else 1
    _define_operand(builder, "query", attention.query, (attention.batch, attention.rows, depth), depth, width)
    _define_operand(builder, "key", attention.key, (attention.batch, attention.keys, depth), depth, width)
    _define_operand(builder, "value", attention.value, (attention.batch, attention.keys, columns), columns, width)
    vectors = ix.ceil_div(attention.rows, lanes)
    batch, vector, key = ix.Var(attention.batch, "batch"), ix.Var(vectors, "vector"), ix.Var(attention.keys, "key")
    lane = lane_of(lanes)
    product = named("product", FLOAT32, lane)
    score = attention.score(batch, ix.minimum(vector * lanes + lane, attention.rows - 1), key, product)
    builder.load_hook("score", [batch, vector, key], score, lane, [product])
    _define_store(builder, attention, width)
    blocks = ix.ceil_div(vectors, rows)
    return builder.build(
        "attention_portable",
        attention.batch * blocks * enabled,
        rows * teams,
        attention=attention,
        lanes=lanes,
        width=width,
        rows=rows,
        teams=teams,
        vectors=vectors,
        blocks=blocks,
        run=8 if profile.is_cpu else 1 if rows == 1 else 4,
    )


def _on_tensor_cores(attention: Attention, profile: Profile, enabled: Index) -> Kernel:
    builder = KernelBuilder(profile)
    chunks, slabs = -(-attention.depth // 16), -(-attention.columns // 32)
    batch_size, rows, keys = attention.batch, attention.rows, attention.keys
    _define_operand(builder, "query", attention.query, (batch_size, rows, attention.depth), 16 * chunks, 4)
    _define_operand(builder, "key", attention.key, (batch_size, keys, attention.depth), 16 * chunks, 4)
    _define_operand(builder, "value", attention.value, (batch_size, keys, attention.columns), 32 * slabs, 4)
    batch, row, quad = ix.Var(batch_size, "batch"), ix.Var(rows, "row"), ix.Var(ix.ceil_div(keys, 4), "quad")
    lane = lane_of(4)
    product = named("product", FLOAT32, lane)
    score = attention.score(batch, row, ix.minimum(quad * 4 + lane, keys - 1), product)
    builder.load_hook("score", [batch, row, quad], score, lane, [product])
    store_width = 1 if attention.columns % 4 else 4
    _define_store(builder, attention, store_width)
    warps = 4 if ix.typical(batch_size * ix.ceil_div(rows, 64)) >= profile.info.compute_units else 2
    blocks = ix.ceil_div(rows, 16 * warps)
    # Scores feed an exponential and may pass float16's range, so they get at least tf32.
    arithmetic = "tf32" if attention.arithmetic == "fp16" else attention.arithmetic
    return builder.build(
        "attention_tensor",
        batch_size * blocks * enabled,
        32 * warps,
        product=attention,
        arithmetic=arithmetic,
        words=WORDS[arithmetic],
        chunks=chunks,
        slabs=slabs,
        key_chunks=2 if chunks + 2 * slabs <= 8 else 1,
        blocks=blocks,
        store_width=store_width,
        sum_type="float",
    )
