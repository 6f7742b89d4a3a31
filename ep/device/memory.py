"""Device buffers, and tensors that live in them."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pyopencl as cl

from onnxruntime_ep_opencl.common import tracing
from onnxruntime_ep_opencl.device.transfers import transfers_for

if TYPE_CHECKING:
    from onnxruntime_ep_opencl.device.device import Device

_SMALLEST_BYTES = 64  # OpenCL has no empty buffers, and a clamped index may read element 0 of an empty tensor
_LARGEST_SPARE, _SPARES_OF_A_SIZE = 1 << 20, 4
Spares: TypeAlias = dict[int, list[cl.Buffer]]
_spares: weakref.WeakKeyDictionary[Device, Spares] = weakref.WeakKeyDictionary()
live_buffers: weakref.WeakSet[DeviceBuffer] = weakref.WeakSet()
"""Every buffer not yet collected, so that a closing device can release its own."""


def _spares_of(device: Device) -> Spares:
    """Small buffers that wait to be used again: a driver takes longer to make and free one than to run a kernel."""
    if device not in _spares:
        _spares[device] = defaultdict(list)
        device.on_close.append(_spares[device].clear)
    return _spares[device]


def _free(device: Device, handle: cl.Buffer, nbytes: int, spares: list[cl.Buffer] | None) -> None:
    if spares is not None and len(spares) < _SPARES_OF_A_SIZE:
        spares.append(handle)
    else:
        device.addresses.release(handle)
    tracing.record_allocation(-nbytes)


class DeviceBuffer:
    """Device memory that counts towards `device_bytes()` until it is released or collected."""

    def __init__(self, device: Device, nbytes: int, recycled: bool = False, host: np.ndarray | None = None) -> None:
        """With `host`, the device may work in that array itself. A download into it is still needed, but is free."""
        device.check_usable()
        self.device = device
        self.nbytes = max(nbytes, _SMALLEST_BYTES)
        limit = device.info.max_allocation_bytes
        if self.nbytes > limit:
            raise MemoryError(f"a tensor of {nbytes:,} bytes is larger than the device's largest allocation, {limit:,}")
        spares, room = None, self.nbytes
        if recycled and room <= _LARGEST_SPARE:
            room = 1 << (room - 1).bit_length()
            spares = _spares_of(device)[room]
        try:
            self.handle = (spares or []).pop()
        except IndexError:
            flags = cl.mem_flags.READ_WRITE | (0 if host is None else cl.mem_flags.USE_HOST_PTR)
            self.handle = cl.Buffer(device.context, flags, room, host)
        tracing.record_allocation(self.nbytes)
        self.release = weakref.finalize(self, _free, device, self.handle, self.nbytes, spares)
        self.release.atexit = False
        live_buffers.add(self)


@dataclass(frozen=True)
class DeviceTensor:
    """A dense row-major tensor somewhere in a buffer."""

    buffer: DeviceBuffer
    offset_bytes: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Tensor = np.ndarray | DeviceTensor


def copy_bytes(source: DeviceBuffer, start: int, target: DeviceBuffer, to: int, nbytes: int) -> None:
    if nbytes:
        queue = source.device.queue
        cl.enqueue_copy(queue, target.handle, source.handle, byte_count=nbytes, src_offset=start, dst_offset=to)


def upload(device: Device, array: np.ndarray, tensor: DeviceTensor) -> None:
    """Copy `array` into `tensor`; the array is free again on return."""
    device.check_usable()
    if array.size:
        transfers_for(device).upload(np.ascontiguousarray(array), tensor.buffer.handle.int_ptr, tensor.offset_bytes)
        tracing.count(uploads=1)


def download(device: Device, tensor: DeviceTensor, array: np.ndarray) -> None:
    """Copy `tensor` into the contiguous `array`, after all the work queued before."""
    device.check_usable()
    if array.size:
        transfers = transfers_for(device)
        try:
            transfers.download(tensor.buffer.handle.int_ptr, array, tensor.offset_bytes)
            transfers.wait()
        except BaseException:
            transfers.abandon()
            raise
        tracing.count(downloads=1, waits=1)
