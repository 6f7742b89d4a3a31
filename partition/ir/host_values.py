"""Shape arithmetic: small tensors that the host computes, as expressions of the sizes and values it knows."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    FALSE,
    INT32,
    INT64,
    TRUE,
    Expr,
    Rewriter,
    bitcast,
    cast,
    computed_as,
    from_index,
    rebuilt,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, HostTensor, Pointwise, Position, Tensor

_INDEX_FUNCTIONS: dict[str, Callable[..., Index]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "min": ix.minimum,
    "max": ix.maximum,
}
_FOLDED_READS = 4096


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


def simplified(value: Expr) -> Expr:
    """Moves integer arithmetic into indices, where it cancels and where bounds can settle comparisons."""
    if value.op not in ("call", "where", "cast", "check"):
        return value
    value = rebuilt(value, [simplified(arg) for arg in value.args])
    if value.op != "call":
        return value
    indices: list[Any] = [_as_index(arg) for arg in value.args]
    if any(index is None for index in indices):
        return value
    if value.attr in _INDEX_FUNCTIONS:
        return from_index(_INDEX_FUNCTIONS[value.attr](*indices), value.dtype)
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


def host_tensor(shape: Sequence[Index], dtype: np.dtype, elements: Sequence[Expr]) -> Tensor:
    if all(element.op == "const" for element in elements):
        return Constant.of(np.array([element.attr for element in elements], dtype).reshape(shape))  # type: ignore[arg-type]
    return HostTensor(shape, dtype, elements)


def opaque(number: int) -> Index:
    """A number, not negative, that kernels take as an argument: those that differ only in it are built once."""
    return ix.operation("max", number, 0)


def host_sizes(sizes: Sequence[Index]) -> Tensor:
    return host_tensor([len(sizes)], INT64, [from_index(size) for size in sizes])


def elements_of(tensor: Tensor, given: Callable[[Tensor], Tensor | None]) -> list[Expr] | None:
    """The elements as host expressions, if there are such. `given` has the values of what is not computed."""
    done: dict[tuple[Tensor, Position], Expr] = {}

    def element(source: Tensor, position: Position) -> Expr:
        if (source, position) not in done:
            if len(done) > _FOLDED_READS:
                raise NotOnHost(source)
            done[source, position] = compute(given(source) or source, position)
        return done[source, position]

    def compute(source: Tensor, position: Position) -> Expr:
        if isinstance(source, HostTensor):
            return source.pick(position)
        if isinstance(source, Pointwise) and source.is_small:
            value = simplified(Rewriter(dict(zip(source.vars, position, strict=True)), element).expr(source.body))
        else:
            value = source[position]
        if value.free:
            raise NotOnHost(source)
        return value

    try:
        return [element(tensor, position) for position in positions(tensor.shape)]
    except NotOnHost:
        return None


def folded(tensor: Tensor) -> Tensor:
    """`tensor` computed now, if it is small and depends on nothing but sizes and small constants."""
    if not (isinstance(tensor, Pointwise) and tensor.is_small and _is_foldable(tensor, depth=4)):
        return tensor
    elements = elements_of(tensor, lambda source: None)
    return tensor if elements is None else host_tensor(tensor.shape, tensor.dtype, elements)


def _is_foldable(tensor: Tensor, depth: int) -> bool:
    if isinstance(tensor, Pointwise):
        return tensor.is_small and depth > 0 and all(_is_foldable(source, depth - 1) for source in tensor.sources)
    return isinstance(tensor, HostTensor | Constant) and tensor.is_small


def as_integers(array: np.ndarray) -> list[int]:
    """Values as they are bound to symbols: floats by their bits."""
    if array.dtype.kind == "f":
        array = array.astype(computed_as(array.dtype))
        array = array.view(f"i{array.itemsize}")
    return array.astype(np.int64).ravel().tolist()


def from_integer(symbol: ix.Symbol, dtype: np.dtype) -> Expr:
    """The inverse of `as_integers`."""
    if dtype.kind == "f":
        return bitcast(from_index(symbol, np.dtype(f"i{dtype.itemsize}")), dtype)
    return from_index(symbol, dtype)
