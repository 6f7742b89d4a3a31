"""What lowerings build: tensors described by how each element is computed. Nothing here is stored or run yet."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    FLOAT32,
    INT32,
    Arithmetic,
    Buffer,
    Expr,
    Rewriter,
    below,
    computed_as,
    const,
    walk,
    where,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten, unflatten
from onnxruntime_ep_opencl.kernels_cl.specs.attention import Attention

type Position = tuple[Index, ...]
type Shape = tuple[Index, ...]
type Read = tuple[Tensor, Position]
SMALL = 64
"""Tensors of at most so many elements can be computed while planning."""
_LARGEST_FORMULA = 256
_serials = itertools.count()


def variables(shape: Sequence[Index]) -> Position:
    return tuple(0 if extent == 1 else ix.Var(extent) for extent in shape)


def extents(position: Sequence[Index]) -> Shape:
    return tuple(var.extent if isinstance(var, ix.Var) else 1 for var in position)


def bound(*pairs: tuple[Sequence[Index], Index]) -> dict[Index, Index]:
    """The value of each variable, given for each run of variables their flattened position."""
    return {var: at for loops, flat in pairs for var, at in zip(loops, unflatten(flat, extents(loops)), strict=True)}


class Tensor:
    """`tensor[position]` is the expression for one element. float16 values have the type float32."""

    is_half = False
    """Whether it may be stored as float16 whoever reads it, because the model has it in that type."""
    halved: Sequence[Tensor] = ()
    """The sources that it may take rounded to float16, as a product takes its operands."""
    read_once: Sequence[Tensor] = ()
    """The operands of which it reads each element only once."""

    def __init__(self, shape: Sequence[Index], dtype: np.dtype) -> None:
        self.shape: Shape = tuple(map(ix.as_size, shape))
        self.dtype = computed_as(dtype)
        self.serial: float = next(_serials)
        self.node: str | None = None
        """The node that it was made for."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> Index:
        return ix.product(self.shape)

    @property
    def is_small(self) -> bool:
        return all(isinstance(extent, int) for extent in self.shape) and ix.static(self.size) <= SMALL

    def __getitem__(self, position: Index | Sequence[Index]) -> Expr:
        coordinates = (position,) if isinstance(position, (int, ix.Poly)) else tuple(position)
        if len(coordinates) != self.rank:
            raise IndexError(f"{len(coordinates)} indices for a tensor of rank {self.rank}")
        return self._element(tuple(0 if n == 1 else at for at, n in zip(coordinates, self.shape, strict=True)))

    def _element(self, position: Position) -> Expr:
        return Expr("read", self.dtype, position, self)

    def expressions(self) -> Sequence[Expr]:
        return ()

    @cached_property
    def reads(self) -> list[Read]:
        return reads_in(*self.expressions())

    @cached_property
    def sources(self) -> list[Tensor]:
        return list(dict.fromkeys(source for source, _ in self.reads))


def reads_in(*expressions: Expr) -> list[Read]:
    return list(dict.fromkeys((node.attr, node.args) for node in walk(*expressions) if node.op == "read"))


def is_larger(expr: Expr, nodes: int) -> bool:
    return next(itertools.islice(walk(expr), nodes, None), None) is not None


class Input(Tensor):
    def __init__(self, number: int, shape: Sequence[Index], stored_type: np.dtype) -> None:
        super().__init__(shape, stored_type)
        self.number, self.stored_type = number, stored_type


class Constant(Tensor):
    """A weight. Constants with equal keys have equal values, and share device memory between plans."""

    shape: tuple[int, ...]

    def __init__(
        self,
        key: Hashable,
        shape: Sequence[int],
        stored_type: np.dtype,
        fetch: Callable[[], np.ndarray],
        order: Sequence[int] | None = None,
    ) -> None:
        super().__init__(shape, stored_type)
        self.key, self.stored_type, self.fetch = key, stored_type, fetch
        self.order = tuple(range(self.rank) if order is None else order)
        """The axes as they lie in device memory, slowest first."""

    @classmethod
    def of(cls, array: np.ndarray) -> Constant:
        return cls((array.dtype, array.shape, array.tobytes()), array.shape, array.dtype, lambda: array)

    def in_order(self, order: Sequence[int]) -> Constant:
        return Constant(self.key, self.shape, self.stored_type, self.fetch, order)

    def transformed(
        self,
        name: Hashable,
        shape: Sequence[int],
        change: Callable[[np.ndarray], np.ndarray],
        stored_type: np.dtype | None = None,
    ) -> Constant:
        """A weight that the host derives from this one, once. `name` tells one change from another."""
        return Constant((self.key, name), shape, stored_type or self.stored_type, lambda: change(self.fetch()))

    @cached_property
    def largest_magnitude(self) -> float:
        """NaN if any value is."""
        values = self.fetch()
        return max(float(values.max()), -float(values.min()))

    @cached_property
    def _values(self) -> np.ndarray:
        return self.fetch()

    def _element(self, position: Position) -> Expr:
        fixed = tuple(at for at, n in zip(position, self.shape, strict=True) if isinstance(at, int) and 0 <= at < n)
        if len(fixed) == self.rank and self.is_small:
            return const(self._values[fixed], self.dtype)
        return super()._element(position)


class _Data(Constant):
    @property
    def is_small(self) -> bool:
        return False


def as_data(tensor: Tensor) -> Tensor:
    """A small constant is compiled in. This one is read from memory, so layers that differ in it share a kernel."""
    if isinstance(tensor, Constant) and tensor.is_small:
        return _Data(tensor.key, tensor.shape, tensor.stored_type, tensor.fetch, tensor.order)
    return tensor


def picked(choices: Sequence[Expr], place: Index) -> Expr:
    value = choices[-1]
    for number in reversed(range(len(choices) - 1)):
        value = where(below(place, number + 1), choices[number], value)
    return value


class HostTensor(Tensor):
    """A small tensor that the host can compute from the sizes and values it knows."""

    def __init__(self, shape: Sequence[Index], dtype: np.dtype, elements: Sequence[Expr]) -> None:
        super().__init__(shape, dtype)
        self.elements = list(elements)

    def pick(self, position: Position) -> Expr:
        return picked(self.elements or [const(0, self.dtype)], flatten(position, self.shape))

    def _element(self, position: Position) -> Expr:
        return self.pick(position) if all(isinstance(at, int) for at in position) else super()._element(position)


class Pointwise(Tensor):
    """Each element is `element(*position)`.

    `inverse` is for a view that reads every element of one tensor once: it maps that tensor's positions to these.
    `order` asks for a layout, slowest axis first, and `stored` for a buffer even where inlining looks cheaper.
    """

    def __init__(
        self,
        shape: Sequence[Index],
        element: Callable[..., Expr],
        *,
        inverse: Callable[[Position], Position] | None = None,
        order: Sequence[int] | None = None,
        stored: bool = False,
    ) -> None:
        self.vars = variables([ix.as_size(extent) for extent in shape])
        self.body = element(*self.vars)
        super().__init__(extents(self.vars), self.body.dtype)
        self.inverse, self.order, self.stored = inverse, order, stored

    def expressions(self) -> Sequence[Expr]:
        return (self.body,)


class Formula(Pointwise):
    """A pointwise tensor that every reader computes for itself, because what it reads is smaller than what it gives."""

    @cached_property
    def is_open(self) -> bool:
        """False where formulas of formulas have grown too large. It is then an ordinary pointwise tensor."""
        return not is_larger(self.body, _LARGEST_FORMULA)

    def _element(self, position: Position) -> Expr:
        if not self.is_open:
            return super()._element(position)
        return Rewriter(dict(zip(self.vars, position, strict=True))).expr(self.body)


class Narrowed(Pointwise):
    """`length` elements of `source` along `axis`, from `start`."""

    def __init__(self, source: Tensor, axis: int, start: Index, length: Index) -> None:
        shape = (*source.shape[:axis], length, *source.shape[axis + 1 :])
        super().__init__(shape, lambda *at: source[(*at[:axis], at[axis] + start, *at[axis + 1 :])])
        self.source, self.axis, self.start = source, axis, start

    def redefine(self, body: Expr) -> None:
        """Give the same elements by other means."""
        self.body = body
        for outdated in ("reads", "sources", "work"):
            vars(self).pop(outdated, None)


class Repeated(Pointwise):
    """Each element of `source`, `factor` times in a row along `axis`."""

    def __init__(self, source: Tensor, axis: int, factor: int) -> None:
        shape = (*source.shape[:axis], source.shape[axis] * factor, *source.shape[axis + 1 :])
        super().__init__(shape, lambda *at: source[(*at[:axis], at[axis] // factor, *at[axis + 1 :])])
        self.source, self.axis, self.factor = source, axis, factor


class Gathered(Pointwise):
    """A pointwise tensor that remembers that it reads its other source at `indices` along `axis`."""

    def __init__(self, shape: Sequence[Index], element: Callable[..., Expr], indices: Tensor, axis: int) -> None:
        super().__init__(shape, element)
        self.indices, self.axis = indices, axis


class Concatenation(Pointwise):
    """A pointwise tensor that remembers that it is `parts` side by side."""

    def __init__(self, parts: Sequence[Tensor], axis: int, element: Callable[..., Expr]) -> None:
        shape = parts[0].shape
        super().__init__((*shape[:axis], ix.total(part.shape[axis] for part in parts), *shape[axis + 1 :]), element)
        self.parts, self.axis = list(parts), axis


class Softmax(Pointwise):
    """A pointwise tensor that remembers that it is the softmax of `scores`."""

    def __init__(self, scores: Tensor, axes: Sequence[int], element: Callable[..., Expr]) -> None:
        super().__init__(scores.shape, element)
        self.scores, self.axes = scores, tuple(axes)


class RootMeanSquareNormed(Pointwise):
    """Remembers its parts, so that a product which reads whole rows anyway can do the normalising."""

    x: Tensor
    gain: Tensor
    epsilon: float


class TensorSequence(Tensor):
    """Stands for an ONNX sequence. Nothing reads it: operators on sequences hand out parts of its `sources`."""

    def __init__(self, sources: Sequence[Tensor]) -> None:
        super().__init__((), FLOAT32)
        self.sources = list(sources)


class Reduction(Tensor):
    """Combines `term(*position)` over `axes` of `shape`; those axes are kept with extent 1."""

    def __init__(self, shape: Sequence[Index], axes: Sequence[int], combine: str, term: Callable[..., Expr]) -> None:
        self.vars = variables([ix.as_size(extent) for extent in shape])
        self.body, self.axes, self.combine = term(*self.vars), tuple(axes), combine
        super().__init__([1 if axis in axes else n for axis, n in enumerate(extents(self.vars))], self.body.dtype)

    def expressions(self) -> Sequence[Expr]:
        return (self.body,)


class Product(Tensor):
    """The element at `position` is the sum of `left * right` over the `depth` variables.

    `left` may depend on the `batch`, `rows` and `depth` variables, and `right` on `batch`, `columns` and `depth`.
    Results are stored with the columns fastest, and `left` is quickest when its last depth variable is dense.
    """

    def __init__(
        self,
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
    ) -> None:
        super().__init__(shape, INT32 if arithmetic == "exact" else FLOAT32)
        self.position = tuple(position)
        self.batch, self.rows, self.columns, self.depth = tuple(batch), tuple(rows), tuple(columns), tuple(depth)
        self.left, self.right, self.arithmetic = left, right, arithmetic

    def expressions(self) -> Sequence[Expr]:
        return self.left, self.right


class OpaqueOp(Tensor):
    """Kernels of its own, for what is neither pointwise, a reduction nor a product. Its `results` are the tensors.

    `generate(read, buffers)` returns the kernels. `read(tensor, position)` is an element of one of `operands`, and
    `buffers` are those of the results, row-major. A result given as a tensor starts as a copy of that tensor.
    """

    def __init__(
        self,
        operands: Sequence[Tensor],
        results: Sequence[tuple[Sequence[Index], np.dtype] | Tensor],
        generate: Callable[[Callable[[Tensor, Sequence[Index]], Expr], list[Buffer]], list[Kernel]],
    ) -> None:
        self.operands, self.generate = list(operands), generate
        self.initial = {number: result for number, result in enumerate(results) if isinstance(result, Tensor)}
        super().__init__((), FLOAT32)
        described = [(result.shape, result.dtype) if isinstance(result, Tensor) else result for result in results]
        self.results = [Result(self, shape, dtype) for shape, dtype in described]

    def expressions(self) -> Sequence[Expr]:
        return [tensor[variables(tensor.shape)] for tensor in (*self.operands, *self.initial.values())]


class Result(Tensor):
    def __init__(self, launch: OpaqueOp, shape: Sequence[Index], dtype: np.dtype) -> None:
        super().__init__(shape, dtype)
        self.launch, self.stored_type = launch, dtype

    def expressions(self) -> Sequence[Expr]:
        return (self.launch[()],)


class TemplateOp(Tensor):
    """Like an opaque op, but with one result that takes an epilogue, and operands that may be read many times.

    `generate(read, stores)` returns kernels or an attention. They call `stores(position, value)` for each element.
    `order` lists the axes as they should be stored, slowest first.
    """

    kin: Hashable = None
    """Two template ops of one kin have the same shape and read the same values, weights aside. They share a kernel:
    `generate(read, stores, twin)` of the first, which calls `stores(position, value, twin's value)`."""

    def __init__(
        self,
        shape: Sequence[Index],
        dtype: np.dtype,
        operands: Sequence[Tensor],
        generate: Callable[..., list[Kernel] | Attention],
        order: Sequence[int] | None = None,
    ) -> None:
        super().__init__(shape, dtype)
        self.operands, self.generate = list(operands), generate
        self.order = tuple(range(self.rank) if order is None else order)

    def expressions(self) -> Sequence[Expr]:
        return [tensor[variables(tensor.shape)] for tensor in self.operands]


def dependencies(roots: Sequence[Tensor], is_ready: Callable[[Tensor], bool]) -> list[Tensor]:
    """The tensors that `roots` need, themselves included, in the order they were made; none behind a ready one."""
    found: set[Tensor] = set()
    pending = list(roots)
    while pending:
        tensor = pending.pop()
        if tensor not in found and not is_ready(tensor):
            found.add(tensor)
            pending += tensor.sources
    return sorted(found, key=lambda tensor: tensor.serial)


def readers_of(tensors: Sequence[Tensor]) -> dict[Tensor, list[Tensor]]:
    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        for source in tensor.sources:
            readers[source].append(tensor)
    return readers
