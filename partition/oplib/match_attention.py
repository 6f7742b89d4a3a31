"""Recognises product -> pointwise -> softmax -> product, however it was spelled, and makes it one kernel."""

from collections.abc import Callable

from onnxruntime_ep_opencl.kernels_cl.backends.protocol import backend_of
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, Expr, Rewriter, Store
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.attention import WIDEST_HEAD, Attention
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.partition.ir.tensor import (
    Pointwise,
    Position,
    Product,
    Softmax,
    TemplateOp,
    Tensor,
    bound,
    extents,
    reads_in,
)

_DEEPEST = 16
"""Maps between the two products and the softmax."""
_MOST_READS = 256


def _opened(expr: Expr, is_goal: Callable[[Tensor, Position], bool], depth: int = _DEEPEST) -> Expr:
    """`expr` with those maps inlined that lead to a goal."""
    done: dict[tuple[Tensor, Position], tuple[Expr, bool]] = {}

    def expand(tensor: Tensor, position: Position, left: int) -> tuple[Expr, bool]:
        if (tensor, position) not in done:
            done[tensor, position] = tensor[position], is_goal(tensor, position)
            if isinstance(tensor, Pointwise) and not isinstance(tensor, Softmax) and left and len(done) < _MOST_READS:
                body, leads = through(tensor.body, dict(zip(tensor.vars, position, strict=True)), left - 1)
                if leads:
                    done[tensor, position] = body, True
        return done[tensor, position]

    def through(body: Expr, values: dict[Index, Index], left: int) -> tuple[Expr, bool]:
        found = []

        def read(tensor: Tensor, position: Position) -> Expr:
            value, leads = expand(tensor, position, left)
            found.append(leads)
            return value

        return Rewriter(values, read).expr(body), any(found)

    return through(expr, {}, depth)[0]


def _probabilities(weights: Expr) -> tuple[Expr, bool] | None:
    """The read of a softmax that `weights` is, and whether NaN is replaced by 0 on the way."""
    if weights.op == "read":
        return (weights, False) if isinstance(weights.attr, Softmax) else None
    if weights.op != "where":
        return None
    condition, replacement, kept = weights.args
    is_zero = replacement.op == "const" and replacement.attr == 0
    is_nan = condition.attr == "not" and condition.args[0].attr == "equal"
    if (
        is_zero
        and is_nan
        and all(side is kept for side in condition.args[0].args)
        and _probabilities(kept) == (kept, False)
    ):
        return kept, True
    return None


def _only_axis(position: Position, var: Index) -> int | None:
    axes = [axis for axis, at in enumerate(position) if var in ix.free_in(at)]
    return axes[0] if len(axes) == 1 and position[axes[0]] == var else None


def as_attention(product: Product, profile: Profile) -> Tensor:
    """`product` itself, unless it is the second product of an attention that the kernel can take."""
    (key,), (column,), row = product.depth, product.columns, product.rows[-1]
    match = _probabilities(_opened(product.left, lambda tensor, _: isinstance(tensor, Softmax), depth=4))
    if match is None or product.arithmetic == "exact":
        return product
    softmax, position = match[0].attr, match[0].args
    axis = _only_axis(position, key)
    if axis is None or softmax.axes != (axis,) or softmax.shape[axis] != extents([key])[0]:
        return product

    def is_first_product(tensor: Tensor, at: Position) -> bool:
        if not isinstance(tensor, Product) or tensor.arithmetic == "exact" or len(tensor.depth) != 1:
            return False
        is_plain = all(isinstance(var, ix.Var) or var == 0 for var in tensor.position)
        key_axis, row_axis = _only_axis(at, key), _only_axis(at, row)
        fits_row = row == 0 or (row_axis is not None and tensor.position[row_axis] in tensor.rows)
        return is_plain and fits_row and key_axis is not None and tensor.position[key_axis] in tensor.columns

    score = _opened(softmax.scores[position], is_first_product)
    first, at = next((read for read in reads_in(score) if is_first_product(*read)), (None, ()))
    if not isinstance(first, Product):
        return product
    sizes = extents([first.depth[0], column])
    if not all(isinstance(size, int) and size <= WIDEST_HEAD for size in sizes):
        return product
    place = Rewriter(dict(zip(first.position, at, strict=True)))
    queries, keys = place.expr(first.left), place.expr(first.right)
    outer = (*product.batch, *product.rows[:-1])

    def generate(read: Callable[..., Expr], stores: Callable[..., list[Store]]) -> Attention:
        def operand(expr: Expr, along: Index, across: Index) -> Callable[[Index, Index, Index], Expr]:
            return lambda batch, i, j: Rewriter(bound((outer, batch), ([along], i), ([across], j)), read).expr(expr)

        def score_at(batch: Index, i: Index, j: Index, value: Expr) -> Expr:
            marked = Rewriter({}, lambda tensor, where: value if (tensor, where) == (first, at) else tensor[where])
            return Rewriter(bound((outer, batch), ([row], i), ([key], j)), read).expr(marked.expr(score))

        def stores_at(batch: Index, i: Index, j: Index, value: Expr) -> list[Store]:
            return stores(
                tuple(map(Rewriter(bound((outer, batch), ([row], i), ([column], j))).index, product.position)), value
            )

        rows, key_count = extents([row, key])
        return Attention(
            batch=ix.product(extents(outer)),
            queries=rows,
            keys=key_count,
            head_dim=ix.static(sizes[0]),
            value_dim=ix.static(sizes[1]),
            query=operand(queries, row, first.depth[0]),
            key=operand(keys, key, first.depth[0]),
            value=operand(product.right, key, column),
            score=score_at,
            stores=stores_at,
            zero_if_undefined=match[1],
            arithmetic=product.arithmetic,
        )

    reads = [*reads_in(queries, keys, product.right), *(read for read in reads_in(score) if read != (first, at))]
    rank = product.rank
    # Heads are merged next, so a row's heads lie side by side.
    order = [0, rank - 2, *range(1, rank - 2), rank - 1] if rank > 3 else None
    template_op = TemplateOp(
        product.shape, FLOAT32, list(dict.fromkeys(source for source, _ in reads)), generate, order
    )
    if not profile.is_cpu:
        described = generate(Tensor.__getitem__, lambda *_: [])
        once = [queries, keys, product.right] if backend_of(profile).reads_keys_once(described, profile) else [queries]
        sources = [source for source, _ in reads]
        template_op.read_once = [source for source, _ in reads_in(*once) if sources.count(source) == 1]
    if product.arithmetic == "fp16":
        template_op.halved = [side.attr for side in (queries, keys, product.right) if side.op == "read"]
    return template_op
