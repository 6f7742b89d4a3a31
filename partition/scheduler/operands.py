"""Tells which products have the same left operand and weights of one form, so that one matmul can compute them."""

from collections.abc import Hashable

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


class Operands:
    def __init__(self, lanes: int) -> None:
        """No vector of `lanes` results may straddle two products."""
        self._lanes = lanes
        self._shared_vars: dict[tuple[Index, Index], tuple[ix.Var, ix.Var]] = {}
        self.weights: dict[Tensor, Strided] = {}
        """Of each product that has a key."""

    def key(self, product: Tensor) -> Hashable:
        """Equal for products that can share a matmul, and None for one that can share none."""
        if not isinstance(product, Product) or (weights := plain_weights(product)) is None:
            return None
        batch, rows, columns, depth = sizes_of(product)
        if batch != 1 or not ix.is_multiple(columns, self._lanes):
            return None
        self.weights[product] = weights
        row, k = self._shared_vars.setdefault((rows, depth), (ix.Var(rows), ix.Var(depth)))
        left = through_views(Rewriter(bound((product.rows, row), (product.depth, k))).expr(product.left))
        operands = _spelling(left, with_reads=True), _spelling(through_views(product.right), with_reads=False)
        return operands, rows, depth, product.arithmetic, weights.constant.stored_type
