"""Operators that write into a copy of a tensor at places that the data names."""

from collections.abc import Callable

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.generic.scatter import Scatter, scatter_kernels
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import BOOL, Buffer, Expr, from_index, to_index
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten, unflatten
from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.ir.tensor import OpaqueOp, Pointwise, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.ops.gathering import element_places, places_named

_COMBINE = {"none": None, "add": "add", "mul": "multiply", "max": "max", "min": "min"}
type _Read = Callable[..., Expr]


def _combining_function(x: Tensor, reduction: str) -> str | None:
    if reduction not in _COMBINE:
        raise Unsupported(f"the reduction {reduction!r} is not implemented")
    if x.dtype == BOOL and reduction in ("add", "mul"):
        return "or" if reduction == "add" else "and"
    return _COMBINE[reduction]


def scattered(node: Node, x: Tensor, rows: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """`x`, seen as a matrix as wide as `updates`, with row `rows[n]` updated by `updates[n]`. `rows` are in range."""
    combine, (turns, width) = _combining_function(x, reduction), updates.shape

    def generate(read: _Read, buffers: list[Buffer]) -> list[Kernel]:
        def update(turn: Index, line: Index) -> tuple[Index, Index, Expr]:
            row = to_index(read(rows, [turn]), x.size)
            return row, row * width + line, read(updates, (turn, line))

        return scatter_kernels(Scatter(buffers[0], turns, width, update, combine, is_by_rows=True), node.profile)

    return x if updates.size == 0 else OpaqueOp([rows, updates], [x], generate).results[0]


@lowers("ScatterND")
def scatter_nd(node: Node, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    _combining_function(x, reduction)
    node.require(indices.rank > 0, "the indices are a scalar")
    depth, outer = node.guards.fixed(indices.shape[-1]), indices.shape[:-1]
    node.require(depth <= x.rank, "indices of {} do not fit an input of {}", indices.shape, x.shape)
    node.require_shape(updates, (*outer, *x.shape[depth:]), "the tensor of updates")
    indexed, count = x.shape[:depth], ix.product(outer)
    rows = Pointwise(outer, lambda *at: from_index(flatten(places_named(node, indices, at, indexed), indexed)))
    matrix = algebra.reshape(
        algebra.expand(node, updates, (*outer, *x.shape[depth:])), (count, ix.product(x.shape[depth:]))
    )
    return scattered(node, x, algebra.reshape(rows, [count]), matrix, reduction)


@lowers("ScatterElements", "Scatter")
def scatter_elements(
    node: Node, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    combine, axis = _combining_function(x, reduction), node.axis(axis, x.rank)
    node.require_shape(updates, indices.shape, "the tensor of updates")
    places, across = element_places(node, x, indices, axis), algebra.replaced(indices.shape, axis, 1)

    def generate(read: _Read, buffers: list[Buffer]) -> list[Kernel]:
        def update(turn: Index, line: Index) -> tuple[Index, Index, Expr]:
            at = algebra.replaced(unflatten(line, across), axis, turn)
            place = to_index(read(places, at), x.shape[axis])
            return place, flatten(algebra.replaced(at, axis, place), x.shape), read(updates, at)

        turns, lines, is_last = indices.shape[axis], ix.product(across), ix.product(across[axis:]) == 1
        scatter = Scatter(buffers[0], turns, lines, update, combine, is_by_rows=False, has_dense_turns=is_last)
        return scatter_kernels(scatter, node.profile)

    return x if indices.size == 0 else OpaqueOp([places, updates], [x], generate).results[0]
