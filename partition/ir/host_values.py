"""Shape arithmetic: small tensors that the host computes, as expressions of the sizes and values it knows."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    FALSE,
    INT32,
    INT64,
    TRUE,
    Expr,
    HostRewriter,
    bitcast,
    cast,
    computed_as,
    from_index,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.guards import ShapeGuards
from onnxruntime_ep_opencl.partition.ir.inliner import Inliner
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, HostTensor, Pointwise, Position, Read, Tensor, is_larger

_INDEX_FUNCTIONS: dict[str, Callable[..., Index]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "min": ix.minimum,
    "max": ix.maximum,
}
_FOLDED_READS = 4096
_MOST_NODES = 64
_MOST_TERMS, _HIGHEST_DEGREE = 32, 8
_SMALL_FACTOR, _LOW_DEGREE = 2**16, 2


class NotOnHost(Exception):
    """The value of `tensor` is needed to go on, and only the device can compute it."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.tensor = tensor


def positions(shape: Sequence[Index]) -> Iterator[Position]:
    return itertools.product(*(range(operator.index(extent)) for extent in shape))  # type: ignore[arg-type]


def _as_index(value: Expr) -> Index | None:
    if value.dtype not in (INT32, INT64):
        return None
    if value.op == "cast":
        return _as_index(value.args[0])
    return int(value.attr) if value.op == "const" else value.args[0] if value.op == "index" else None


def host_index(value: Expr) -> Index:
    """A host expression of an integer type as an index."""
    index = _as_index(cast(value, INT64))
    return ix.Value(value, None) if index is None else index


def _is_modest(index: Index) -> bool:
    """Products of sums multiply out, so a chain of them would grow without bound."""
    terms = ix.terms_of(index)
    return len(terms) <= _MOST_TERMS and all(len(key) <= _HIGHEST_DEGREE for key in terms)


def _fits(index: Index, dtype: np.dtype, guards: ShapeGuards) -> bool:
    """Indices never wrap, and integers do. Plain arithmetic on dimensions stays far inside 64 bits."""
    is_plain = all(
        abs(count) <= _SMALL_FACTOR and len(key) <= _LOW_DEGREE and all(map(_is_dimension, key))
        for key, count in ix.terms_of(index).items()
    )
    if is_plain and dtype == INT64:
        return True
    return guards.at_least(np.iinfo(dtype).max, index) and guards.at_least(index, np.iinfo(dtype).min)


def _is_dimension(atom: ix.Atom) -> bool:
    return (isinstance(atom, ix.Symbol) and not atom.signed) or (isinstance(atom, ix.Op) and atom.kind == "size")


def simplified(value: Expr) -> Expr:
    """Moves integer arithmetic into indices, where it cancels and where bounds can settle comparisons."""
    if value.op != "call":
        return value
    indices: list[Any] = [_as_index(arg) for arg in value.args]
    if any(index is None for index in indices):
        return value
    if value.attr in _INDEX_FUNCTIONS:
        index = _INDEX_FUNCTIONS[value.attr](*indices)
        return from_index(index, value.dtype) if _is_modest(index) else value
    if value.attr in ("divide", "fmod") and all(map(ix.never_negative, indices)):
        return from_index(indices[0] // indices[1] if value.attr == "divide" else indices[0] % indices[1], value.dtype)
    if value.attr in ("equal", "less", "less_equal"):
        left, right = indices
        if left == right:
            return FALSE if value.attr == "less" else TRUE
        if ix.always_below(left, right):
            return FALSE if value.attr == "equal" else TRUE
        if ix.always_below(right, left) or (value.attr == "less" and ix.never_negative(left - right)):
            return FALSE
    return value


class _Simplifier(HostRewriter):
    def __init__(self, guards: ShapeGuards, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._guards = guards

    def _new_expr(self, expr: Expr) -> Expr:
        plain = super()._new_expr(expr)
        if expr.op not in ("call", "cast"):
            return plain
        value = simplified(plain)
        if value.free or value.op == "const" or (index := _as_index(value)) is None:
            return value
        if _fits(index, value.dtype, self._guards):
            return value
        return bitcast(plain, plain.dtype)  # which is not an index


def _sealed(value: Expr) -> Expr:
    """The same value as one number, which the host computes once. Its readers no longer copy its expression."""
    bits = bitcast(value, np.dtype(f"i{value.dtype.itemsize}")) if value.dtype.kind == "f" else value
    return from_integer(ix.Value(cast(bits, INT64), None), value.dtype)


def host_tensor(shape: Sequence[Index], dtype: np.dtype, elements: Sequence[Expr]) -> Tensor:
    if all(element.op == "const" for element in elements):
        return Constant.of(np.array([element.attr for element in elements], dtype).reshape(shape))  # type: ignore[arg-type]
    return HostTensor(shape, dtype, elements)


def opaque(number: int) -> Index:
    """A number, not negative, that kernels take as an argument: those that differ only in it are built once."""
    return ix.operation("max", number, 0)


def host_sizes(sizes: Sequence[Index]) -> Tensor:
    return host_tensor([len(sizes)], INT64, [from_index(size) for size in sizes])


class HostElements:
    """Computes the elements of small tensors as host expressions, and remembers them."""

    def __init__(self, guards: ShapeGuards) -> None:
        self._guards = guards
        self._done: dict[Read, Expr] = {}
        self._on_device: set[Read] = set()

    def resumed(self, guards: ShapeGuards) -> HostElements:
        """For after a read-back, when more may be known."""
        later = HostElements(guards)
        later._done = dict(self._done)
        return later

    def of(self, tensor: Tensor, given: Callable[[Tensor], Tensor | None]) -> list[Expr] | None:
        """None if the device must compute them. `given` has the values of what is not computed."""
        most, begun = len(self._done) + _FOLDED_READS, set[Read]()

        def element(source: Tensor, position: Position) -> Expr:
            if (source, position) in self._on_device or len(self._done) > most:
                raise NotOnHost(source)
            begun.add((source, position))
            source = given(source) or source
            if isinstance(source, HostTensor):
                return source.pick(position)
            value = (
                read.body(source, position) if isinstance(source, Pointwise) and source.is_small else source[position]
            )
            if value.free:
                raise NotOnHost(source)
            return _sealed(value) if is_larger(value, _MOST_NODES) else value

        read = Inliner(element, partial(_Simplifier, self._guards), self._done)
        try:
            return [read(tensor, position) for position in positions(tensor.shape)]
        except NotOnHost:
            self._on_device.update(each for each in begun if each not in self._done)
            return None


def folded(tensor: Tensor, guards: ShapeGuards) -> Tensor:
    """`tensor` computed now, if it is small and depends on nothing but sizes and small constants."""
    if not (isinstance(tensor, Pointwise) and tensor.is_small and _is_foldable(tensor, depth=4)):
        return tensor
    elements = HostElements(guards).of(tensor, lambda source: None)
    return tensor if elements is None else host_tensor(tensor.shape, tensor.dtype, elements)


def _is_foldable(tensor: Tensor, depth: int) -> bool:
    if isinstance(tensor, Pointwise):
        return tensor.is_small and depth > 0 and all(_is_foldable(source, depth - 1) for source in tensor.sources)
    return isinstance(tensor, HostTensor | Constant) and tensor.is_small


def as_integers(array: np.ndarray) -> list[int]:
    """Values as they are bound to symbols: floats by their bits."""
    if computed_as(array.dtype).kind == "f":
        array = array.astype(computed_as(array.dtype))
        array = array.view(f"i{array.itemsize}")
    return array.astype(np.int64).ravel().tolist()


def from_integer(symbol: ix.Atom, dtype: np.dtype) -> Expr:
    """The inverse of `as_integers`."""
    if dtype.kind == "f":
        return bitcast(from_index(symbol, np.dtype(f"i{dtype.itemsize}")), dtype)
    return from_index(symbol, dtype)
