"""Tells which products have the same left operand and weights of one form, so that one matmul can compute them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Expr, Rewriter
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, Pointwise, Product, Tensor, bound, extents, reads_in
from onnxruntime_ep_opencl.partition.scheduler import costs
from onnxruntime_ep_opencl.partition.scheduler.weights import Strided, strided


def through_views(expr: Expr) -> Expr:
    for _ in range(costs.MOST_NESTING):
        if not (expr.op == "read" and isinstance(expr.attr, Pointwise) and costs.is_view(expr.attr)):
            break
        expr = Rewriter(dict(zip(expr.attr.vars, expr.args, strict=True))).expr(expr.attr.body)
    return expr


def sizes_of(product: Product) -> list[Index]:
    return [ix.product(extents(loops)) for loops in (product.batch, product.rows, product.columns, product.depth)]


def plain_weights(product: Product) -> Strided | None:
    """The weights, if the right operand reads nothing else."""
    reads = reads_in(through_views(product.right))
    return strided(*reads[0], product) if len(reads) == 1 and isinstance(reads[0][0], Constant) else None  # type: ignore[arg-type]


def _spelling(expr: Expr, with_reads: bool) -> Hashable:
    """The same for two operands that are computed alike, such as integers less a zero point."""
    if expr.op == "read":
        return (expr.attr, expr.args) if with_reads else expr.dtype
    if expr.op == "test":
        return expr.op, expr.args
    if expr.op not in ("const", "call", "cast", "bitcast", "guard"):
        return expr
    return expr.op, expr.dtype, expr.attr, *(_spelling(arg, with_reads) for arg in expr.args)


def _origins(product: Product) -> frozenset[Tensor]:
    """What its left operand reads, behind any views."""
    origins = []
    for source, _ in reads_in(product.left):
        for _ in range(costs.MOST_NESTING):
            source = source.sources[0] if costs.is_view(source) else source
        origins.append(source)
    return frozenset(origins)


def sharing_keys(tensors: Iterable[Tensor]) -> dict[Tensor, tuple[Hashable, Strided]]:
    """For the products that might share a matmul: a key that is equal if they can, and their weights."""
    kindred: dict[tuple[Index, Index, Hashable], list[Product]] = defaultdict(list)
    for product in tensors:
        if isinstance(product, Product):
            batch, rows, _, depth = sizes_of(product)
            kindred[rows, depth, _origins(product)] += [product] if batch == 1 else []
    keys: dict[Tensor, tuple[Hashable, Strided]] = {}
    for (rows, depth, _), products in kindred.items():
        row, k = ix.Var(rows), ix.Var(depth)
        for product in products if len(products) > 1 else ():
            if weights := plain_weights(product):
                left = through_views(Rewriter(bound((product.rows, row), (product.depth, k))).expr(product.left))
                operands = _spelling(left, with_reads=True), _spelling(through_views(product.right), with_reads=False)
                keys[product] = (row, operands, product.arithmetic, weights.constant.stored_type), weights
    return keys
