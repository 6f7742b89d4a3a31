"""Turns products into matmuls. Neighbours with the same left operand, such as Q, K and V, share one."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import innermost
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT16, FLOAT32, Expr, Rewriter, Store, walk, within
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul, Norm
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import WeightLayout
from onnxruntime_ep_opencl.partition.ir.tensor import (
    Constant,
    Position,
    Product,
    RootMeanSquareNormed,
    Tensor,
    bound,
    extents,
)
from onnxruntime_ep_opencl.partition.scheduler.fusion import Fusion, Group
from onnxruntime_ep_opencl.partition.scheduler.operands import plain_weights, sharing_keys, sizes_of, through_views
from onnxruntime_ep_opencl.partition.scheduler.weights import Strided, Weights, strided

_MOST_MERGED, _MOST_MERGED_BUFFERS = 4, 48
_OPERAND_TYPES = {"fp32": FLOAT32, "tf32": FLOAT32, "fp16": FLOAT16}


def _fits_half(view: Strided) -> bool:
    return view.constant.stored_type == FLOAT32 and view.constant.largest_magnitude <= float(np.finfo(FLOAT16).max)


def _loads(value: Expr, rows: Position) -> set[Expr]:
    """The loads that one element makes for its row. Of the parts of a concatenation, only one is read."""
    if value.op == "guard":
        return max((_loads(side, rows) for side in value.args[1:]), key=len)
    return {node for node in walk(value) if node.op == "load" and not node.free.isdisjoint(rows)}


def merged_groups(fusion: Fusion, fits: Callable[[Sequence[Strided]], bool], lanes: int) -> list[list[Group]]:
    """The groups in launch order. Those in one list are products that run as one, where the first of them stood."""
    launches: list[list[Group]] = []
    latest: dict[Hashable, list[Group]] = {}
    keys = sharing_keys(group.first for group in fusion.groups if len(group.products) == 1)

    def can_join(group: Group, others: list[Group]) -> bool:
        buffers = sum(len(member.leaves) + len(member.open_ends) for member in (group, *others))
        is_ready = all(fusion.homes[leaf].number < others[0].number for leaf in group.leaves if leaf in fusion.homes)
        views = [keys[member.first][1] for member in (group, *others)]
        return is_ready and fits(views) and len(others) < _MOST_MERGED and buffers <= _MOST_MERGED_BUFFERS

    for group in fusion.groups:
        key, weights = keys.get(group.first, (None, None))
        key = key if weights and weights.shape[1] % lanes == 0 else None  # no vector may straddle two products
        if key is not None and key in latest and can_join(group, latest[key]):
            latest[key].append(group)
        else:
            latest[key] = [group]
            launches.append(latest[key])
    return launches


def matmul_of(
    groups: Sequence[tuple[Group, Callable[..., list[Store]]]], reader: Callable[..., Callable], weights: Weights
) -> Matmul:
    """Each group comes with `stores(values of its variables, the value of each of its products)`."""
    products = [product for group, _ in groups for product in group.products]
    first, is_gated = products[0], len(products) > len(groups)

    def mark_weights(tensor: Tensor, position: Position) -> Expr | None:
        view = strided(tensor, position, first) if isinstance(tensor, Constant) and not tensor.is_small else None
        return None if view is None or not weights.fits([view]) else Expr("read", tensor.dtype, (), [view])

    left = Rewriter({}, reader()).expr(first.left)
    if len(products) == 1:
        right = Rewriter({}, reader(mark_weights)).expr(first.right)
    else:
        views = [plain_weights(product) for product in products]
        right = Rewriter({}, lambda tensor, _: Expr("read", tensor.dtype, (), views)).expr(through_views(first.right))
    as_halves = first.arithmetic == "fp16" and right.op == "read" and all(map(_fits_half, right.attr))

    def stored_type(views: Sequence[Strided]) -> np.dtype:
        return FLOAT16 if as_halves else views[0].constant.stored_type

    def left_at(batch: Index, row: Index, k: Index) -> Expr:
        return Rewriter(bound((first.batch, batch), (first.rows, row), (first.depth, k))).expr(left)

    def right_at(batch: Index, column: Index, k: Index, layout: WeightLayout) -> Expr:
        at = bound((first.batch, batch), (first.columns, column), (first.depth, k))

        def packed(views: Sequence[Strided], _: Position) -> Expr:
            return weights.packed(views, is_gated, stored_type(views), layout, (batch, column, k))

        return Rewriter(at, packed).expr(right)

    def stores_at(batch: Index, row: Index, column: Index, *sums: Expr) -> list[Store]:
        made = []
        for group, stores in groups:
            product = group.products[0]
            at = bound((product.batch, batch), (product.rows, row), (product.columns, column))
            count = sizes_of(product)[2]
            own = stores(at, dict(zip(group.products, sums, strict=True)))
            made += own if len(groups) == 1 else [replace(store, condition=within(column, count)) for store in own]
            column = column - count
        return made

    batch, rows, _, depth = sizes_of(first)
    columns = ix.total(sizes_of(product)[2] for product in products)
    loads = max(len(_loads(left, first.rows)), 1)
    is_plain = right.op == "read" and stored_type(right.attr) == _OPERAND_TYPES.get(first.arithmetic)
    run = innermost(extents(first.depth))
    hooks = left_at, right_at, stores_at
    return Matmul(batch, rows, columns, depth, *hooks, first.arithmetic, run, loads, is_plain, is_gated)


def norm_before(product: Product) -> RootMeanSquareNormed | None:
    """The norm whose whole rows are its left operand."""
    left, (k, *others) = through_views(product.left), product.depth
    if left.op != "read" or not isinstance(normed := left.attr, RootMeanSquareNormed) or others:
        return None
    is_whole = left.args[-1] == k and extents([k]) == normed.shape[-1:]
    return normed if is_whole and not any(k in ix.free_in(at) for at in left.args[:-1]) else None


def with_norm(matmul: Matmul, product: Product, normed: RootMeanSquareNormed, read: Callable[..., Expr]) -> Matmul:
    unnormed = Rewriter({}, lambda _, position: read(normed.x, position)).expr(through_views(product.left))

    def element(row: Index, k: Index) -> Expr:
        return Rewriter(bound((product.rows, row), (product.depth, k))).expr(unnormed)

    return replace(matmul, unnormed=(element, Norm(lambda k: read(normed.gain, [k]), normed.epsilon)))
