"""Operators that give or change a shape, and leave the elements as they are."""

from collections.abc import Sequence

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.host_values import host_sizes
from onnxruntime_ep_opencl.partition.ir.tensor import Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers


@lowers("Identity", moves_data=True)
def identity(node: Node, x: Tensor) -> Tensor:
    return x


@lowers("Shape", moves_data=True)
def shape_of(node: Node, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return host_sizes(x.shape[start:end])


@lowers("Size", moves_data=True)
def size_of(node: Node, x: Tensor) -> Tensor:
    return algebra.reshape(host_sizes([x.size]), ())


@lowers("Reshape", moves_data=True)
def reshape(node: Node, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    asked, assume = node.sizes(shape), node.guards
    misfit = "cannot reshape {} to {}"
    target: list[Index] = []
    inferred = []
    for axis, extent in enumerate(asked):
        if not assume.at_least(extent, 0):
            node.require(assume.equal(extent, -1), misfit, x.shape, asked)
            inferred.append(axis)
            extent = 1
        elif not allowzero and x.shape[axis : axis + 1] != (extent,) and assume.equal(extent, 0):
            node.require(axis < x.rank, misfit, x.shape, asked)
            extent = x.shape[axis]
        target.append(ix.as_size(extent))
    if inferred:
        others = ix.product(target)
        node.require(len(inferred) == 1, misfit, x.shape, asked)
        if assume.at_least(others, 1):
            target[inferred[0]] = ix.as_size(x.size // others)
        else:  # as the CPU provider does it, empty axes cancel
            sizes = [ix.product(n for n in dims if not assume.equal(n, 0)) for dims in (x.shape, target)]
            target[inferred[0]] = ix.as_size(sizes[0] // sizes[1])
    node.require(assume.equal(ix.product(target), x.size), misfit, x.shape, asked)
    return algebra.reshape(x, target)


@lowers("Flatten", moves_data=True)
def flatten(node: Node, x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else node.axis(axis, x.rank)
    return algebra.reshape(x, (ix.product(x.shape[:axis]), ix.product(x.shape[axis:])))


def axes_of(node: Node, given: Tensor | None, attribute: Sequence[int] | None, rank: int) -> list[int]:
    """Axes that are an input in later opsets and an attribute in earlier ones."""
    return [node.axis(axis, rank) for axis in (attribute or () if given is None else node.numbers(given))]


@lowers("Squeeze", moves_data=True)
def squeeze(node: Node, x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] | None = None) -> Tensor:
    dropped = axes_of(node, given, axes, x.rank) or [a for a, n in enumerate(x.shape) if node.guards.equal(n, 1)]
    node.require(
        all(node.guards.equal(x.shape[axis], 1) for axis in dropped), f"cannot squeeze {dropped} of {{}}", x.shape
    )
    x = algebra.aligned(node, x, [1 if axis in dropped else extent for axis, extent in enumerate(x.shape)])
    return algebra.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in dropped])


@lowers("Unsqueeze", moves_data=True)
def unsqueeze(node: Node, x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] = ()) -> Tensor:
    rank = x.rank + (len(axes) if given is None else node.guards.fixed(given.size))
    added, rest = axes_of(node, given, axes, rank), iter(x.shape)
    node.require(len(set(added)) == len(added), f"the axes {added} are not distinct")
    return algebra.reshape(x, [1 if axis in added else next(rest) for axis in range(rank)])


@lowers("Transpose", moves_data=True)
def transpose(node: Node, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    order = list(reversed(range(x.rank)) if perm is None else perm)
    node.require(sorted(order) == list(range(x.rank)), f"{order} is not a permutation of the axes of {{}}", x.shape)
    return algebra.transpose(x, order)


@lowers("Expand", moves_data=True)
def expand(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    target = [node.size(extent) for extent in node.sizes(shape)]
    return algebra.expand(node, x, algebra.broadcast_shape(node, x.shape, target))


@lowers("ConstantOfShape", moves_data=True)
def constant_of_shape(node: Node, shape: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    filler = algebra.scalar(0, np.dtype(np.float32)) if value is None else algebra.scalar(value.item(), value.dtype)
    return algebra.expand(node, filler, [node.size(extent) for extent in node.sizes(shape)])
