"""Which rows of an input the kernels read, where only slices and gathers read it. The rest need not be uploaded."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, Gathered, Input, Tensor
from onnxruntime_ep_opencl.partition.scheduler import costs


@dataclass(frozen=True, eq=False)
class Footprint:
    """Places along one axis of an input."""

    number: int
    axis: int
    ranges: Sequence[tuple[Index, Index]]
    """The first and the last of each."""
    listed: Sequence[int | np.ndarray]
    """Indices, counted from the end if negative, or the numbers of inputs that hold such."""


def _listed(indices: Tensor) -> int | np.ndarray | None:
    while costs.is_view(indices):
        (indices,) = indices.sources
    if isinstance(indices, Input):
        return indices.number
    return indices.fetch() if isinstance(indices, Constant) else None


def _along(x: Input, axis: int, readers: Sequence[Tensor]) -> Footprint | None:
    ranges, listed = [], []
    for reader in readers:
        if isinstance(reader, Gathered) and reader.axis == axis and reader.indices is not x:
            if (places := _listed(reader.indices)) is None:
                return None
            listed.append(places)
        elif costs.is_view(reader):
            first, last = ix.bounds(reader.reads[0][1][axis])
            if first is None or last is None or ix.never_negative(last - first + 1 - x.shape[axis]):
                return None
            ranges.append((first, last))
        else:
            return None
    return Footprint(x.number, axis, ranges, listed)


def footprint_of(x: Input, readers: Sequence[Tensor]) -> Footprint | None:
    return next(filter(None, (_along(x, axis, readers) for axis in range(x.rank))), None)
