"""Device buffers, and tensors that live in them.

Nothing here has a finalizer written in Python, in which an exception from a signal handler would be lost.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
import pyopencl as cl

from onnxruntime_ep_opencl.common import tracing
from onnxruntime_ep_opencl.common.interrupts import pop_or_none
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.device.driver import DriverError

_SMALLEST_BYTES = 64  # OpenCL has no empty buffers, and a clamped index may read element 0 of an empty tensor
_LARGEST_SPARE, _SPARES_OF_A_SIZE = 1 << 20, 4
_NO_MEMORY = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
_ALLOCATION = attrgetter("_lease.allocation")
_FULL = 0.75  # of the device's memory; the driver and other programs need some too


class Pointer:
    """Names a buffer without keeping it. Drivers reuse handles, so compare these by identity."""

    __slots__ = ("address", "handle")

    def __init__(self, handle: int) -> None:
        self.handle = handle
        self.address = 0
        """Where it lies on the device, once that has been looked up."""


class HostArray(Pointer):
    """A caller's array that kernels work in. A run must not end before they have."""

    __slots__ = ("end",)

    def __init__(self, array: np.ndarray) -> None:
        self.handle, self.address = 0, array.ctypes.data
        self.end = self.address + array.nbytes


class Allocation:
    """An OpenCL buffer. Unfinished commands hold on to it, since they may know it only by its address."""

    __slots__ = ("buffer", "fences", "pointer")

    def __init__(self, buffer: cl.Buffer) -> None:
        self.buffer, self.pointer = buffer, Pointer(buffer.int_ptr)
        self.fences: dict[Any, Any] = {}
        """For each queue that has used it without waiting, the end of that use."""


class _Spare(weakref.ref):
    """Carries an allocation to the spares when its lease ends."""

    allocation: Allocation


class _Lease:
    def __init__(self, device: Device, allocation: Allocation) -> None:
        self.device, self.allocation = device, allocation
        self.spare: _Spare | None = None


_spares: weakref.WeakKeyDictionary[Device, dict[int, deque[_Spare]]] = weakref.WeakKeyDictionary()
"""Small buffers that wait to be used again: a driver takes longer to make and free one than to run a kernel."""


class DeviceBuffer:
    """Device memory that counts towards `device_bytes()` until it is released or dropped."""

    def __init__(self, device: Device, nbytes: int, recycled: bool = False) -> None:
        device.check_usable()
        self.device = device
        self.nbytes = max(nbytes, _SMALLEST_BYTES)
        limit = device.info.max_allocation_bytes
        if self.nbytes > limit:
            raise MemoryError(f"a tensor of {nbytes:,} bytes is larger than the device's largest allocation, {limit:,}")
        if recycled and self.nbytes <= _LARGEST_SPARE:
            lease = _recycle(device, 1 << (self.nbytes - 1).bit_length())
        else:
            lease = _Lease(device, _allocate(device, self.nbytes))
        tracing.record_allocation(lease, self.nbytes)
        self._lease: Any = lease

    @property
    def allocation(self) -> Allocation:
        if self.device.closed:
            self.device.check_usable()
        return self._lease.allocation

    def release(self) -> None:
        self._lease = None


def _recycle(device: Device, nbytes: int) -> _Lease:
    by_size = _spares.get(device) or _spares.setdefault(device, {})
    if (spares := by_size.get(nbytes)) is None:
        spares = by_size[nbytes] = deque(maxlen=_SPARES_OF_A_SIZE)
    found = pop_or_none(spares)
    allocation = found.allocation if found else _allocate(device, nbytes)
    lease = _Lease(device, allocation)
    spare = _Spare(lease, spares.append)
    spare.allocation, lease.spare = allocation, spare
    return lease


def _allocate(device: Device, nbytes: int) -> Allocation:
    # Most drivers allocate on first use, and some then page instead of failing.
    if nbytes > _LARGEST_SPARE and tracing.device_bytes() + nbytes > _FULL * device.info.memory_bytes:
        _reclaim(device)
    try:
        return _create(device, nbytes)
    except DriverError:
        _reclaim(device)
        return _create(device, nbytes)


def _create(device: Device, nbytes: int) -> Allocation:
    try:
        return Allocation(cl.Buffer(device.context, cl.mem_flags.READ_WRITE, nbytes))
    except cl.Error as error:
        raise DriverError(f"allocating {nbytes:,} bytes", _NO_MEMORY, str(error)) from None


def _reclaim(device: Device) -> None:
    _spares.pop(device, None)
    for give_back in device.on_low_memory:
        give_back()


def is_lack_of_memory(error: BaseException) -> bool:
    statuses = (_NO_MEMORY, cl.status_code.OUT_OF_HOST_MEMORY)
    return isinstance(error, cl.MemoryError) or (isinstance(error, DriverError) and error.status in statuses)


def release_all(device: Device) -> None:
    """No run may be in progress. Idle sessions still refer to their weights, so dropping references would not do."""
    _spares.pop(device, None)
    for reference in tracing.allocations.copy():
        lease = reference()
        if lease and getattr(lease, "device", None) is device:
            lease.allocation.buffer.release()
            vars(lease).clear()
            tracing.allocations[reference] = 0


def allocations_of(buffers: Iterable[DeviceBuffer]) -> list[Allocation]:
    """Their device must be open."""
    return list(map(_ALLOCATION, buffers))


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

    @cached_property
    def form(self) -> tuple[tuple[int, ...], np.dtype, Device]:
        return self.shape, self.dtype, self.buffer.device

    @cached_property
    def leads(self) -> DeviceBuffer | None:
        """Its buffer, if it lies at the start."""
        return None if self.offset_bytes else self.buffer


Tensor = np.ndarray | DeviceTensor
