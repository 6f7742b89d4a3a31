"""The matmul: result[batch, row, column] = sum over k of left[batch, row, k] * right[batch, column, k].

Every back end takes the same description and the same hooks, so it knows nothing of MatMul or Conv.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.c_types import c_type
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.operand_loads import copied_bytes, is_plain_halves
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import lane_of, vector_width
from onnxruntime_ep_opencl.kernels_cl.generic.memory_order import stride
from onnxruntime_ep_opencl.kernels_cl.generic.reduction import Rows
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    FLOAT32,
    INT32,
    Arithmetic,
    Expr,
    Store,
    below,
    call,
    guarded,
    named,
    walk,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import WeightLayout

EXACT_RUN = 256
"""So many such products add up in float32 without rounding."""


@dataclass(frozen=True)
class Norm:
    """Each row is first divided by its root mean square, and multiplied by `gain`."""

    gain: Callable[[Index], Expr]
    epsilon: float

    def inverse(self, squares: Expr, depth: int) -> Expr:
        return 1 / call("sqrt", squares / depth + self.epsilon)


@dataclass(frozen=True)
class Matmul:
    batch: Index
    M: Index
    N: Index
    K: Index
    left: Callable[[Index, Index, Index], Expr]
    right: Callable[[Index, Index, Index, WeightLayout], Expr]
    stores: Callable[..., list[Store]]
    """Of a batch, a row, a column, and its sum."""
    arithmetic: Arithmetic = "fp32"
    depth_run: Index = 1
    """How many neighbouring k lie side by side in `left`."""
    left_loads: int = 1
    has_plain_weights: bool = False
    """Whether `right` is a constant that is stored in the type that `arithmetic` takes."""
    is_gated: bool = False
    """Whether neighbouring columns form pairs. `stores` then takes the number of a pair, and both its sums."""
    unnormed: tuple[Callable[[Index, Index], Expr], Norm] | None = None
    """For a GEMV, which must apply the norm itself: `left` before it, by row and k."""
    layout: WeightLayout | None = None
    """One that another variant needs, and that tiles then share if they can."""
    reduction: Rows | None = None
    """Reductions that follow in the same launch."""

    @cached_property
    def _left_quad(self) -> tuple[Expr, ix.Var, ix.Var]:
        """Any four neighbouring k, with their row and their lane."""
        row, lane = ix.Var(self.M), ix.Var(4)
        return self.left_at(ix.Var(self.batch), row, 4 * ix.Var(ix.ceil_div(self.K, 4)) + lane), row, lane

    @cached_property
    def has_plain_halves(self) -> bool:
        """As its left operand."""
        return is_plain_halves(*self._left_quad)

    @cached_property
    def problem(self) -> "Problem":
        batch, rows, columns, depth = map(size_hint, (self.batch, self.M, self.N, self.K))
        left, row, lane = self._left_quad
        dense_bytes = copied_bytes(left, row, lane)
        is_dense = dense_bytes > 0 and size_hint(self.depth_run) >= 16
        operands = self.left_loads, dense_bytes or 4, is_dense, self.has_plain_weights
        column = ix.Var(self.N)
        stored = [store.value for store in self.stores_of(ix.Var(self.batch), row, column)]
        has_residual = any(node.op == "load" and {row, column} <= node.free for node in walk(*stored))
        return Problem(batch, rows, columns, depth, self.arithmetic, *operands, has_residual)

    @cached_property
    def stores_by_column(self) -> bool:
        """Whether its results lie in memory column after column, as those of a model's last convolution do."""
        row, column = ix.Var(self.M), ix.Var(self.N)
        stores = self.stores_of(ix.Var(self.batch), row, column)
        return all(stride(store.offset, row) == 1 != stride(store.offset, column) for store in stores)

    @property
    def result_type(self) -> np.dtype:
        return INT32 if self.arithmetic == "exact" else FLOAT32

    @property
    def sums_per_store(self) -> int:
        return 2 if self.is_gated else 1

    def stores_of(self, batch: Index, row: Index, column: Index) -> list[Store]:
        """The stores that a result takes part in, with stand-ins for the sums."""
        sums = [named(f"sum{number}", self.result_type) for number in range(self.sums_per_store)]
        return self.stores(batch, row, column // self.sums_per_store, *sums)

    def left_at(self, batch: Index, row: Index, k: Index) -> Expr:
        """Rows past the end repeat the last one, and k past the end is zero."""
        return guarded(below(k, self.K), self.left(batch, ix.minimum(row, self.M - 1), k), 0)

    def right_at(self, batch: Index, column: Index, k: Index, layout: WeightLayout) -> Expr:
        present = below(k, self.K) & below(column, self.N)
        return guarded(present, self.right(batch, column, k, layout), 0)

    def accesses(self, row: Index) -> tuple[list[Expr], list[Store]]:
        """The operands and the stores of any result in `row`."""
        batch, column, k = ix.Var(self.batch), ix.Var(self.N), ix.Var(self.K)
        operands = [self.left(batch, row, k), self.right(batch, column, k, WeightLayout(1, 1))]
        return operands, self.stores_of(batch, row, column)

    def define_store(self, builder: KernelBuilder, widest: int = 16) -> int:
        """Define the hook `store(batch, row, vector, sum)`, and return the width of its vectors along the columns."""
        width = min(vector_width(self.N, builder.profile), widest)
        batch, row = ix.Var(self.batch, "batch"), ix.Var(self.M, "row")
        name, parts = ("store_pairs", ["even", "odd"]) if self.is_gated else ("store", ["sum"])
        vector, lane = ix.Var(self.N // width, "vector"), lane_of(lanes := width // len(parts))
        sums = [named(part, self.result_type, lane) for part in parts]
        stores = self.stores(batch, row, vector * lanes + lane, *sums)
        builder.store_hook(name, [batch, row, vector], sums, stores, lane)
        if self.is_gated:
            builder.define("store_pairs", c_type(self.result_type), width)
        return width


class Problem(NamedTuple):
    """The sizes that a tile is chosen for."""

    batch: int
    M: int
    N: int
    K: int
    arithmetic: Arithmetic
    left_loads: int = 1
    """For each element of the left operand."""
    left_bytes: int = 4
    left_is_dense: bool = False
    """Whether fetching is plain copying, of runs long enough to need few addresses."""
    has_plain_weights: bool = False
    has_residual: bool = False
    """Whether storing a result also loads an element of its own."""

    @property
    def key(self) -> str:
        return tuning_key(self._asdict())


def tuning_key(values: Mapping[str, object]) -> str:
    """JSON that does not depend on the order of the fields, nor on the name of their class."""
    return json.dumps(values, sort_keys=True, default=list)
