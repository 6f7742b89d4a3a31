"""Turns products into matmuls. Neighbours with the same left operand, such as Q, K and V, share one."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import innermost
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT16, FLOAT32, Expr, Rewriter, Store, walk, within
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import WeightLayout
from onnxruntime_ep_opencl.partition.ir.tensor import (
    Constant,
    Pointwise,
    Position,
    Product,
    Tensor,
    bound,
    extents,
    reads_in,
)
from onnxruntime_ep_opencl.partition.scheduler import costs
from onnxruntime_ep_opencl.partition.scheduler.fusion import Fusion, Group
from onnxruntime_ep_opencl.partition.scheduler.weights import Strided, Weights, strided

_MOST_MERGED, _MOST_MERGED_BUFFERS = 4, 48
_MERGED_MULTIPLE = 16  # no vector of results may straddle two products
_OPERAND_TYPES = {"fp32": FLOAT32, "tf32": FLOAT32, "fp16": FLOAT16}


def _through_views(expr: Expr) -> Expr:
    for _ in range(costs.MOST_NESTING):
        if not (expr.op == "read" and isinstance(expr.attr, Pointwise) and costs.is_view(expr.attr)):
            break
        expr = Rewriter(dict(zip(expr.attr.vars, expr.args, strict=True))).expr(expr.attr.body)
    return expr


def _sizes(product: Product) -> list[Index]:
    return [ix.product(extents(loops)) for loops in (product.batch, product.rows, product.columns, product.depth)]


def _plain_weights(product: Product) -> Strided | None:
    """The weights, if the right operand reads nothing else."""
    reads = reads_in(_through_views(product.right))
    return strided(*reads[0], product) if len(reads) == 1 and isinstance(reads[0][0], Constant) else None  # type: ignore[arg-type]


def _spelling(expr: Expr, with_reads: bool) -> Hashable:
    """The same for two operands that are computed alike, such as integers less a zero point."""
    if expr.op == "read":
        return (expr.attr, expr.args) if with_reads else expr.dtype
    if expr.op not in ("const", "call", "cast", "bitcast"):
        return expr
    return expr.op, expr.dtype, expr.attr, *(_spelling(arg, with_reads) for arg in expr.args)


def _fits_half(view: Strided) -> bool:
    values = view.constant.fetch()
    return values.dtype == FLOAT32 and max(values.max(), -values.min()) <= np.finfo(FLOAT16).max


def _loads(value: Expr, rows: Position) -> set[Expr]:
    """The loads that one element makes for its row. Of the parts of a concatenation, only one is read."""
    if value.op == "guard":
        return max((_loads(side, rows) for side in value.args[1:]), key=len)
    return {node for node in walk(value) if node.op == "load" and not node.free.isdisjoint(rows)}


def merged_groups(fusion: Fusion, fits: Callable[[Sequence[Strided]], bool]) -> list[list[Group]]:
    """The groups in launch order. Those in one list are products that run as one, where the first of them stood."""
    launches: list[list[Group]] = []
    latest: dict[Hashable, list[Group]] = {}
    plain_weights: dict[Tensor, Strided] = {}
    shared_vars: dict[tuple[Index, Index], tuple[ix.Var, ix.Var]] = {}

    def left_operand(product: Tensor) -> Hashable:
        if not isinstance(product, Product) or (weights := _plain_weights(product)) is None:
            return None
        plain_weights[product] = weights
        batch, rows, columns, depth = _sizes(product)
        row, k = shared_vars.setdefault((rows, depth), (ix.Var(rows), ix.Var(depth)))
        left = _through_views(Rewriter(bound((product.rows, row), (product.depth, k))).expr(product.left))
        if batch != 1 or not ix.is_multiple(columns, _MERGED_MULTIPLE):
            return None
        operands = _spelling(left, with_reads=True), _spelling(_through_views(product.right), with_reads=False)
        return operands, rows, depth, product.arithmetic, weights.constant.stored_type

    def can_join(group: Group, others: list[Group]) -> bool:
        buffers = sum(len(member.leaves) + len(member.open_ends) for member in (group, *others))
        is_ready = all(fusion.homes[leaf].number < others[0].number for leaf in group.leaves if leaf in fusion.homes)
        views = [plain_weights[member.first] for member in (group, *others)]
        return is_ready and fits(views) and len(others) < _MOST_MERGED and buffers <= _MOST_MERGED_BUFFERS

    for group in fusion.groups:
        key = left_operand(group.first)
        if key is not None and key in latest and can_join(group, latest[key]):
            latest[key].append(group)
        else:
            latest[key] = [group]
            launches.append(latest[key])
    return launches


def matmul_of(
    products: Sequence[tuple[Product, Callable[..., list[Store]]]], reader: Callable[..., Callable], weights: Weights
) -> Matmul:
    """Each product comes with `stores(values of its variables, {product: value})`."""
    first = products[0][0]

    def mark_weights(tensor: Tensor, position: Position) -> Expr | None:
        view = strided(tensor, position, first) if isinstance(tensor, Constant) and not tensor.is_small else None
        return None if view is None or not weights.fits([view]) else Expr("read", tensor.dtype, (), [view])

    left = Rewriter({}, reader()).expr(first.left)
    if len(products) == 1:
        right = Rewriter({}, reader(mark_weights)).expr(first.right)
    else:
        views = [_plain_weights(product) for product, _ in products]
        right = Rewriter({}, lambda tensor, _: Expr("read", tensor.dtype, (), views)).expr(_through_views(first.right))
    as_halves = first.arithmetic == "fp16" and right.op == "read" and all(map(_fits_half, right.attr))

    def stored_type(views: Sequence[Strided]) -> np.dtype:
        return FLOAT16 if as_halves else views[0].constant.stored_type

    def left_at(batch: Index, row: Index, k: Index) -> Expr:
        return Rewriter(bound((first.batch, batch), (first.rows, row), (first.depth, k))).expr(left)

    def right_at(batch: Index, column: Index, k: Index, layout: WeightLayout) -> Expr:
        at = bound((first.batch, batch), (first.columns, column), (first.depth, k))
        return Rewriter(at, lambda views, _: weights.packed(views, stored_type(views), layout, batch, column, k)).expr(
            right
        )

    def stores_at(batch: Index, row: Index, column: Index, value: Expr) -> list[Store]:
        made = []
        for product, stores in products:
            at = bound((product.batch, batch), (product.rows, row), (product.columns, column))
            count = _sizes(product)[2]
            own = stores(at, {product: value})
            made += own if len(products) == 1 else [replace(store, condition=within(column, count)) for store in own]
            column = column - count
        return made

    batch, rows, _, depth = _sizes(first)
    columns = ix.total(_sizes(product)[2] for product, _ in products)
    loads = max(len(_loads(left, first.rows)), 1)
    is_plain = right.op == "read" and stored_type(right.attr) == _OPERAND_TYPES.get(first.arithmetic)
    run = innermost(extents(first.depth))
    return Matmul(batch, rows, columns, depth, left_at, right_at, stores_at, first.arithmetic, run, loads, is_plain)
