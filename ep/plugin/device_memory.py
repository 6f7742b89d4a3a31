"""The tensors behind the allocator's addresses, and copies between them and the host."""

import math

import numpy as np

from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.common.threads import uninterrupted
from onnxruntime_ep_opencl.device import transfers
from onnxruntime_ep_opencl.device.contexts import pool_of
from onnxruntime_ep_opencl.device.copies import copy_on_device, read_into, to_array, write_into
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.device.devices import open_device
from onnxruntime_ep_opencl.device.memory import DeviceBuffer, DeviceTensor
from onnxruntime_ep_opencl.plugin import host_copies
from onnxruntime_ep_opencl.plugin.allocator import Allocation, allocations, holds, locate, recent, uploads
from onnxruntime_ep_opencl.plugin.values import address_and_size, host_bytes, type_and_shape

_BYTE = np.dtype(np.uint8)
_PADDING = 256  # ONNX Runtime rounds the sizes that it asks for
transfers.copy_on_threads = host_copies.copy_on_threads


def _upload_device() -> Device:
    if (device := uploads.device) is not None and not device.closed:
        return device
    return uninterrupted(lambda: _reopen(device))


def _reopen(device: Device | None) -> Device:
    if device is not None and not device.current().closed:
        return device.current()
    options = Options.resolve()
    return open_device(options.device, options.cache_dir)


def buffer_of(allocation: Allocation, device: Device | None) -> DeviceBuffer:
    """If the allocation has not been used yet, it comes to live on `device`."""
    if allocation.buffer is None:
        buffer = DeviceBuffer(device or _upload_device(), allocation.nbytes, recycled=True)
        allocation.buffer = allocation.buffer or buffer  # another thread may have been quicker
    return allocation.buffer


def tensor_at(
    address: int, shape: tuple[int, ...], dtype: np.dtype, device: Device | None, is_target: bool = False
) -> DeviceTensor:
    """A target that was lost with its device starts anew, if the whole of it is about to be written."""
    allocation, offset = locate(address)
    was_lost = is_target and allocation.buffer is not None and allocation.buffer.device.failure
    if was_lost and math.prod(shape) * dtype.itemsize + _PADDING > allocation.nbytes:
        allocation.buffer = None
    tensor = DeviceTensor(allocation.buffer or buffer_of(allocation, device), offset, shape, dtype)
    if not offset:
        recent[address] = tensor
        allocation.form = allocation.form or (dtype, shape)
    return tensor


def synchronize(device: Device) -> None:
    pool_of(uninterrupted(device.current) if device.failure else device).synchronize()


def _extent(value: int) -> tuple[int, int]:
    """Its address and bytes. A copy sees only bytes, so the form of a new device tensor is noted first."""
    address, nbytes = address_and_size(value)
    if (allocation := allocations.get(address)) and not allocation.form:
        dtype, shape = type_and_shape(value)
        allocation.form = dtype.numpy(), shape
    return address, nbytes


def copy_value(source_value: int, target_value: int) -> None:
    (source, nbytes), (target, room) = _extent(source_value), _extent(target_value)
    if nbytes != room:
        raise ValueError(f"cannot copy a tensor of {nbytes:,} bytes into one of {room:,}")
    if not nbytes:
        return
    if not holds(source):
        array = np.frombuffer(host_bytes(source, nbytes), _BYTE)
        write_into(tensor_at(target, (nbytes,), _BYTE, None, is_target=True), array)
        return
    origin = tensor_at(source, (nbytes,), _BYTE, None)
    if holds(target):
        _copy(origin, tensor_at(target, (nbytes,), _BYTE, origin.buffer.device, is_target=True))
    else:
        read_into(np.frombuffer(host_bytes(target, nbytes), _BYTE), origin)


def _copy(source: DeviceTensor, target: DeviceTensor) -> None:
    if target.buffer.device is not source.buffer.device:
        write_into(target, to_array(source))
    elif source != target:
        copy_on_device([(source, target)])
