"""Operations on whole tensors that many lowerings share: views, broadcasting, reductions and matrix products."""

from collections.abc import Callable, Sequence

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.generic.reduction import identity
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    FLOAT32,
    Arithmetic,
    Expr,
    Rewriter,
    below,
    call,
    cast,
    const,
    fold,
    guarded,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten, unflatten
from onnxruntime_ep_opencl.partition.ir.tensor import (
    Concatenation,
    Constant,
    Formula,
    Gathered,
    Narrowed,
    Pointwise,
    Position,
    Product,
    Reduction,
    Result,
    Shape,
    Softmax,
    Tensor,
    as_data,
    extents,
    variables,
)
from onnxruntime_ep_opencl.partition.oplib.large_weights import spans_of
from onnxruntime_ep_opencl.partition.oplib.match_attention import as_attention
from onnxruntime_ep_opencl.partition.oplib.match_integer_matmul import integer_operands
from onnxruntime_ep_opencl.partition.oplib.plain_product import tiled_product
from onnxruntime_ep_opencl.partition.oplib.registry import Node

_UNROLLED_TERMS = 8
_FEW_ROWS, _LONG_ROW, _ROW_PARTS = 512, 8192, 64
_FEW_TERMS = 8
"""So few rounding errors do not average out, and narrow operands would save no time."""
_MOST_JOINED = 24


def scalar(value: float, dtype: np.dtype) -> Constant:
    return Constant.of(np.array(value, dtype))


def full(shape: Sequence[Index], value: float, dtype: np.dtype) -> Tensor:
    return Pointwise(shape, lambda *_: const(value, dtype))


class Reshaped(Pointwise):
    """Remembers what it is a view of, so that reshaping it back gives that tensor, with its layout."""

    origin: Tensor


def reshape(tensor: Tensor, shape: Sequence[Index]) -> Tensor:
    """The caller has checked that the sizes agree."""
    target = tuple(map(ix.as_size, shape))
    if target == tensor.shape:
        return tensor
    if isinstance(tensor, Reshaped) and target == tensor.origin.shape:
        return tensor.origin
    if 0 in target or 0 in tensor.shape:
        return full(target, 0, tensor.dtype)
    view = Reshaped(
        target,
        lambda *at: tensor[_regrouped(at, target, tensor.shape)],
        inverse=lambda at: _regrouped(at, tensor.shape, target),
    )
    view.origin = tensor
    return view


def _regrouped(position: Position, source: Shape, target: Shape) -> Position:
    """Axes are regrouped in the smallest blocks of equal size, so that untouched axes keep their plain index."""
    ends: dict[Index, int] = {ix.product(target[:end]): end for end in range(len(target) + 1)}
    result: list[Index] = []
    start = 0
    for stop in range(1, len(source) + 1):
        end = len(target) if stop == len(source) else ends.get(ix.product(source[:stop]), -1)
        if end >= len(result) and (end < len(target) or stop == len(source)):
            result += unflatten(flatten(position[start:stop], source[start:stop]), target[len(result) : end])
            start = stop
    return (*result, *[0] * (len(target) - len(result)))


def transpose(tensor: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == sorted(order):
        return tensor
    return Pointwise(
        [tensor.shape[axis] for axis in order],
        lambda *at: tensor[[at[list(order).index(axis)] for axis in range(tensor.rank)]],
        inverse=lambda at: tuple(at[axis] for axis in order),
    )


def swap_last(tensor: Tensor) -> Tensor:
    return transpose(tensor, [*range(tensor.rank - 2), tensor.rank - 1, tensor.rank - 2])


def with_rank(tensor: Tensor, rank: int, axis: int | None = None) -> Tensor:
    """Add axes of extent 1: in front, or around the tensor so that its first axis becomes `axis`."""
    before = rank - tensor.rank if axis is None else axis
    return reshape(tensor, [*[1] * before, *tensor.shape, *[1] * (rank - tensor.rank - before)])


def laid_out(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """The same tensor, stored with its axes in `order`, slowest first."""
    if isinstance(tensor, Constant):
        return tensor.in_order(order)
    if isinstance(tensor, Formula) and tensor.order == tuple(order):
        return tensor
    return Pointwise(tensor.shape, lambda *at: tensor[at], inverse=lambda at: at, order=order, stored=True)


def replaced(position: Sequence[Index], axis: int, value: Index) -> Position:
    return (*position[:axis], value, *position[axis + 1 :])


def narrow(tensor: Tensor, axis: int, start: Index, length: Index, step: int = 1) -> Tensor:
    if start == 0 and step == 1 and ix.as_size(length) == tensor.shape[axis]:
        return tensor
    if step == 1:
        return Narrowed(tensor, axis, start, length)
    return Pointwise(
        replaced(tensor.shape, axis, length), lambda *at: tensor[replaced(at, axis, at[axis] * step + start)]
    )


def _rejoined(parts: Sequence[Tensor], axis: int) -> list[Tensor]:
    """Neighbours that were cut from one tensor become one part again."""
    joined = [parts[0]]
    for part in parts[1:]:
        last = joined[-1]
        if (
            isinstance(last, Narrowed)
            and isinstance(part, Narrowed)
            and (last.source, last.axis, part.axis) == (part.source, axis, axis)
            and ix.unwrapped(last.start + last.shape[axis] - part.start) == 0
        ):
            joined[-1] = narrow(last.source, axis, last.start, last.shape[axis] + part.shape[axis])
        else:
            joined.append(part)
    return joined


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    """The caller has checked the other axes."""
    parts = _rejoined([part for part in parts if part.shape[axis] != 0] or parts[:1], axis)
    if len(parts) == 1:
        return parts[0]
    if len(parts) > _MOST_JOINED:
        return concatenate(
            [concatenate(parts[n : n + _MOST_JOINED], axis) for n in range(0, len(parts), _MOST_JOINED)], axis
        )

    def element(some: Sequence[Tensor], at: Position, offset: Index) -> Expr:
        if len(some) == 1:
            return some[0][replaced(at, axis, offset)]
        half = len(some) // 2
        length = ix.total(part.shape[axis] for part in some[:half])
        return guarded(
            below(offset, length), element(some[:half], at, offset), element(some[half:], at, offset - length)
        )

    return Concatenation(parts, axis, lambda *at: element(parts, at, at[axis]))


def broadcast_shape(node: Node, *shapes: Sequence[Index]) -> Shape:
    rank = max(map(len, shapes))
    result: list[Index] = [1] * rank
    for shape in shapes:
        for axis, extent in enumerate(shape, rank - len(shape)):
            so_far = result[axis]
            if extent == 1 or so_far == 1:
                result[axis] = so_far if extent == 1 else extent
            elif _same_or_one(node, extent, so_far):
                result[axis] = extent if isinstance(extent, int) else so_far
            elif node.guards.peek(so_far) == 1 and node.guards.equal(so_far, 1):
                result[axis] = extent
            else:
                node.require(
                    node.guards.equal(extent, 1),
                    "shapes " + " and ".join(["{}"] * len(shapes)) + " do not broadcast",
                    *shapes,
                )
    return tuple(result)


def _same_or_one(node: Node, left: Index, right: Index) -> bool:
    """Unequal sizes record nothing here: the caller then pins one to 1, which holds even if the other is 1 later."""
    return node.guards.peek(left) == node.guards.peek(right) and node.guards.equal(left, right)


def aligned(node: Node, tensor: Tensor, shape: Sequence[Index]) -> Tensor:
    """`tensor` with each extent either exactly that of `shape` or the number 1, for `broadcast_read`."""
    node.require(tensor.rank <= len(shape), "shape {} does not broadcast to {}", tensor.shape, shape)
    own = []
    for extent, wanted in zip(tensor.shape, shape[len(shape) - tensor.rank :], strict=True):
        fits = extent != 1 and _same_or_one(node, extent, wanted)
        node.require(fits or node.guards.equal(extent, 1), "shape {} does not broadcast to {}", tensor.shape, shape)
        own.append(wanted if fits else 1)
    if tuple(own) == tensor.shape:
        return tensor
    return Pointwise(own, lambda *at: tensor[at], inverse=lambda at: at)


def broadcast_read(tensor: Tensor, position: Sequence[Index]) -> Expr:
    return tensor[position[len(position) - tensor.rank :]]


def pointwise(node: Node, function: Callable[..., Expr], *tensors: Tensor) -> Tensor:
    """`function` of the elements of `tensors`, which are broadcast against each other."""
    shape = broadcast_shape(node, *(tensor.shape for tensor in tensors))
    if any(isinstance(tensor, Result) and tensor.rank == 0 for tensor in tensors):
        tensors = tuple(map(as_data, tensors))  # a measured scale times a layer's own
    operands = [aligned(node, tensor, shape) for tensor in tensors]
    return Pointwise(shape, lambda *at: function(*(broadcast_read(operand, at) for operand in operands)))


def expand(node: Node, tensor: Tensor, shape: Sequence[Index]) -> Tensor:
    operand = aligned(node, tensor, shape)
    return operand if operand.shape == tuple(shape) else Pointwise(shape, lambda *at: broadcast_read(operand, at))


def reduce(tensor: Tensor, axes: Sequence[int], combine: str, term: Callable[[Expr], Expr] | None = None) -> Tensor:
    """Add, multiply, max or min `term` of each element over `axes`, which are kept with extent 1."""
    return reduce_terms(tensor.shape, axes, combine, lambda *at: term(tensor[at]) if term else tensor[at])


def reduce_terms(
    shape: Sequence[Index], axes: Sequence[int], combine: str, term: Callable[..., Expr], may_split: bool = True
) -> Tensor:
    axes = sorted(axes)
    kept = [1 if axis in axes else extent for axis, extent in enumerate(shape)]
    reduced = [shape[axis] for axis in axes]
    length = ix.product(reduced)
    neutral = identity(combine, term(*variables(shape)).dtype)

    def term_at(at: Sequence[Index], offset: Index) -> Expr:
        inner = dict(zip(axes, unflatten(offset, reduced), strict=True))
        return term(*(inner.get(axis, outer) for axis, outer in enumerate(at)))

    def serial(*at: Index) -> Expr:
        assert isinstance(length, int)
        terms = [term_at(at, offset) for offset in range(length)] or [neutral]
        while len(terms) > 1:
            terms[:2] = [call(combine, *terms[:2])]
        return terms[0]

    if isinstance(length, int) and length <= _UNROLLED_TERMS:
        return Pointwise(kept, serial)
    if not may_split or size_hint(ix.product(kept)) > _FEW_ROWS or size_hint(length) <= _LONG_ROW:
        return Reduction(shape, axes, combine, term)
    # Too few rows to fill a GPU: reduce parts of each row side by side, then the parts.
    parts = _ROW_PARTS * (4 if size_hint(ix.product(kept)) < 4 else 1)
    share = ix.as_size(ix.ceil_div(length, parts * 16) * 16)

    def partial_term(*at: Index) -> Expr:
        offset = at[0] * share + at[-1]
        return guarded(below(offset, length), term_at(at[1:-1], offset), neutral)

    partial = Reduction([parts, *kept, share], [len(kept) + 1], combine, partial_term)
    return reshape(Reduction(partial.shape, [0], combine, lambda *at: partial[at]), kept)


def softmax(x: Tensor, axes: Sequence[int], may_split: bool = True) -> Tensor:
    """Use this for every softmax: a product with its result becomes one attention kernel where that is possible."""
    largest = reduce_terms(x.shape, axes, "max", lambda *at: x[at], may_split)
    powers = Pointwise(x.shape, lambda *at: call("exp", x[at] - largest[at]))
    total = reduce_terms(x.shape, axes, "add", lambda *at: powers[at], may_split)
    return Softmax(x, axes, lambda *at: powers[at] / total[at])


def product(
    node: Node,
    shape: Sequence[Index],
    position: Sequence[Index],
    *,
    batch: Sequence[Index],
    rows: Sequence[Index],
    columns: Sequence[Index],
    depth: Sequence[Index],
    left: Expr,
    right: Expr,
    arithmetic: Arithmetic,
) -> Tensor:
    """A `Product` (see there), for any type. Unless that is float32, `position` must be unflattenable."""
    if any(extent == 0 for extent in (*shape, *extents(depth))):
        return full(shape, 0, np.dtype(np.int32) if arithmetic == "exact" else left.dtype)

    def loops_at(at: Position) -> dict[Index, Index]:
        values: dict[Index, Index] = {}
        for coordinate, actual in zip(position, at, strict=True):
            terms = sorted(ix.terms_of(coordinate).items(), key=lambda term: -term[1])
            loops = [key[0] for key, _ in terms if key]
            values.update(zip(loops, unflatten(actual, extents(loops)), strict=True))
        return values

    if left.dtype == FLOAT32:
        scale, terms = None, ix.product(extents(depth))
        if found := integer_operands(left, right, depth, terms):
            (left, right, scale), arithmetic = found, "exact"
        elif arithmetic == "fp16" and isinstance(terms, int) and terms <= _FEW_TERMS:
            arithmetic = "fp32"
        sums = Product(
            shape,
            position,
            batch=batch,
            rows=rows,
            columns=columns,
            depth=depth,
            left=left,
            right=right,
            arithmetic=arithmetic,
        )
        if scale is None:
            return sums
        return Pointwise(shape, lambda *at: cast(sums[at], FLOAT32) * Rewriter(loops_at(at)).expr(scale))

    if tiled := tiled_product(shape, position, (batch, rows, columns, depth), left, right, node.profile):
        return tiled

    def element(*at: Index) -> Expr:
        values = loops_at(at)

        def step(k: Index, total: Expr) -> list[Expr]:
            rewriter = Rewriter(values | dict(zip(depth, unflatten(k, extents(depth)), strict=True)))
            return [call("multiply_add", rewriter.expr(left), rewriter.expr(right), total)]

        return fold(ix.product(extents(depth)), [const(0, left.dtype)], step)[0]

    return Pointwise(shape, element, stored=True)


def _stored(tensor: Tensor) -> Tensor:
    return Pointwise(tensor.shape, lambda *at: tensor[at], stored=True)


def _looks_up_table_like(x: Tensor, matrix: Tensor, depth: int = 3) -> bool:
    if isinstance(x, Gathered):
        return any(isinstance(table, Constant) and table.shape == matrix.shape[::-1] for table in x.sources)
    is_open = depth > 0 and isinstance(x, Pointwise) and not x.stored
    return is_open and any(_looks_up_table_like(source, matrix, depth - 1) for source in x.sources)


def _column_spans(node: Node, right: Tensor) -> list[range]:
    """If it is a weight, or the transpose of one, that is split by columns: each piece then has a matmul of its own."""
    weight = right.sources[0] if isinstance(right, Pointwise) and right.inverse and right.sources else right
    if right.rank != 2 or not isinstance(weight, Constant) or weight.shape not in (right.shape, right.shape[::-1]):
        return []
    axis, spans = spans_of(weight, node.profile)
    return spans if weight.shape[axis] == right.shape[1] else []


def matmul(node: Node, left: Tensor, right: Tensor, arithmetic: Arithmetic | None = None) -> Tensor:
    """NumPy's matmul."""
    node.require(left.rank > 0 and right.rank > 0, "a scalar cannot be multiplied as a matrix")
    if left.rank == 1:
        result = matmul(node, with_rank(left, 2), right, arithmetic)
        return reshape(result, result.shape[:-1] if right.rank == 1 else (*result.shape[:-2], result.shape[-1]))
    if right.rank == 1:
        result = matmul(node, left, with_rank(right, 2, axis=0), arithmetic)
        return reshape(result, result.shape[:-1])
    node.require(
        node.guards.equal(left.shape[-1], right.shape[-2]), "shapes {} and {} do not multiply", left.shape, right.shape
    )
    if right.rank == 2 and _looks_up_table_like(left, right):  # a kernel of its own can read the matmul's copy
        left = _stored(left)
    if spans := _column_spans(node, right):
        parts = [matmul(node, left, narrow(right, 1, span.start, len(span)), arithmetic) for span in spans]
        return concatenate(parts, left.rank - 1)
    depth = right.shape[-2] if isinstance(right.shape[-2], int) else left.shape[-1]
    outer = broadcast_shape(node, left.shape[:-2], right.shape[:-2])
    left, right = aligned(node, left, (*outer, *left.shape[-2:])), aligned(node, right, (*outer, *right.shape[-2:]))
    *batch, row, column, k = variables((*outer, left.shape[-2], right.shape[-1], depth))
    left_element, right_element = broadcast_read(left, (*batch, row, k)), broadcast_read(right, (*batch, k, column))
    shared = [var for var in batch if var in right_element.free]
    result = product(
        node,
        (*outer, left.shape[-2], right.shape[-1]),
        (*batch, row, column),
        batch=shared,
        rows=[*(var for var in batch if var not in shared), row],
        columns=[column],
        depth=[k],
        left=left_element,
        right=right_element,
        arithmetic=arithmetic or node.precision,
    )
    return as_attention(result, node.profile) if isinstance(result, Product) else result


def quotient(dividend: Expr, divisor: Expr) -> Expr:
    """ONNX's Div: floats are rounded correctly, and integers towards zero."""
    return call("divide_exactly" if dividend.dtype.kind == "f" else "divide", dividend, divisor)
