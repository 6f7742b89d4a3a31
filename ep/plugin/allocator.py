"""The allocator behind device tensors.

ONNX Runtime adds offsets to the addresses it is given, so an address here is an allocation's number and an offset.
All OpenCL devices share one address space: an allocation gets its buffer from the device that first uses it.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from onnxruntime_ep_opencl.common.immortal import immortal
from onnxruntime_ep_opencl.plugin.abi import api, fetch
from onnxruntime_ep_opencl.plugin.callbacks import Table, callback, constant

if TYPE_CHECKING:
    from onnxruntime_ep_opencl.device.device import Device
    from onnxruntime_ep_opencl.device.memory import DeviceBuffer, DeviceTensor

VENDOR_ID = 0x4F434C  # "OCL"; larger than any PCI vendor's
_GPU_MEMORY = 1
_OFFSET_BITS = 40
_FIRST_NUMBER = 1 << 18  # puts every address above the host's, so a stray access faults instead of corrupting


@dataclass
class _Allocation:
    nbytes: int
    buffer: DeviceBuffer | None = None


class _Uploads(threading.local):
    device: Device | None = None
    """Where this thread's uploads into new tensors go."""


_allocations: dict[int, _Allocation] = {}
recent: dict[int, DeviceTensor] = {}
"""By address, the tensor that last began an allocation. Bound tensors come back on every run."""
_new_numbers = itertools.count(_FIRST_NUMBER)
_free_numbers: list[int] = []
uploads = _Uploads()


@contextmanager
def uploading_to(device: Device) -> Iterator[None]:
    previous, uploads.device = uploads.device, device
    try:
        yield
    finally:
        uploads.device = previous


def is_in_use() -> bool:
    return bool(_allocations)


def holds(address: int) -> bool:
    return address >> _OFFSET_BITS in _allocations


def locate(address: int) -> tuple[_Allocation, int]:
    """The allocation that holds an address, and the offset into it."""
    number, offset = divmod(address, 1 << _OFFSET_BITS)
    return _allocations[number], offset


@cache
def memory_info() -> int:
    return fetch(api.CreateMemoryInfo_V2, b"OpenCL", _GPU_MEMORY, VENDOR_ID, 0, 0, 0, 0)


@callback("h hn")
def _allocate(this: int, nbytes: int) -> int:
    if not 0 < nbytes < 1 << _OFFSET_BITS:
        return 0
    try:
        number = _free_numbers.pop()
    except IndexError:
        number = next(_new_numbers)
    _allocations[number] = _Allocation(nbytes)
    return number << _OFFSET_BITS


@callback("v hh")
def _free(this: int, address: int) -> None:
    if allocation := _allocations.pop(address >> _OFFSET_BITS, None):
        recent.pop(address, None)
        _free_numbers.append(address >> _OFFSET_BITS)
        if allocation.buffer is not None:
            allocation.buffer.release()


@cache
def allocator() -> Table:
    return immortal(Table({1: _allocate, 2: _free, 3: constant("h h", memory_info()), 4: _allocate}))
