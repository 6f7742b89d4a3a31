"""Copies between host and device. A GPU's go through pinned memory, which it reads several times faster."""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl

from onnxruntime_ep_opencl.device import driver

if TYPE_CHECKING:
    from onnxruntime_ep_opencl.device.device import Device

SHARED_LIMIT, MOST_SHARED = 4 << 10, 64
"""The bytes of a tensor, and the tensors of a run, that kernels may use where they lie in pinned memory."""
_STAGING_BYTES = 32 << 20
_ALIGNMENT = 256
_THREADED_BYTES = 1 << 20  # smaller copies are done before another thread has woken
_PIECES, _LARGEST_PIECE = 4, 6 << 20  # one piece crosses the bus while the next is copied
Stage = tuple[int, Callable[[], None]]
_by_device: weakref.WeakKeyDictionary[Device, Transfers] = weakref.WeakKeyDictionary()


def transfers_for(device: Device) -> Transfers:
    if device not in _by_device:
        _by_device[device] = transfers = Transfers(device)
        device.on_close.append(transfers.close)
    return _by_device[device]


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _pieces(start: int, end: int, whole: int) -> list[tuple[int, int]]:
    """Equal pieces of these bytes of a tensor that has `whole` bytes."""
    count = max((end - start) // min(max(whole // _PIECES, _THREADED_BYTES), _LARGEST_PIECE), 1)
    return list(itertools.pairwise(start + (end - start) * number // count for number in range(count + 1)))


class Transfers:
    """Uploads leave the array free; downloads are complete after `wait`. Hold the device's lock."""

    def __init__(self, device: Device) -> None:
        self._queue, self._side_queue = device.queue.int_ptr, device.side_queue
        self._used = 0
        self._arrivals: list[tuple[np.ndarray, np.ndarray]] = []
        self._large_arrivals: list[tuple[cl.Event, np.ndarray, np.ndarray]] = []
        self._copier: Callable[[int, int, int], None] | None = None
        self._staging: np.ndarray | None = None
        if not device.info.is_cpu:
            size = min(_STAGING_BYTES, device.info.max_allocation_bytes)
            pinned = cl.Buffer(device.context, cl.mem_flags.ALLOC_HOST_PTR | cl.mem_flags.READ_WRITE, size)
            flags: Any = cl.map_flags.READ | cl.map_flags.WRITE
            mapped: Any = cl.enqueue_map_buffer(device.queue, pinned, flags, 0, (size,), np.dtype(np.uint8))
            self._staging, self._address = mapped[0], mapped[0].ctypes.data

    def close(self) -> None:
        self._staging = self._copier = None

    def _reserve(self, nbytes: int) -> int:
        """Staging is handed out in sequence, and is free again once the device has caught up."""
        assert self._staging is not None
        if self._used + nbytes > self._staging.size:
            self._side_queue.finish()
            self.wait()
        start = self._used
        self._used += -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        return start

    def _copy(self, target: np.ndarray, source: np.ndarray) -> None:
        if source.size < _THREADED_BYTES:
            target[:] = source
            return
        if self._copier is None:
            from onnxruntime_ep_opencl.device.host_copies import threaded_copier  # too slow to import with the device

            self._copier = threaded_copier()
        self._copier(target.ctypes.data, source.ctypes.data, source.size)

    def upload(self, array: np.ndarray, buffer: int, first: int = 0) -> None:
        source = _as_bytes(array)
        if source.size < _THREADED_BYTES or self._staging is None:
            return self._send(self._queue, source, buffer, first)
        for start, end in _pieces(0, source.size, source.size):
            self._send(self._queue, source[start:end], buffer, first + start)

    def upload_in_stages(self, array: np.ndarray, buffer: int, stages: Sequence[Stage]) -> None:
        """Each stage enqueues kernels that need the bytes up to its own end. They run while the rest follows."""
        source, side = _as_bytes(array), self._side_queue
        driver.check(driver.finish(self._queue), "a run on the device")  # which may still have used the buffer
        on_the_way: deque[tuple[cl.Event, Callable[[], None]]] = deque()
        for first, (last, enqueue) in zip([0, *(end for end, _ in stages)], stages, strict=False):
            for start, end in _pieces(first, last, source.size):
                self._send(side.int_ptr, source[start:end], buffer, start)
                if on_the_way and on_the_way[0][0].command_execution_status == cl.command_execution_status.COMPLETE:
                    self._start(*on_the_way.popleft())
            on_the_way.append((cl.enqueue_marker(side), enqueue))
            side.flush()
        while on_the_way:
            self._start(*on_the_way.popleft())

    def _start(self, arrival: cl.Event, enqueue: Callable[[], None]) -> None:
        arrival.wait()  # on the host: launches were slow while one queue waited for the other
        enqueue()
        driver.flush(self._queue)

    def _send(self, queue: int, source: np.ndarray, buffer: int, offset: int) -> None:
        if self._staging is None:
            address = source.ctypes.data
        else:
            start = self._reserve(source.size)
            self._copy(self._staging[start : start + source.size], source)
            address = self._address + start
        is_blocking = self._staging is None
        driver.check(driver.write(queue, buffer, is_blocking, offset, source.size, address, 0, 0, 0), "an upload")
        if source.size >= _THREADED_BYTES:
            driver.flush(queue)  # or the driver holds some pieces back until the last has come

    def share(self, inputs: Collection[np.ndarray], outputs: Collection[np.ndarray]) -> list[int]:
        """Addresses in pinned memory for the next kernels to work in, with no upload between. It saves the copies.

        The outputs start as zeros, and are complete after `wait`.
        """
        assert self._staging is not None
        arrays = [*inputs, *outputs]
        addresses: list[int] = []
        start = self._reserve(len(arrays) * SHARED_LIMIT)
        for array in arrays:
            twin = np.ndarray(array.shape, array.dtype, self._staging, start)
            if len(addresses) < len(inputs):
                twin[...] = array
            else:
                twin.fill(0)
                self._arrivals.append((array, twin))
            addresses.append(self._address + start)
            start += SHARED_LIMIT
        return addresses

    def download(self, buffer: int, array: np.ndarray, first: int = 0) -> None:
        target, staging = _as_bytes(array), self._staging
        if staging is None:
            status = driver.read(self._queue, buffer, 1, first, target.size, target.ctypes.data, 0, 0, driver.ffi.NULL)
            driver.check(status, "a read-back")
            return
        is_large = target.size >= _THREADED_BYTES
        for offset, end in _pieces(0, target.size, target.size) if is_large else [(0, target.size)]:
            start, size = self._reserve(end - offset), end - offset
            event = driver.ffi.new("uintptr_t *") if is_large else driver.ffi.NULL
            status = driver.read(self._queue, buffer, 0, first + offset, size, self._address + start, 0, 0, event)
            driver.check(status, "a read-back")
            copy = target[offset:end], staging[start : start + size]
            if is_large:
                self._large_arrivals.append((cl.Event.from_int_ptr(event[0], retain=False), *copy))
            else:
                self._arrivals.append(copy)

    def wait(self) -> None:
        arrivals, self._arrivals, self._used = self._arrivals, [], 0
        if self._large_arrivals:
            pieces, self._large_arrivals = self._large_arrivals, []
            driver.flush(self._queue)
            for arrival, target, source in pieces:
                arrival.wait()
                self._copy(target, source)
        driver.check(driver.finish(self._queue), "a run on the device")
        for target, source in arrivals:
            target[...] = source

    def abandon(self) -> None:
        """After a failure: let the device come to rest, and write nothing more into the caller's arrays."""
        self._arrivals, self._large_arrivals, self._used = [], [], 0
        driver.finish(self._side_queue.int_ptr)
        driver.finish(self._queue)
