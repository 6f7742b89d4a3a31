"""Operators that put elements in order."""

from collections.abc import Callable

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.generic.sort import Sort, sort_kernels
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    BOOL,
    INT32,
    INT64,
    Buffer,
    Expr,
    Store,
    below,
    cast,
    const,
    equal,
    from_index,
    guarded,
    to_index,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten, unflatten
from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.ir.host_values import host_index
from onnxruntime_ep_opencl.partition.ir.tensor import OpaqueOp, Pointwise, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Lowered, Node, lowers
from onnxruntime_ep_opencl.partition.ops.scans import running, with_places
from onnxruntime_ep_opencl.partition.ops.scattering import scattered


def first_in_order(node: Node, x: Tensor, axis: int, kept: Index, descending: bool) -> list[Tensor]:
    """The first `kept` elements along `axis`, and their places. Equal elements stay in order."""
    across, shape = algebra.replaced(x.shape, axis, 1), algebra.replaced(x.shape, axis, kept)

    def generate(read: Callable[..., Expr], buffers: list[Buffer]) -> list[Kernel]:
        def value(row: Index, place: Index) -> Expr:
            return read(x, algebra.replaced(unflatten(row, across), axis, place))

        def stores(row: Index, rank: Index, place: Index) -> list[Store]:
            offset = flatten(algebra.replaced(unflatten(row, across), axis, rank), shape)
            return [Store(buffers[0], offset, value(row, place)), Store(buffers[1], offset, from_index(place))]

        return sort_kernels(Sort(ix.product(across), x.shape[axis], kept, value, descending, stores), node.profile)

    if 0 in shape or 0 in x.shape:
        return [algebra.full(shape, 0, dtype) for dtype in (x.dtype, INT64)]
    return [*OpaqueOp([x], [(shape, x.dtype), (shape, INT64)], generate).results]


@lowers("TopK")
def top_k(
    node: Node, x: Tensor, given: Tensor | None = None, *, k: int = 0, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    axis, kept = node.axis(axis, x.rank), node.size(host_index(node.value(given)) if given else k, "k")
    node.require(node.guards.at_least(x.shape[axis], kept), f"k = {{}} exceeds axis {axis} of {{}}", [kept], x.shape)
    return first_in_order(node, x, axis, kept, bool(largest))


def _picked(vector: Tensor, places: Tensor) -> Tensor:
    return Pointwise(places.shape, lambda at: vector[to_index(places[at], vector.size)])


def _unpicked(node: Node, vector: Tensor, places: Tensor) -> Tensor:
    """The inverse of `_picked`, for a permutation."""
    blank = algebra.full(vector.shape, 0, vector.dtype)
    return scattered(node, blank, places, algebra.with_rank(vector, 2, axis=0), "none")


@lowers("Unique")
def unique(node: Node, x: Tensor, *, axis: int | None = None, sorted: int = 1) -> Lowered:
    declared = node.source.inputs[0]
    if axis is not None and (declared is None or declared.shape is None or len(declared.shape) != 1):
        raise Unsupported("Unique over the slices of a tensor is not implemented")
    length = x.size
    values, places = first_in_order(node, algebra.reshape(x, [length]), 0, length, descending=False)
    is_first = Pointwise(
        [length], lambda at: guarded(below(0, at), ~equal(values[at], values[at - 1]), const(True, BOOL))
    )

    def results(node: Node, count: Index, start_of: Callable[[Index], Index]) -> list[Tensor]:
        starts = Pointwise([count], lambda at: from_index(start_of(at)))
        ends = Pointwise([count], lambda at: guarded(below(at + 1, count), starts[at + 1], from_index(length)))
        counts: Tensor = Pointwise([count], lambda at: ends[at] - starts[at])
        firsts, distinct = _picked(places, starts), _picked(values, starts)
        seen = running(node, Pointwise([length], lambda at: cast(is_first[at], INT32)), 0, "add")
        groups: Tensor = Pointwise([length], lambda at: cast(seen[at], INT64) - 1)
        if not sorted:
            firsts, order = first_in_order(node, firsts, 0, count, descending=False)
            distinct, counts = _picked(distinct, order), _picked(counts, order)
            groups = _picked(_unpicked(node, Pointwise([count], from_index), order), groups)
        return [distinct, firsts, _unpicked(node, groups, places), counts]

    return with_places(node, is_first, results, keep=[values, places])
