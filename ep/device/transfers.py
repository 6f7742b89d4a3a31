"""Copies between host and device. A GPU's go through pinned memory, which it reads several times faster."""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Sequence
from ctypes import addressof
from typing import Any

import numpy as np
import pyopencl as cl

from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.device.memory import Pointer
from onnxruntime_ep_opencl.device.queue import Queue
from onnxruntime_ep_opencl.device.spinning import Spinning

SHARED_LIMIT, MOST_SHARED = 4 << 10, 64
"""The bytes of a tensor, and the tensors of a run, that kernels may use where they lie in pinned memory."""
STAGING_BYTES = 32 << 20
CHEAP_COPY_BYTES = 512 << 10  # one more copy of these in host memory takes as long as a wait for the device
_ALIGNMENT = 256
_THREADED_BYTES = 1 << 20  # smaller copies are done before another thread has woken
_PIECES, _SMALLEST_PIECE, _LARGEST_PIECE = 4, 192 << 10, 6 << 20  # one piece crosses the bus while the next is copied
type Stage = tuple[int, bytes]

copy_on_threads: Callable[[Queue, int, int, int, bool], bytes] | None = None
"""Prepares a large copy within host memory, given its target, source and bytes, and whether threads may spin after it.
The plugin supplies it, from ONNX Runtime's threads."""


def _pieces(start: int, end: int, whole: int) -> list[tuple[int, int]]:
    """Equal pieces of these bytes of a tensor that has `whole` bytes."""
    least = _THREADED_BYTES if whole >= _THREADED_BYTES else _SMALLEST_PIECE
    count = max((end - start) // min(max(whole // _PIECES, least), _LARGEST_PIECE), 1)
    return list(itertools.pairwise(start + (end - start) * number // count for number in range(count + 1)))


class Transfers:
    """Prepares copies as calls of `queue`. An upload's array is free once they are issued; downloads need `wait`."""

    def __init__(self, queue: Queue, side_queue: Queue, is_staged: bool) -> None:
        self._queue, self._side_queue = queue, side_queue
        self.is_staged = is_staged
        self._staging: np.ndarray | None = None
        self._address = self._size = self._used = 0
        self._arrivals: list[bytes] = []
        """Copies out of pinned memory, for when the queue has finished."""
        self._large_arrivals: list[bytes] = []
        """Waits for one piece each, and copies of it."""
        self.spinning = Spinning()

    def pin(self) -> None:
        if self.is_staged and self._staging is None:
            device = self._queue.device
            size = min(STAGING_BYTES, device.info.max_allocation_bytes)
            pinned = cl.Buffer(device.context, cl.mem_flags.ALLOC_HOST_PTR | cl.mem_flags.READ_WRITE, size)
            flags: Any = cl.map_flags.READ | cl.map_flags.WRITE
            mapped: Any = cl.enqueue_map_buffer(self._queue.opencl, pinned, flags, 0, (size,), np.dtype(np.uint8))
            self._staging, self._address, self._size = mapped[0], mapped[0].ctypes.data, size

    def unpin(self) -> None:
        """The queue must be at rest."""
        self._staging, self._size, self._used = None, 0, 0

    def _reserve(self, nbytes: int) -> int:
        """Pinned memory is handed out in sequence, and is free again once the device has caught up."""
        if self._used + nbytes > self._size:
            self.pin()
            if nbytes > self._size:
                raise MemoryError(f"a piece of {nbytes:,} bytes does not fit the {self._size:,} of pinned memory")
            self._collect_large()
            self._queue.calls += (self._side_queue.finish, self._queue.finish, *self._arrivals)
            self._arrivals, self._used = [], 0
        start = self._used
        self._used += -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        return self._address + start

    def _host_copy(self, target: int, source: int, nbytes: int) -> bytes:
        if nbytes >= _THREADED_BYTES and copy_on_threads:
            return copy_on_threads(self._queue, target, source, nbytes, self.spinning.is_allowed())
        return driver.host_copy.call(target, source, nbytes)

    def _address_of(self, array: np.ndarray) -> int:
        if not array.flags.c_contiguous:
            self._queue.held.append(array := np.ascontiguousarray(array))
        return array.ctypes.data

    def upload(self, array: np.ndarray, buffer: Pointer, first: int = 0) -> None:
        source, nbytes = self._address_of(array), array.nbytes
        if not self.is_staged:
            return self._send(self._queue, source, nbytes, buffer, first)
        for start, end in _pieces(0, nbytes, nbytes):
            self._send(self._queue, source + start, end - start, buffer, first + start)

    def upload_in_stages(self, array: np.ndarray, buffer: Pointer, stages: Sequence[Stage]) -> None:
        """Each stage launches kernels that need the bytes up to its own end. They run while the rest follows."""
        source, queue, side = self._address_of(array), self._queue, self._side_queue
        queue.calls.append(queue.finish)  # it may still be using the buffer
        on_the_way: deque[bytes] = deque()
        for first, (last, launches) in zip([0, *(end for end, _ in stages)], stages, strict=False):
            for start, end in _pieces(first, last, array.nbytes):
                self._send(side, source + start, end - start, buffer, start)
                if on_the_way:
                    queue.calls.append(on_the_way.popleft())
            arrival = addressof(queue.new_handle(driver.release_event))
            queue.calls += (driver.mark.call(side.handle, 0, 0, arrival), side.flush)
            # The host waits: launches were slow while one queue waited for the other.
            on_the_way.append(driver.wait_for.call(1, arrival) + launches + queue.flush)
        queue.calls += on_the_way

    def _send(self, through: Queue, source: int, nbytes: int, buffer: Pointer, offset: int) -> None:
        if not self.is_staged:
            self._queue.calls.append(driver.write.call(through.handle, buffer.handle, 1, offset, nbytes, source))
            return
        pinned = self._reserve(nbytes)
        send = driver.write.call(through.handle, buffer.handle, 0, offset, nbytes, pinned)
        self._queue.calls += (self._host_copy(pinned, source, nbytes), send)
        if nbytes >= _SMALLEST_PIECE:
            self._queue.calls.append(through.flush)  # or the driver holds some pieces back until the last has come

    def share(self, inputs: Collection[np.ndarray], outputs: Collection[np.ndarray]) -> range:
        """Addresses in pinned memory for the next kernels to work in, with no upload between. It saves the copies.

        The outputs start as zeros, and are complete after `wait`.
        """
        nbytes = (len(inputs) + len(outputs)) * SHARED_LIMIT
        first = pinned = self._reserve(nbytes)
        calls = self._queue.calls
        for array in inputs:
            calls.append(driver.host_copy.call(pinned, self._address_of(array), array.nbytes))
            pinned += SHARED_LIMIT
        for array in outputs:
            calls.append(driver.host_fill.call(pinned, 0, array.nbytes))
            self._arrivals.append(driver.host_copy.call(array.ctypes.data, pinned, array.nbytes))
            pinned += SHARED_LIMIT
        return range(first, pinned, SHARED_LIMIT)

    def download(self, buffer: Pointer, array: np.ndarray, first: int = 0) -> None:
        """`array` must be contiguous."""
        queue, target, nbytes = self._queue, array.ctypes.data, array.nbytes
        if not self.is_staged:
            queue.calls.append(driver.read.call(queue.handle, buffer.handle, 0, first, nbytes, target))
        elif nbytes < _THREADED_BYTES:
            pinned = self._reserve(nbytes)
            queue.calls.append(driver.read.call(queue.handle, buffer.handle, 0, first, nbytes, pinned))
            self._arrivals.append(driver.host_copy.call(target, pinned, nbytes))
        else:
            for start, end in _pieces(0, nbytes, nbytes):
                size = end - start
                pinned, arrival = self._reserve(size), addressof(queue.new_handle(driver.release_event))
                read = driver.read.call(queue.handle, buffer.handle, 0, first + start, size, pinned, 0, 0, arrival)
                queue.calls.append(read)
                copy = self._host_copy(target + start, pinned, size)
                self._large_arrivals += (driver.wait_for.call(1, arrival), copy)

    def _collect_large(self) -> None:
        if self._large_arrivals:
            self._queue.calls += (self._queue.flush, *self._large_arrivals)
            self._large_arrivals = []

    def state(self, largest_bytes: int) -> tuple[int, int, int, bool]:
        """Copies of up to so many bytes are prepared as the same calls whenever this is the same."""
        return self._address, self._size, self._used, largest_bytes >= _THREADED_BYTES and self.spinning.is_allowed()

    def wait(self) -> None:
        self.end()
        self.carry_out()

    def end(self) -> None:
        large, small, self._large_arrivals, self._arrivals = self._large_arrivals, self._arrivals, [], []
        self._queue.end(small, [self._queue.flush, *large] if large else large)

    def carry_out(self) -> None:
        self._queue.carry_out()
        self._used = 0

    def abandon(self) -> None:
        """After a failure: let the device come to rest, and write nothing more into the caller's arrays."""
        self._arrivals, self._large_arrivals = [], []
        self._side_queue.abandon()
        self._queue.abandon()
        self._used = 0
