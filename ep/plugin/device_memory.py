"""The allocator and the data transfer behind device tensors.

ONNX Runtime adds offsets to the addresses it is given, so an address here is an allocation's number and an offset.
All OpenCL devices share one address space: an allocation gets its buffer from the device that first uses it.
"""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyopencl as cl

from onnxruntime_ep_opencl.options import Options
from onnxruntime_ep_opencl.plugin.abi import api, fetch, ffi
from onnxruntime_ep_opencl.plugin.callbacks import Table, callback, constant, immortal
from onnxruntime_ep_opencl.plugin.values import address_and_size, host_bytes
from onnxruntime_ep_opencl.runtime.devices import Device, open_device
from onnxruntime_ep_opencl.runtime.memory import DeviceBuffer, DeviceTensor
from onnxruntime_ep_opencl.subgraph import read_into, to_array, write_into

VENDOR_ID = 0x4F434C  # "OCL"; larger than any PCI vendor's
_CPU_MEMORY, _GPU_MEMORY = 0, 1
_OFFSET_BITS = 40
_FIRST_NUMBER = 1 << 18  # puts every address above the host's, so a stray access faults instead of corrupting
_BYTE = np.dtype(np.uint8)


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
_binding = threading.RLock()
uploads = _Uploads()


@contextmanager
def uploading_to(device: Device) -> Iterator[None]:
    previous, uploads.device = uploads.device, device
    try:
        yield
    finally:
        uploads.device = previous


def _upload_device() -> Device:
    if uploads.device is not None and not uploads.device.closed:
        return uploads.device
    options = Options.resolve()
    return open_device(options.device, options.cache_dir)


def holds(address: int) -> bool:
    return address >> _OFFSET_BITS in _allocations


def _is_ours(memory_device: int) -> bool:
    is_gpu = api.MemoryDevice_GetDeviceType(memory_device) == _GPU_MEMORY
    return is_gpu and api.MemoryDevice_GetVendorId(memory_device) == VENDOR_ID


def tensor_at(address: int, shape: tuple[int, ...], dtype: np.dtype, device: Device | None) -> DeviceTensor:
    """The tensor at an address. If its allocation has not been used yet, it comes to live on `device`."""
    number, offset = divmod(address, 1 << _OFFSET_BITS)
    allocation = _allocations[number]
    if allocation.buffer is None:
        buffer = DeviceBuffer(device or _upload_device(), allocation.nbytes, recycled=True)
        with _binding:
            allocation.buffer = allocation.buffer or buffer
    tensor = DeviceTensor(allocation.buffer, offset, shape, dtype)
    if not offset:
        recent[address] = tensor
    return tensor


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


@callback("b hhh", on_error=False)
def _can_copy(this: int, source: int, target: int) -> bool:
    ends = (source, target)
    return any(map(_is_ours, ends)) and all(
        _is_ours(end) or api.MemoryDevice_GetDeviceType(end) == _CPU_MEMORY for end in ends
    )


@callback("! hpphn")
def _copy_tensors(this: int, sources: object, targets: object, streams: int, count: int) -> int:
    for index in range(count):
        _copy(ffi.cast("uintptr_t *", sources)[index], ffi.cast("uintptr_t *", targets)[index])
    return 0


def _copy(source_value: int, target_value: int) -> None:
    (source, nbytes), (target, room) = address_and_size(source_value), address_and_size(target_value)
    if nbytes != room:
        raise ValueError(f"cannot copy a tensor of {nbytes:,} bytes into one of {room:,}")
    if not nbytes:
        return
    if not holds(source):
        write_into(tensor_at(target, (nbytes,), _BYTE, None), np.frombuffer(host_bytes(source_value), _BYTE))
        return
    origin = tensor_at(source, (nbytes,), _BYTE, None)
    if holds(target):
        copy_on_device(origin, tensor_at(target, (nbytes,), _BYTE, origin.buffer.device))
    else:
        read_into(np.frombuffer(host_bytes(target_value), _BYTE), origin)


def copy_on_device(source: DeviceTensor, target: DeviceTensor) -> None:
    device = source.buffer.device
    if target.buffer.device is not device:
        write_into(target, to_array(source))
    elif source != target:
        device.check_usable()
        with device.lock:
            cl.enqueue_copy(
                device.queue,
                target.buffer.handle,
                source.buffer.handle,
                byte_count=source.nbytes,
                src_offset=source.offset_bytes,
                dst_offset=target.offset_bytes,
            )


@cache
def allocator() -> Table:
    return immortal(Table({1: _allocate, 2: _free, 3: constant("h h", memory_info()), 4: _allocate}))


data_transfer = immortal(Table({1: constant("v h", None), 2: _can_copy, 3: _copy_tensors}))
