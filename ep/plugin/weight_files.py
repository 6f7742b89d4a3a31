"""Files that weights are read from."""

import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxruntime_ep_opencl.common import pages
from onnxruntime_ep_opencl.kernels_cl.specs.paged_arrays import paged_copy
from onnxruntime_ep_opencl.partition.graph.model_file import ModelFileError

type Read = Callable[[], np.ndarray]
"""Gives a weight's bytes."""
_SAMPLE_BYTES = 1024


def _lent(data: np.ndarray, on_return: Callable[[], object]) -> np.ndarray:
    """`on_return` is called once the result and all its views are gone."""
    loan = np.frombuffer(data.data.toreadonly(), np.uint8)  # as its base is no array, its views refer to it
    weakref.finalize(loan, on_return).atexit = False
    return loan


class MappedFile:
    def __init__(self, file: Any) -> None:
        self._bytes = np.frombuffer(pages.map_file(file), np.uint8)

    def part(self, offset: int, nbytes: int) -> Read:
        data = self._bytes[offset : offset + nbytes]
        return lambda: _lent(data, lambda: pages.evict(data.ctypes.data, data.size))


class ExternalFile(MappedFile):
    """A model's own data. The map outlives a deletion or a rename, but not a write into the file."""

    def __init__(self, file: Any) -> None:
        self._path, self._status = file.name, os.fstat(file.fileno())
        super().__init__(file)

    @classmethod
    def open(cls, path: str) -> "ExternalFile | None":
        try:
            with open(os.path.realpath(path), "rb") as file:
                return cls(file)
        except (OSError, ValueError):
            return None

    def _was_written(self) -> bool:
        try:
            now, then = os.stat(self._path), self._status
        except OSError:
            return False
        return os.path.samestat(now, then) and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)

    def reader(self, offset: int, expected: np.ndarray, holds_a_copy: bool) -> Read | None:
        """None unless the weight lies there. A copy serves until it has been read, or for good if the file changes."""
        from_file = self.part(offset, expected.size)
        data = from_file()
        if (
            data.size != expected.size
            or offset % 8
            or not np.array_equal(data[:_SAMPLE_BYTES], expected[:_SAMPLE_BYTES])
        ):
            return None
        held = [paged_copy(data)] if holds_a_copy else []

        def let_go() -> None:
            if not self._was_written():
                held.clear()

        def read() -> np.ndarray:
            for copy in held[:]:
                return _lent(copy, let_go)
            if self._was_written():
                raise ModelFileError(f"{self._path!r} was overwritten while in use; make the session again")
            return from_file()

        return read
