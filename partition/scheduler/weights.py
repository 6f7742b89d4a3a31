"""Weights as they lie on the device. They are rearranged once, for the kernel that reads them."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Buffer, Expr, below, guarded, load
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import Packer, WeightLayout
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, Position, Product
from onnxruntime_ep_opencl.partition.oplib.algebra import replaced
from onnxruntime_ep_opencl.partition.oplib.large_weights import most_elements, spans_of
from onnxruntime_ep_opencl.partition.scheduler.layouts import Storage
from onnxruntime_ep_opencl.partition.scheduler.tied_weights import PackedMatrix, TiedWeights


@dataclass(frozen=True)
class Weight:
    key: Hashable
    make: Callable[[], np.ndarray]


@dataclass(frozen=True, eq=False)
class Strided:
    """A constant seen as [batch, column, k] of a product, with a fixed stride for each of the product's variables."""

    constant: Constant
    start: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    shape: tuple[int, int, int]

    def array(self) -> np.ndarray:
        flat = np.ascontiguousarray(self.constant.fetch()).reshape(-1)
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(flat[self.start :], self.extents, strides).reshape(self.shape)


@dataclass(frozen=True)
class PrepackedWeight:
    """The device packs it, from `views` whose columns follow one another or are interleaved."""

    key: Hashable
    views: Sequence[Strided]
    step: int
    """From one column of a view to its next."""
    columns: int
    packer: Packer


AnyWeight = Weight | PrepackedWeight


def strided(constant: Constant, position: Position, product: Product) -> Strided | None:
    """None unless the read is linear, never out of range, and changes with both the column and k."""
    offset = flatten(position, constant.shape)
    terms = dict(ix.terms_of(offset))
    start = terms.pop((), 0)
    used = ix.free_in(offset)
    batch: Sequence[Index] = () if used.isdisjoint(product.batch) else product.batch
    groups = [[var for var in group if isinstance(var, ix.Var)] for group in (batch, product.columns, product.depth)]
    loops = [var for group in groups for var in group]
    extents = [var.extent for var in loops if isinstance(var.extent, int)]
    strides = [terms.pop((var,), 0) for var in loops]
    if terms or len(extents) < len(loops) or 0 in extents or 0 in strides:
        return None
    if not (ix.never_negative(offset) and ix.always_below(offset, constant.size)):
        return None
    sizes = [ix.static(ix.product(var.extent for var in group)) for group in groups]
    return Strided(constant, start, tuple(extents), tuple(strides), (sizes[0], sizes[1], sizes[2]))


def _from_pieces(at: Index, pieces: Sequence[tuple[int, Callable[[Index], Expr]]]) -> Expr:
    """Each piece has a length along one axis, and gives its element at a place on that."""
    if len(pieces) == 1:
        return pieces[0][1](at)
    first, second = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
    middle = sum(length for length, _ in first)
    return guarded(below(at, middle), _from_pieces(at, first), _from_pieces(at - middle, second))


class Weights:
    def __init__(self, profile: Profile) -> None:
        self.by_buffer: dict[Buffer, AnyWeight] = {}
        self._packer = cache(lambda layout, dtype: layout.packer(dtype, profile))
        self._offset = cache(lambda layout, *place: layout.offset(*place))
        self._by_key: dict[Hashable, Buffer] = {}
        self.profile, self.tied = profile, TiedWeights()

    def fits(self, views: Sequence[Strided]) -> bool:
        """Whether one buffer can hold them."""
        return sum(math.prod(view.shape) for view in views) <= most_elements(views[0].constant, self.profile)

    def element(self, constant: Constant, position: Position) -> Expr:
        """A table whose rows are looked up is read from a matmul's weights, if those are the same."""
        looked_up = [axis for axis, at in enumerate(position) if "load" in ix.free_in(at)]
        if constant.rank == 2 and len(looked_up) == 1 and (tied := self.tied.find(constant, looked_up[0])):
            row, k = position[looked_up[0]], position[1 - looked_up[0]]
            return _from_pieces(row, [(matrix.columns, partial(matrix.element, k)) for matrix in tied])
        axis, spans = spans_of(constant, self.profile)

        def in_piece(span: range, at: Index) -> Expr:
            part = (slice(None),) * axis + (slice(span.start, span.stop),)
            shape = (*constant.shape[:axis], len(span), *constant.shape[axis + 1 :])
            piece = constant.transformed((axis, span), shape, lambda array: array[part]).in_order(constant.order)
            return self.element(piece, replaced(position, axis, at))

        if spans:
            return _from_pieces(position[axis], [(len(span), partial(in_piece, span)) for span in spans])
        storage = self.storage(constant)
        return load(storage.buffer, storage.offset(position))

    def _buffer(self, weight: AnyWeight, dtype: np.dtype, size: Index) -> Buffer:
        if weight.key not in self._by_key:
            self._by_key[weight.key] = buffer = Buffer(dtype, size)
            self.by_buffer[buffer] = weight
        return self._by_key[weight.key]

    def storage(self, constant: Constant) -> Storage:
        order = constant.order
        weight = Weight((constant.key, order), lambda: constant.fetch().transpose(order))
        return Storage(self._buffer(weight, constant.stored_type, constant.size), constant.shape, order)

    def packed(
        self, views: Sequence[Strided], interleaved: bool, dtype: np.dtype, layout: WeightLayout, position: Position
    ) -> Expr:
        """The element at [batch, column, k] of `views`, whose columns follow one another unless `interleaved`."""
        batch, column, k = position

        def pack() -> np.ndarray:
            arrays = [view.array().astype(dtype, copy=False) for view in views]
            if interleaved:
                return layout.pack(np.stack(arrays, axis=2).reshape(batches, columns, depth))
            return layout.pack(arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=1))

        key = (
            layout,
            interleaved,
            dtype,
            *((view.constant.key, view.start, view.extents, view.strides, view.shape) for view in views),
        )
        batches, _, depth = views[0].shape
        columns = sum(view.shape[1] for view in views)
        offset = self._offset(layout, batch if batches > 1 else 0, column, k, columns, depth)
        packer = self._packer(layout, views[0].constant.stored_type)
        step = len(views) if interleaved else 1
        weight = PrepackedWeight(key, views, step, columns, packer) if packer else Weight(key, pack)
        buffer = self._buffer(weight, dtype, layout.size(batches, columns, depth))
        if len(views) == batches == 1 and dtype == (view := views[0]).constant.stored_type:
            self.tied.add(view.constant, view.start, PackedMatrix(columns, depth, layout, buffer, view.array))
        return layout.value(load(buffer, offset))
