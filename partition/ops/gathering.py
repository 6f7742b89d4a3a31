"""Operators that read at places that the data names, one element at a time."""

from collections.abc import Sequence

from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    INT64,
    Expr,
    cast,
    equal,
    from_index,
    guarded,
    to_index,
    where,
    within,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.host_values import host_index
from onnxruntime_ep_opencl.partition.ir.tensor import Pointwise, Position, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers

_LATEST_START = 2**31 - 1


def element_places(node: Node, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The indices of GatherElements or ScatterElements, checked and not negative."""
    fits = indices.rank == x.rank and all(
        other == axis or node.guards.at_least(x.shape[other], indices.shape[other]) for other in range(x.rank)
    )
    node.require(fits, "indices of {} do not fit an input of {}", indices.shape, x.shape)
    return Pointwise(indices.shape, lambda *at: from_index(node.index_into(indices[at], x.shape[axis], indices.size)))


def places_named(node: Node, indices: Tensor, at: Sequence[Index], extents: Sequence[Index]) -> Position:
    """The position in `extents` that the last axis of `indices` spells."""
    return tuple(node.index_into(indices[(*at, n)], extent, indices.size) for n, extent in enumerate(extents))


@lowers("GatherElements", moves_data=True)
def gather_elements(node: Node, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = node.axis(axis, x.rank)
    places = element_places(node, x, indices, axis)
    return Pointwise(indices.shape, lambda *at: x[algebra.replaced(at, axis, to_index(places[at], x.shape[axis]))])


@lowers("GatherND", moves_data=True)
def gather_nd(node: Node, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    misfit = "indices of {} do not fit an input of {}"
    node.require(0 <= batch_dims < indices.rank, misfit, indices.shape, x.shape)
    end, outer = batch_dims + node.guards.fixed(indices.shape[-1]), indices.rank - 1
    fits = end <= x.rank and all(map(node.guards.equal, x.shape[:batch_dims], indices.shape))
    node.require(fits, misfit, indices.shape, x.shape)

    def element(*at: Index) -> Expr:
        return x[(*at[:batch_dims], *places_named(node, indices, at[:outer], x.shape[batch_dims:end]), *at[outer:])]

    return Pointwise((*indices.shape[:-1], *x.shape[end:]), element)


@lowers("OneHot")
def one_hot(node: Node, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    axis, classes = node.axis(axis, indices.rank + 1), node.size(host_index(cast(node.value(depth), INT64)))
    node.require_shape(values, [2], "the tensor of values")

    def element(*at: Index) -> Expr:
        wanted = cast(indices[(*at[:axis], *at[axis + 1 :])], INT64)
        is_hot = equal(wanted, from_index(at[axis])) | equal(wanted, from_index(at[axis] - classes))
        return where(is_hot, values[1], values[0])

    return Pointwise((*indices.shape[:axis], classes, *indices.shape[axis:]), element)


@lowers("ReverseSequence", moves_data=True)
def reverse_sequence(node: Node, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    node.require(x.rank > 1 and {batch_axis, time_axis} == {0, 1}, "{} has no such batch and time axes", x.shape)
    node.require_shape(lengths, [x.shape[batch_axis]], "sequence_lens")
    steps = x.shape[time_axis]

    def element(*at: Index) -> Expr:
        length = node.checked(lengths[at[batch_axis]], steps + 1, "a sequence length is out of range")
        time = from_index(at[time_axis])
        return x[algebra.replaced(at, time_axis, to_index(where(time < length, length - 1 - time, time), steps))]

    return Pointwise(x.shape, element)


@lowers("TensorScatter", moves_data=True)
def tensor_scatter(
    node: Node, cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    axis = node.axis(axis, cache.rank)
    fits = axis > 0 and update.rank == cache.rank and node.guards.at_least(cache.shape[axis], update.shape[axis])
    node.require(fits, "an update of {} does not fit a cache of {}", update.shape, cache.shape)
    room, length = cache.shape[axis], update.shape[axis]
    node.require_shape(update, algebra.replaced(cache.shape, axis, length), "the update")
    node.require_shape(starts, cache.shape[:1], "write_indices")

    def element(*at: Index) -> Expr:
        limit = _LATEST_START if mode == "circular" else room - length + 1
        offset = at[axis] - (to_index(node.checked(starts[at[0]], limit), limit) if starts else 0)
        offset = offset % room if mode == "circular" else offset
        return guarded(within(offset, length), update[algebra.replaced(at, axis, offset)], cache[at])

    return Pointwise(cache.shape, element)
