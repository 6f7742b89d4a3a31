"""Copies between host and device. A GPU's go through pinned memory, which it reads several times faster."""

from __future__ import annotations

import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import pyopencl as cl

from onnxruntime_ep_opencl.runtime import driver

if TYPE_CHECKING:
    from onnxruntime_ep_opencl.runtime.devices import Device

_STAGING_BYTES = 32 << 20
_ALIGNMENT = 256
_THREADED_BYTES = 2 << 20
_THREADS = min(8, os.cpu_count() or 1)
_by_device: weakref.WeakKeyDictionary[Device, Transfers] = weakref.WeakKeyDictionary()


def transfers_for(device: Device) -> Transfers:
    if device not in _by_device:
        _by_device[device] = transfers = Transfers(device)
        device.on_close.append(transfers.close)
    return _by_device[device]


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


class Transfers:
    """Uploads return at once and leave the array free; downloads are complete after `wait`. Hold the device's lock."""

    def __init__(self, device: Device) -> None:
        self._queue = device.queue.int_ptr
        self._used = 0
        self._arrivals: list[tuple[np.ndarray, np.ndarray]] = []
        self._threads = ThreadPoolExecutor(_THREADS, "opencl-copy")
        self._staging: np.ndarray | None = None
        if not device.info.is_cpu:
            size = min(_STAGING_BYTES, device.info.max_allocation_bytes)
            pinned = cl.Buffer(device.context, cl.mem_flags.ALLOC_HOST_PTR | cl.mem_flags.READ_WRITE, size)
            flags = cl.map_flags.READ | cl.map_flags.WRITE
            self._staging, _ = cl.enqueue_map_buffer(device.queue, pinned, flags, 0, (size,), np.uint8)
            self._address = self._staging.ctypes.data

    def close(self) -> None:
        self._threads.shutdown()
        self._staging = None

    def _reserve(self, nbytes: int) -> int:
        """Staging is handed out in sequence, and is free again once the device has caught up."""
        assert self._staging is not None
        if self._used + nbytes > self._staging.size:
            self.wait()
        start = self._used
        self._used += -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        return start

    def _pieces(self, nbytes: int) -> range:
        return range(0, nbytes, max(-(-nbytes // _THREADS), _THREADED_BYTES // 4))

    def upload(self, array: np.ndarray, buffer: int) -> None:
        source, staging = _as_bytes(array), self._staging
        if staging is None:
            driver.check(driver.write(self._queue, buffer, 1, 0, source.size, source.ctypes.data, 0, 0, 0), "an upload")
            return
        for offset in range(0, source.size, staging.size):
            part = source[offset : offset + staging.size]
            start = self._reserve(part.size)
            if part.size < _THREADED_BYTES:
                self._send(part, start, buffer, offset)
            else:
                pieces = self._pieces(part.size)
                jobs = [(part[at : at + pieces.step], start + at, buffer, offset + at) for at in pieces]
                self._on_threads(self._send, jobs)

    def _send(self, source: np.ndarray, start: int, buffer: int, offset: int) -> None:
        assert self._staging is not None
        self._staging[start : start + source.size] = source
        status = driver.write(self._queue, buffer, 0, offset, source.size, self._address + start, 0, 0, 0)
        driver.check(status, "an upload")

    def _on_threads(self, work, jobs: list[tuple]) -> None:  # type: ignore[no-untyped-def]
        futures = [self._threads.submit(work, *job) for job in jobs[1:]]
        try:
            work(*jobs[0])
        finally:
            failures = [future.exception() for future in futures]  # the caller's memory is in use until all have ended
        for failure in filter(None, failures):
            raise failure

    def download(self, buffer: int, array: np.ndarray) -> None:
        target, staging = _as_bytes(array), self._staging
        if staging is None:
            driver.check(
                driver.read(self._queue, buffer, 1, 0, target.size, target.ctypes.data, 0, 0, 0), "a read-back"
            )
            return
        for offset in range(0, target.size, staging.size):
            part = target[offset : offset + staging.size]
            start = self._reserve(part.size)
            status = driver.read(self._queue, buffer, 0, offset, part.size, self._address + start, 0, 0, 0)
            driver.check(status, "a read-back")
            self._arrivals.append((part, staging[start : start + part.size]))

    def wait(self) -> None:
        arrivals, self._arrivals, self._used = self._arrivals, [], 0
        driver.check(driver.finish(self._queue), "a run on the device")
        for target, source in arrivals:
            if target.size < _THREADED_BYTES:
                target[:] = source
            else:
                pieces = self._pieces(target.size)
                self._on_threads(
                    np.copyto, [(target[at : at + pieces.step], source[at : at + pieces.step]) for at in pieces]
                )

    def abandon(self) -> None:
        """After a failure: let the device come to rest, and write nothing more into the caller's arrays."""
        self._arrivals, self._used = [], 0
        driver.finish(self._queue)
