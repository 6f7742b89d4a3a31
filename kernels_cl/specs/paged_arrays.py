"""Temporary copies of weights. They lie outside the heap, which would keep their room for good."""

import math
import mmap
from collections.abc import Sequence

import numpy as np

_SMALLEST_BYTES = 1 << 20


def _zeros(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    if (nbytes := math.prod(shape) * dtype.itemsize) < _SMALLEST_BYTES:
        return np.zeros(shape, dtype)
    return np.ndarray(shape, dtype, mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY))


def paged_copy(array: np.ndarray, shape: Sequence[int] | None = None) -> np.ndarray:
    """A dense copy, padded with zeros if `shape` is larger."""
    copy = _zeros(shape or array.shape, array.dtype)
    copy[tuple(map(slice, array.shape))] = array
    return copy
