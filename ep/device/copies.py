"""Copies of whole tensors, outside any run."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxruntime_ep_opencl.common import tracing
from onnxruntime_ep_opencl.device.contexts import ExecutionContext, pool_of
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.device.driver import DriverError
from onnxruntime_ep_opencl.device.memory import DeviceTensor, Tensor, is_lack_of_memory


def to_array(tensor: Tensor, context: ExecutionContext | None = None) -> np.ndarray:
    """A run passes its own context."""
    if isinstance(tensor, np.ndarray):
        return tensor
    array = np.empty(tensor.shape, tensor.dtype)
    if context is None:
        read_into(array, tensor)
    else:
        _download(context, tensor, array)
    return array


def read_into(array: np.ndarray, tensor: DeviceTensor) -> None:
    """Copy `tensor` into the contiguous `array`, after all the work submitted for it."""
    _run(tensor.buffer.device, _download, tensor, array)


def write_into(target: Tensor, array: np.ndarray) -> None:
    """The array is free again on return."""
    if isinstance(target, np.ndarray):
        target[...] = array
    else:
        _run(target.buffer.device, _upload, array, target)


def copy_on_device(pairs: Sequence[tuple[DeviceTensor, DeviceTensor]]) -> None:
    """Each source to its target, all on one device. An interrupt cannot come between them."""
    _run(pairs[0][0].buffer.device, _copy, pairs)


def _run(device: Device, work: Callable[..., None], *arguments: Any) -> None:
    pool = pool_of(device)
    try:
        pool.run(None, work, *arguments)
    except DriverError as error:
        if not (is_lack_of_memory(error) and pool.make_room()):
            raise
        pool.run(None, work, *arguments)


def _download(context: ExecutionContext, tensor: DeviceTensor, array: np.ndarray) -> None:
    if array.size:
        context.transfers.download(context.queue.use(tensor.buffer), array, tensor.offset_bytes)
        context.transfers.wait()
        tracing.count(downloads=1, waits=1)


def _upload(context: ExecutionContext, array: np.ndarray, tensor: DeviceTensor) -> None:
    if array.size:
        context.transfers.upload(array, context.queue.use(tensor.buffer), tensor.offset_bytes)
        context.queue.submit(flush=False)
        tracing.count(uploads=1)


def _copy(context: ExecutionContext, pairs: Sequence[tuple[DeviceTensor, DeviceTensor]]) -> None:
    queue = context.queue
    for source, target in pairs:
        start, to = source.offset_bytes, target.offset_bytes
        queue.copy(queue.use(source.buffer), start, queue.use(target.buffer), to, source.nbytes)
    queue.submit()
