"""The tensors behind the allocator's addresses, and copies between them and the host.

ONNX Runtime copies each host input to the device before a run, and each host output back after it. Small ones are only
staged in host memory, so that they travel with the run's own commands.
"""

import math

import numpy as np

from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.common.threads import uninterrupted
from onnxruntime_ep_opencl.device import transfers
from onnxruntime_ep_opencl.device.contexts import pool_of
from onnxruntime_ep_opencl.device.copies import copy_on_device, read_into, to_array, write_into
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.device.devices import open_device
from onnxruntime_ep_opencl.device.memory import DeviceBuffer, DeviceTensor, Tensor
from onnxruntime_ep_opencl.plugin import host_copies
from onnxruntime_ep_opencl.plugin.allocator import Allocation, Habit, allocations, copies, holds, locate, recent
from onnxruntime_ep_opencl.plugin.values import address_and_size, host_bytes, type_and_shape

_BYTE = np.dtype(np.uint8)
_PADDING = 256  # ONNX Runtime rounds the sizes that it asks for
transfers.copy_on_threads = host_copies.copy_on_threads


def _upload_device() -> Device:
    if (device := copies.device) is not None and not device.closed:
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
        if (staged := allocation.staged) is not None:
            write_into(DeviceTensor(buffer, 0, staged.shape, _BYTE), staged)
        allocation.buffer = allocation.buffer or buffer  # another thread may have been quicker
        allocation.staged = None
    return allocation.buffer


def _fills(allocation: Allocation, nbytes: int) -> bool:
    """Whether a tensor of so many bytes leaves no room for another."""
    return nbytes + _PADDING > allocation.nbytes


def tensor_at(
    address: int, shape: tuple[int, ...], dtype: np.dtype, device: Device | None, is_target: bool = False
) -> DeviceTensor:
    """A target that was lost with its device starts anew, if the whole of it is about to be written."""
    allocation, offset = locate(address)
    was_lost = is_target and allocation.buffer is not None and allocation.buffer.device.failure
    if was_lost and _fills(allocation, math.prod(shape) * dtype.itemsize):
        allocation.buffer = None
    tensor = DeviceTensor(allocation.buffer or buffer_of(allocation, device), offset, shape, dtype)
    if not offset:
        recent[address] = tensor
        allocation.form = allocation.form or (dtype, shape)
    return tensor


def _staged_in(allocation: Allocation) -> np.ndarray | None:
    return allocation.staged if allocation.buffer is None else None


def _may_stage(allocation: Allocation, nbytes: int) -> bool:
    is_new = allocation.buffer is None and allocation.staged is None
    return is_new and _fills(allocation, nbytes) and nbytes <= transfers.CHEAP_COPY_BYTES


def input_at(address: int, shape: tuple[int, ...], dtype: np.dtype, device: Device | None) -> Tensor:
    """A staged tensor that a second run reads is there to stay, and moves to the device."""
    if allocation := allocations.get(address):
        if habit := allocation.habit:
            habit.goes_to_host = False
        was_read, allocation.was_read = allocation.was_read, True
        if not was_read and (staged := _staged_in(allocation)) is not None:
            return np.ndarray(shape, dtype, staged)
    return tensor_at(address, shape, dtype, device)


def output_at(
    address: int, shape: tuple[int, ...], dtype: np.dtype, device: Device | None, habit: Habit | None
) -> Tensor:
    allocation = allocations.get(address)
    if habit and allocation and _may_stage(allocation, math.prod(shape) * dtype.itemsize):
        allocation.habit, allocation.form = habit, (dtype, shape)
        is_staged, habit.goes_to_host = habit.goes_to_host, False
        if is_staged:
            allocation.staged = staged = np.empty(allocation.nbytes, _BYTE)
            return np.ndarray(shape, dtype, staged)
        return DeviceTensor(buffer_of(allocation, device), 0, shape, dtype)  # not `recent`, so that a reader is noticed
    return tensor_at(address, shape, dtype, device, is_target=True)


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
        _upload(host_bytes(source, nbytes), target)
    elif not holds(target):
        _download(source, host_bytes(target, nbytes))
    else:
        origin = tensor_at(source, (nbytes,), _BYTE, None)
        _copy(origin, tensor_at(target, (nbytes,), _BYTE, origin.buffer.device, is_target=True))


def _upload(source: memoryview, target: int) -> None:
    if (allocation := allocations.get(target)) and not copies.are_explicit and _may_stage(allocation, len(source)):
        staged = np.empty(allocation.nbytes, _BYTE)
        staged.data[: len(source)] = source
        allocation.staged = staged
    else:
        write_into(tensor_at(target, (len(source),), _BYTE, None, is_target=True), np.frombuffer(source, _BYTE))


def _download(source: int, target: memoryview) -> None:
    allocation, offset = locate(source)
    if allocation.habit and copies.are_in_a_run and not allocation.was_read:
        allocation.habit.goes_to_host = True
    if (staged := _staged_in(allocation)) is not None:
        target[:] = staged.data[offset : offset + len(target)]
    else:
        read_into(np.frombuffer(target, _BYTE), tensor_at(source, (len(target),), _BYTE, None))


def _copy(source: DeviceTensor, target: DeviceTensor) -> None:
    if target.buffer.device is not source.buffer.device:
        write_into(target, to_array(source))
    elif source != target:
        copy_on_device([(source, target)])
