"""The allocator behind device tensors.

ONNX Runtime adds offsets to the addresses it is given, so each allocation gets a range of them. The range is reserved
in the host's address space, with no memory behind it. An allocation gets its buffer from the device that first uses it.
Until then a small one may lie in host memory: see device_memory.py.
"""

from __future__ import annotations

import bisect
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

from onnxruntime_ep_opencl.common import pages
from onnxruntime_ep_opencl.common.immortal import immortal
from onnxruntime_ep_opencl.common.interrupts import pop_or_none
from onnxruntime_ep_opencl.plugin.abi import api, fetch
from onnxruntime_ep_opencl.plugin.callbacks import Table, callback, constant

if TYPE_CHECKING:
    import numpy as np

    from onnxruntime_ep_opencl.device.device import Device
    from onnxruntime_ep_opencl.device.memory import DeviceBuffer, DeviceTensor

VENDOR_ID = 0x4F434C  # "OCL"; larger than any PCI vendor's
_GPU_MEMORY = 1
_SMALLEST_RANGE_BITS = 12


class Habit:
    """What became of an output of a custom op the last time."""

    goes_to_host = False


@dataclass(eq=False)
class Allocation:
    address: int
    nbytes: int
    buffer: DeviceBuffer | None = None
    staged: np.ndarray | None = None
    """Its bytes, for as long as it has no buffer."""
    was_read: bool = False
    """By a run."""
    habit: Habit | None = None
    """That of the output which was written to it."""
    form: tuple[np.dtype, tuple[int, ...]] | None = None
    """The type and shape of the tensor in it, once that has been used."""
    owners: list[bool] = field(default_factory=lambda: [True])
    """An entry for ONNX Runtime and for each `retain`, the last of which to go is True. Lists need no lock."""


class _Copies(threading.local):
    device: Device | None = None
    """Where this thread's uploads into new tensors go."""
    are_explicit = False
    """Whether the caller asked for them, and not ONNX Runtime."""
    are_in_a_run = False


allocations: dict[int, Allocation] = {}
"""By address."""
recent: dict[int, DeviceTensor] = {}
"""By address, the tensor that last began an allocation. Bound tensors come back on every run."""
_ranges: list[int] = []
"""The starts of all that were ever reserved, in order. They are reused, and never given back."""
_free_ranges: defaultdict[int, list[int]] = defaultdict(list)
"""By the bits of their size."""
copies = _Copies()


@contextmanager
def uploading_to(device: Device) -> Iterator[None]:
    previous = copies.device, copies.are_explicit
    copies.device, copies.are_explicit = device, True
    try:
        yield
    finally:
        copies.device, copies.are_explicit = previous


def holds(address: int) -> bool:
    return bool(allocations) and _find(address) is not None


def locate(address: int) -> tuple[Allocation, int]:
    """The allocation that holds an address, and the offset into it."""
    allocation = _find(address)
    assert allocation is not None
    return allocation, address - allocation.address


def _find(address: int) -> Allocation | None:
    if allocation := allocations.get(address):
        return allocation
    while True:
        count = len(_ranges)
        start = _ranges[bisect.bisect(_ranges, address) - 1]
        if count == len(_ranges):  # or another thread has inserted one meanwhile
            allocation = allocations.get(start)
            return allocation if allocation and start <= address < start + allocation.nbytes else None


def retain(allocation: Allocation) -> bool:
    """Keep an allocation until `release`, unless it has been freed already."""
    allocation.owners.append(False)
    if allocations.get(allocation.address) is allocation:
        return True
    release(allocation)
    return False


def release(allocation: Allocation) -> None:
    if allocation.owners.pop():
        recent.pop(allocation.address, None)
        if allocation.buffer is not None:
            allocation.buffer.release()
        _free_ranges[_range_bits(allocation.nbytes)].append(allocation.address)


def _range_bits(nbytes: int) -> int:
    return max((nbytes - 1).bit_length(), _SMALLEST_RANGE_BITS)


@cache
def memory_info() -> int:
    return fetch(api.CreateMemoryInfo_V2, b"OpenCL", _GPU_MEMORY, VENDOR_ID, 0, 0, 0, 0)


@callback("h hn")
def _allocate(this: int, nbytes: int) -> int:
    bits = _range_bits(nbytes)
    if not (address := pop_or_none(_free_ranges[bits])):
        if not (address := pages.reserve(1 << bits)):
            return 0
        bisect.insort(_ranges, address)
    allocations[address] = Allocation(address, nbytes)
    return address


@callback("v hh")
def _free(this: int, address: int) -> None:
    recent.pop(address, None)  # first, so that nothing holds the buffer if an interrupt comes before the release
    if allocation := allocations.pop(address, None):
        release(allocation)


@cache
def allocator() -> Table:
    return immortal(Table({1: _allocate, 2: _free, 3: constant("h h", memory_info()), 4: _allocate}))
