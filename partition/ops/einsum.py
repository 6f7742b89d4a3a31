"""Einsum, as one matrix product after another."""

from collections.abc import Container, Sequence

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.tensor import Pointwise, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.ops.reductions import reduced, without

type _Labelled = tuple[Tensor, list[str]]


def _labels(term: str, rank: int) -> list[str]:
    """The axes under an ellipsis are numbered from the last, as they broadcast."""
    head, ellipsis, tail = term.partition("...")
    hidden = rank - len(head) - len(tail) if ellipsis else 0
    return [*head, *(f".{number}" for number in reversed(range(hidden))), *tail]


def _diagonal(node: Node, x: Tensor, labels: list[str]) -> _Labelled:
    extents = dict(zip(labels, x.shape, strict=True))
    if len(extents) == len(labels):
        return x, labels
    node.require_shape(x, [extents[label] for label in labels], "an operand with a repeated label")
    distinct = list(extents)
    return Pointwise(list(extents.values()), lambda *at: x[[at[distinct.index(label)] for label in labels]]), distinct


def _summed(operand: _Labelled, needed: Container[str]) -> _Labelled:
    x, labels = operand
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return without(reduced("ReduceSum", x, axes), axes) if axes else x, [label for label in labels if label in needed]


def _arranged(operand: _Labelled, *groups: Sequence[str]) -> tuple[Tensor, list[Sequence[Index]]]:
    """The operand with its axes in the order of `groups`, and the shape of each group."""
    x, labels = operand
    moved = algebra.transpose(x, [labels.index(label) for group in groups for label in group])
    return moved, [[x.shape[labels.index(label)] for label in group] for group in groups]


def _contracted(node: Node, first: _Labelled, second: _Labelled, needed: set[str]) -> _Labelled:
    first, second = _summed(first, needed | {*second[1]}), _summed(second, needed | {*first[1]})
    shared = [label for label in first[1] if label in second[1]]
    batch, depth = [label for label in shared if label in needed], [label for label in shared if label not in needed]
    rows, columns = ([label for label in labels if label not in shared] for _, labels in (first, second))
    left, (left_batch, row_shape, left_depth) = _arranged(first, batch, rows, depth)
    right, (right_batch, right_depth, column_shape) = _arranged(second, batch, depth, columns)
    inner = algebra.broadcast_shape(node, left_depth, right_depth)
    left = algebra.expand(node, left, (*left_batch, *row_shape, *inner))
    right = algebra.expand(node, right, (*right_batch, *inner, *column_shape))
    left = algebra.reshape(left, (*left_batch, ix.product(row_shape), ix.product(inner)))
    right = algebra.reshape(right, (*right_batch, ix.product(inner), ix.product(column_shape)))
    result = algebra.matmul(node, left, right) if depth else algebra.pointwise(node, lambda a, b: a * b, left, right)
    return algebra.reshape(result, (*result.shape[:-2], *row_shape, *column_shape)), [*batch, *rows, *columns]


@lowers("Einsum")
def einsum(node: Node, *tensors: Tensor, equation: str) -> Tensor:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    node.require(len(terms) == len(tensors), "the equation does not have one term for each input")
    labels = [_labels(term, x.rank) for term, x in zip(terms, tensors, strict=True)]
    for names, x in zip(labels, tensors, strict=True):
        node.require(len(names) == x.rank and "." not in names, "the equation does not fit an input of {}", x.shape)
    every = [label for names in labels for label in names]
    if not arrow:
        wanted = "..." + "".join(sorted(label for label in every if len(label) == 1 and every.count(label) == 1))
    result = _labels(wanted, len(wanted) - 3 + len({label for label in every if len(label) > 1}))
    node.require(len({*result} & {*every}) == len(result), "the equation's result repeats or invents a label")
    so_far, *others = (_diagonal(node, x, names) for x, names in zip(tensors, labels, strict=True))
    for number, operand in enumerate(others, 1):
        so_far = _contracted(
            node, so_far, operand, {*result, *(name for _, names in others[number:] for name in names)}
        )
    return _arranged(_summed(so_far, result), result)[0]
