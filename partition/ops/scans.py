"""Running sums and products, and the operators that keep only some elements, which are counted that way."""

from collections.abc import Callable, Sequence

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.generic.reduction import identity
from onnxruntime_ep_opencl.kernels_cl.generic.scan import Scan, scan_kernel
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    BOOL,
    INT32,
    Buffer,
    Expr,
    Store,
    below,
    cast,
    from_index,
    guarded,
    to_index,
    where,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import unflatten
from onnxruntime_ep_opencl.partition.ir.host_values import host_index
from onnxruntime_ep_opencl.partition.ir.tensor import OpaqueOp, Pointwise, TemplateOp, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Lowered, Node, lowers, resuming

_LONG_ROW, _FEW_ROWS, _STRETCH = 32768, 64, 2048


def _stretches(node: Node, x: Tensor, combine: str) -> tuple[Tensor, Tensor]:
    """The matrix `x` with its rows cut into shorter ones, and what each of those starts from."""
    (rows, length), neutral = x.shape, identity(combine, x.dtype)
    count = ix.as_size(ix.maximum(ix.ceil_div(length, _STRETCH), 1))

    def term(row: Index, part: Index, offset: Index) -> Expr:
        return guarded(below(part * _STRETCH + offset, length), x[row, part * _STRETCH + offset], neutral)

    parts = Pointwise((rows, count, _STRETCH), term)
    totals = algebra.reshape(algebra.reduce(parts, [2], combine), (rows, count))
    starts = _scanned(node, _delayed(totals, 1, combine), 1, combine)
    return algebra.reshape(parts, (rows * count, _STRETCH)), algebra.reshape(starts, (rows * count, 1))


def _delayed(x: Tensor, axis: int, combine: str) -> Tensor:
    def element(*at: Index) -> Expr:
        return guarded(below(0, at[axis]), x[algebra.replaced(at, axis, at[axis] - 1)], identity(combine, x.dtype))

    return Pointwise(x.shape, element)


def _scanned(node: Node, x: Tensor, axis: int, combine: str, starts: Tensor | None = None) -> Tensor:
    across = algebra.replaced(x.shape, axis, 1)

    def position(row: Index, place: Index) -> tuple[Index, ...]:
        return algebra.replaced(unflatten(row, across), axis, place)

    def generate(read: Callable[..., Expr], stores: Callable[..., list[Store]]) -> list[Kernel]:
        scan = Scan(
            ix.product(across),
            x.shape[axis],
            combine,
            lambda row: read(starts, position(row, 0)) if starts else identity(combine, x.dtype),
            lambda row, place: read(x, position(row, place)),
            lambda row, place, total: stores(position(row, place), total),
            interleaved=ix.product(x.shape[axis + 1 :]),
        )
        return [scan_kernel(scan, node.profile)]

    return TemplateOp(x.shape, x.dtype, [x, starts] if starts else [x], generate)


def _is_long(node: Node, x: Tensor, axis: int) -> bool:
    """Whether one work-group for each row would leave most of a GPU idle for long."""
    length = size_hint(x.shape[axis])
    return not node.profile.is_cpu and length > _LONG_ROW and size_hint(x.size) < _FEW_ROWS * length


def running(node: Node, x: Tensor, axis: int, combine: str) -> Tensor:
    if not _is_long(node, x, axis):
        return _scanned(node, x, axis, combine)
    order = [*range(axis), *range(axis + 1, x.rank), axis]
    moved = algebra.transpose(x, order)
    rows = algebra.reshape(moved, (ix.product(moved.shape[:-1]), x.shape[axis]))
    parts, starts = _stretches(node, rows, combine)
    joined = algebra.reshape(_scanned(node, parts, 1, combine, starts), (rows.shape[0], parts.size // rows.shape[0]))
    result = algebra.reshape(algebra.narrow(joined, 1, 0, x.shape[axis]), moved.shape)
    return algebra.transpose(result, [order.index(other) for other in range(x.rank)])


@lowers("CumSum", "CumProd")
def accumulate(node: Node, x: Tensor, along: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = node.axis(node.guards.fixed(host_index(node.value(along))), x.rank)
    combine, length = "add" if node.op_type == "CumSum" else "multiply", x.shape[axis]

    def directed(tensor: Tensor) -> Tensor:
        return algebra.narrow(tensor, axis, length - 1, length, -1) if reverse else tensor

    return directed(running(node, _delayed(directed(x), axis, combine) if exclusive else directed(x), axis, combine))


def _partition(node: Node, flags: Tensor) -> list[Tensor]:
    """For a vector of 0 and 1: the places of the ones in order, followed by the others; and how many ones there are."""
    parts, starts = algebra.with_rank(flags, 2), algebra.full((1, 1), 0, INT32)
    if _is_long(node, flags, 0):
        parts, starts = _stretches(node, parts, "add")
    rows, width = parts.shape

    def generate(read: Callable[..., Expr], buffers: list[Buffer]) -> list[Kernel]:
        def stores(row: Index, offset: Index, seen: Expr) -> list[Store]:
            place = from_index(row * width + offset, INT32)
            unwanted = from_index(parts.size - 1, INT32) - (place - seen)
            return [Store(buffers[0], to_index(where(read(parts, (row, offset)) > 0, seen - 1, unwanted)), place)]

        scan = Scan(
            rows,
            width,
            "add",
            lambda row: read(starts, (row, 0)),
            lambda row, offset: read(parts, (row, offset)),
            stores,
            lambda row, total: [Store(buffers[1], row, total)],
        )
        return [scan_kernel(scan, node.profile)]

    places, totals = OpaqueOp([parts, starts], [([parts.size], INT32), ([rows], INT32)], generate).results
    return [places, algebra.narrow(totals, 0, rows - 1, 1)]


def with_places(
    node: Node, x: Tensor, then: Callable[[Node, Index, Callable[[Index], Index]], Lowered], keep: Sequence[Tensor] = ()
) -> Lowered:
    """Calls `then(node, count, place_of)` once it is known how many elements of the flattened `x` are not zero."""
    if x.size == 0:
        return then(node, 0, lambda number: 0)
    flat = algebra.reshape(x, [x.size])
    places, total = _partition(node, Pointwise(flat.shape, lambda at: cast(cast(flat[at], BOOL), INT32)))

    def finish(node: Node) -> Lowered:
        return then(node, node.size(node.sizes(total)[0]), lambda number: to_index(places[number], x.size))

    return resuming(finish, keep=[places, *keep])


@lowers("NonZero")
def non_zero(node: Node, x: Tensor) -> Lowered:
    shape = x.shape or (1,)

    def coordinates(node: Node, count: Index, place_of: Callable[[Index], Index]) -> Tensor:
        def element(axis: Index, number: Index) -> Expr:
            *others, result = map(from_index, unflatten(place_of(number), shape))
            for other in reversed(range(len(others))):
                result = where(below(axis, other + 1), others[other], result)
            return result

        return Pointwise((len(shape), count), element)

    return with_places(node, x, coordinates)


@lowers("Compress")
def compress(node: Node, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Lowered:
    source = algebra.reshape(x, [x.size]) if axis is None else x
    along = node.axis(axis or 0, source.rank)
    node.require(condition.rank == 1, "the condition {} is not a vector", condition.shape)

    def kept(node: Node, count: Index, place_of: Callable[[Index], Index]) -> Tensor:
        shape = algebra.replaced(source.shape, along, count)
        return Pointwise(shape, lambda *at: source[algebra.replaced(at, along, place_of(at[along]))])

    return with_places(node, algebra.narrow(condition, 0, 0, ix.minimum(condition.size, source.shape[along])), kept)
