"""Device buffers, and tensors that live in them."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyopencl as cl

from onnxruntime_ep_opencl import tracing

if TYPE_CHECKING:
    from onnxruntime_ep_opencl.runtime.devices import Device

_SMALLEST_BYTES = 64  # OpenCL has no empty buffers, and a clamped index may read element 0 of an empty tensor
live_buffers: weakref.WeakSet[DeviceBuffer] = weakref.WeakSet()
"""Every buffer not yet collected, so that a closing device can release its own."""


def _free(handle: cl.Buffer, nbytes: int) -> None:
    handle.release()
    tracing.record_allocation(-nbytes)


class DeviceBuffer:
    """Device memory that counts towards `device_bytes()` until it is released or collected."""

    def __init__(self, device: Device, nbytes: int) -> None:
        device.check_usable()
        self.device = device
        self.nbytes = max(nbytes, _SMALLEST_BYTES)
        limit = device.info.max_allocation_bytes
        if self.nbytes > limit:
            raise MemoryError(f"a tensor of {nbytes:,} bytes is larger than the device's largest allocation, {limit:,}")
        self.handle = cl.Buffer(device.context, cl.mem_flags.READ_WRITE, self.nbytes)
        tracing.record_allocation(self.nbytes)
        self.release = weakref.finalize(self, _free, self.handle, self.nbytes)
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


def upload(device: Device, array: np.ndarray, tensor: DeviceTensor) -> None:
    """Copy `array` into `tensor`; the array is free again on return."""
    if array.size:
        source = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        cl.enqueue_copy(device.queue, tensor.buffer.handle, source, dst_offset=tensor.offset_bytes)
        tracing.count(uploads=1)


def download(device: Device, tensor: DeviceTensor, array: np.ndarray) -> None:
    """Copy `tensor` into the contiguous `array`, after all the work queued before."""
    if array.size:
        target = array.reshape(-1).view(np.uint8)
        cl.enqueue_copy(device.queue, target, tensor.buffer.handle, src_offset=tensor.offset_bytes)
        tracing.count(downloads=1, waits=1)
