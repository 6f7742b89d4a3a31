"""Pooling over windows and over whole images."""

from collections.abc import Callable, Sequence
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.generic.reduction import identity
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT32, INT64, Expr, call, cast, const, from_index, guarded, where
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten
from onnxruntime_ep_opencl.partition.ir.tensor import Pointwise, Position, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.oplib.windows import Window, for_vectors, sliding_window
from onnxruntime_ep_opencl.partition.ops.reductions import exact_mean
from onnxruntime_ep_opencl.partition.ops.scattering import scattered


def _pooled(
    node: Node, x: Tensor, window: Window, combine: str, term: Callable[[Expr], Expr] = lambda value: value
) -> Tensor:
    x, window = for_vectors(node, x, window, identity(combine, x.dtype))
    if not window.is_separable:
        return _in_one_pass(x, window, 2, combine, term, window.is_large)
    for axis in reversed(range(len(window.size))):
        x, term = _in_one_pass(x, window.part([axis]), 2 + axis, combine, term, stored=True), lambda value: value
    return x


def _in_one_pass(
    x: Tensor, window: Window, first: int, combine: str, term: Callable[[Expr], Expr], stored: bool
) -> Tensor:
    """The window slides along the axes of `x` from `first`."""
    neutral, end = identity(combine, x.dtype), first + len(window.size)

    def element(*at: Index) -> Expr:
        def step(tap: Position, total: Expr) -> Expr:
            source = window.source(at[first:end], tap)
            value = guarded(window.inside(source), x[(*at[:first], *source, *at[end:])], neutral)
            return call(combine, total, term(value))

        return window.combined(combine, neutral, step)

    return Pointwise((*x.shape[:first], *window.output, *x.shape[end:]), element, stored=stored)


@lowers("MaxPool")
def max_pool(
    node: Node, x: Tensor, *, kernel_shape: Sequence[int], storage_order: int = 0, **geometry: Any
) -> list[Tensor]:
    window = sliding_window(node, x, kernel_shape, is_pool=True, **geometry)
    result = _pooled(node, x, window, "max")
    if not node.wants(1):
        return [result]
    direction = -1 if storage_order else 1

    def place(*at: Index) -> Expr:
        def step(tap: Position, found: Expr) -> list[Expr]:
            source = window.source(at[2:], tap)
            offset = flatten((*at[:2], *source[::direction]), (*x.shape[:2], *window.input[::direction]))
            is_best = window.inside(source) & ~(window.patch(x, at[:2], at[2:], tap, 0) < result[at])
            return [where((found < 0) & is_best, from_index(offset, INT32), found)]

        return cast(window.over_taps([const(-1, INT32)], step)[0], INT64)

    return [result, Pointwise(result.shape, place)]


def _taps_counted(window: Window, output: Sequence[Index], with_padding: bool) -> Index:
    counts = []
    for axis, start in enumerate(window.source(output, [0] * len(output))):
        before, after = (window.before[axis], window.after[axis]) if with_padding else (0, 0)
        first = ix.maximum(ix.ceil_div(-before - start, window.dilations[axis]), 0)
        last = ix.minimum(ix.ceil_div(window.input[axis] + after - start, window.dilations[axis]), window.size[axis])
        counts.append(ix.maximum(last - first, 0))
    return ix.product(counts)


@lowers("AveragePool")
def average_pool(
    node: Node, x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **geometry: Any
) -> Tensor:
    window = sliding_window(node, x, kernel_shape, is_pool=True, **geometry)
    total = _pooled(node, x, window, "add")

    def element(*at: Index) -> Expr:
        count = ix.maximum(_taps_counted(window, at[2:], bool(count_include_pad)), 1)
        return algebra.quotient(total[at], from_index(count, x.dtype))

    return Pointwise(total.shape, element)


def _raised(value: Expr, p: int) -> Expr:
    size = call("abs", value)
    return size if p == 1 else value * value if p == 2 else call("pow_exactly", size, p)


def _root(total: Tensor, p: int) -> Tensor:
    def element(*at: Index) -> Expr:
        return call("sqrt_exactly", total[at]) if p == 2 else call("pow_exactly", total[at], 1 / p)

    return total if p == 1 else Pointwise(total.shape, element)


@lowers("LpPool")
def lp_pool(node: Node, x: Tensor, *, kernel_shape: Sequence[int], p: int = 2, **geometry: Any) -> Tensor:
    node.require(p > 0, "p must be positive")
    window = sliding_window(node, x, kernel_shape, is_pool=True, **geometry)
    return _root(_pooled(node, x, window, "add", lambda value: _raised(value, p)), p)


@lowers("GlobalAveragePool")
def global_average_pool(node: Node, x: Tensor) -> Tensor:
    return exact_mean(x, range(2, x.rank))


@lowers("GlobalMaxPool")
def global_max_pool(node: Node, x: Tensor) -> Tensor:
    return algebra.reduce(x, range(2, x.rank), "max")


@lowers("GlobalLpPool")
def global_lp_pool(node: Node, x: Tensor, *, p: int = 2) -> Tensor:
    node.require(p > 0, "p must be positive")
    return _root(algebra.reduce(x, range(2, x.rank), "add", lambda value: _raised(value, p)), p)


@lowers("MaxUnpool")
def max_unpool(
    node: Node,
    x: Tensor,
    places: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    rank = len(kernel_shape)
    pads, strides = pads or [0] * 2 * rank, strides or [1] * rank
    fits = x.rank == rank + 2 and len(pads) == 2 * rank and len(strides) == rank
    node.require(fits, "a window of {} does not fit an input of {}", kernel_shape, x.shape)
    node.require_shape(places, x.shape, "the tensor of indices")
    spatial = [(x.shape[2 + n] - 1) * strides[n] + kernel_shape[n] - pads[n] - pads[rank + n] for n in range(rank)]
    shape = [node.size(extent) for extent in (node.sizes(output_shape) if output_shape else (*x.shape[:2], *spatial))]
    size = ix.product(shape)
    flat = algebra.reshape(places, [x.size])
    offsets = Pointwise(flat.shape, lambda at: from_index(node.index_into(flat[at], size, x.size)))
    updates = algebra.reshape(x, (x.size, 1))
    return scattered(node, algebra.full(shape, 0, x.dtype), offsets, updates, "none")
