"""The tensors behind the allocator's addresses, and copies between them and the host."""

import threading

import numpy as np

from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.device.devices import open_device
from onnxruntime_ep_opencl.device.memory import DeviceBuffer, DeviceTensor, copy_bytes
from onnxruntime_ep_opencl.plugin.allocator import Allocation, holds, locate, recent, uploads
from onnxruntime_ep_opencl.plugin.values import address_and_size, host_bytes
from onnxruntime_ep_opencl.runtime.subgraph import read_into, to_array, write_into

_BYTE = np.dtype(np.uint8)
_binding = threading.RLock()


def _upload_device() -> Device:
    if uploads.device is not None and not uploads.device.closed:
        return uploads.device
    options = Options.resolve()
    return open_device(options.device, options.cache_dir)


def buffer_of(allocation: Allocation, device: Device | None) -> DeviceBuffer:
    """If the allocation has not been used yet, it comes to live on `device`."""
    if allocation.buffer is None:
        buffer = DeviceBuffer(device or _upload_device(), allocation.nbytes, recycled=True)
        with _binding:
            allocation.buffer = allocation.buffer or buffer
    return allocation.buffer


def tensor_at(address: int, shape: tuple[int, ...], dtype: np.dtype, device: Device | None) -> DeviceTensor:
    allocation, offset = locate(address)
    tensor = DeviceTensor(allocation.buffer or buffer_of(allocation, device), offset, shape, dtype)
    if not offset:
        recent[address] = tensor
        allocation.form = allocation.form or (dtype, shape)
    return tensor


def copy_value(source_value: int, target_value: int) -> None:
    (source, nbytes), (target, room) = address_and_size(source_value), address_and_size(target_value)
    if nbytes != room:
        raise ValueError(f"cannot copy a tensor of {nbytes:,} bytes into one of {room:,}")
    if not nbytes:
        return
    if not holds(source):
        write_into(tensor_at(target, (nbytes,), _BYTE, None), np.frombuffer(host_bytes(source, nbytes), _BYTE))
        return
    origin = tensor_at(source, (nbytes,), _BYTE, None)
    if holds(target):
        copy_on_device(origin, tensor_at(target, (nbytes,), _BYTE, origin.buffer.device))
    else:
        read_into(np.frombuffer(host_bytes(target, nbytes), _BYTE), origin)


def copy_on_device(source: DeviceTensor, target: DeviceTensor) -> None:
    device = source.buffer.device
    if target.buffer.device is not device:
        write_into(target, to_array(source))
    elif source != target:
        device.check_usable()
        with device.lock:
            copy_bytes(source.buffer, source.offset_bytes, target.buffer, target.offset_bytes, source.nbytes)
