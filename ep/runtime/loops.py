"""Runs the nodes that have plans of their own: the iterations of a loop, or an If."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.device.memory import DeviceBuffer, DeviceTensor, Tensor
from onnxruntime_ep_opencl.device.queue import Queue
from onnxruntime_ep_opencl.partition.graph.errors import InputError
from onnxruntime_ep_opencl.partition.ir.loop import Loop, Region, empty_stack

Place = Callable[[int, tuple[int, ...], np.dtype], Tensor]
"""Gives the destination of an output, by its number, shape and type."""
RunBody = Callable[[list[Tensor], Place], None]
_MOST_HOST_ELEMENTS = 8


def new_tensor(device: Device, shape: tuple[int, ...], dtype: np.dtype, spare: Tensor | None = None) -> Tensor:
    """Counters, sizes and conditions pass through the host, which is likely to need them."""
    size = math.prod(shape)
    if dtype.kind != "f" and size <= _MOST_HOST_ELEMENTS:
        return np.empty(shape, dtype)
    if isinstance(spare, DeviceTensor) and spare.buffer.nbytes >= size * dtype.itemsize:
        return DeviceTensor(spare.buffer, 0, shape, dtype)
    return DeviceTensor(DeviceBuffer(device, size * dtype.itemsize, recycled=True), 0, shape, dtype)


def _slice(tensor: Tensor, number: int) -> Tensor:
    if isinstance(tensor, np.ndarray):
        return tensor[number, ...]
    return replace(tensor, offset_bytes=number * tensor.nbytes // tensor.shape[0], shape=tensor.shape[1:])


class _Stack:
    """One output of all the iterations so far, in a buffer that doubles whenever it is full."""

    def __init__(self, queue: Queue, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._queue = queue
        self.tensor = DeviceTensor(DeviceBuffer(queue.device, 0, recycled=True), 0, (0, *shape), dtype)

    def next_slice(self) -> Tensor:
        before, iterations = self.tensor, self.tensor.shape[0]
        self.tensor = replace(before, shape=(iterations + 1, *before.shape[1:]))
        if self.tensor.nbytes > before.buffer.nbytes:
            device, needed = before.buffer.device, self.tensor.nbytes
            room = max(needed, min(2 * needed, device.info.max_allocation_bytes))
            self.tensor = replace(self.tensor, buffer=DeviceBuffer(device, room, recycled=True))
            self._queue.copy(self._queue.use(before.buffer), 0, self._queue.use(self.tensor.buffer), 0, before.nbytes)
        return _slice(self.tensor, iterations)


def iterate(region: Region, operands: Sequence[Tensor], queue: Queue, run_body: RunBody) -> list[Tensor]:
    """Its results."""
    if isinstance(region, Loop):
        return _iterate(region, operands, queue, run_body)
    results: list[Tensor] = []

    def place(number: int, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        results.append(new_tensor(queue.device, shape, dtype))
        return results[-1]

    run_body(list(operands), place)
    return results


def _iterate(loop: Loop, operands: Sequence[Tensor], queue: Queue, run_body: RunBody) -> list[Tensor]:
    count, *given = operands
    assert isinstance(count, np.ndarray)
    carried, slices_end = len(loop.carried), len(loop.carried) + len(loop.sliced)
    state, sliced, fixed = given[:carried], given[carried:slices_end], given[slices_end:]
    spares: dict[int, Tensor] = {}
    following: list[Tensor] = []
    stacks: dict[int, _Stack] = {}

    def place(number: int, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        if number < carried:
            following.append(new_tensor(queue.device, shape, dtype, spares.get(number)))
            return following[-1]
        if number not in stacks:
            stacks[number] = _Stack(queue, shape, dtype)
        if shape != (first := stacks[number].tensor.shape[1:]):
            raise InputError(
                f"{loop.title}: the output of one iteration has the shape {list(shape)} instead of {list(first)}"
            )
        return stacks[number].next_slice()

    for iteration in range(count.item()):
        if loop.has_condition and not _is_true(state[0], loop):
            break
        counter = [np.array(iteration, np.int64)] if loop.counter else []
        run_body([*state, *(_slice(tensor, iteration) for tensor in sliced), *fixed, *counter], place)
        if iteration:  # an initial value may share its buffer with a tensor that is read after the loop
            spares = dict(enumerate(state))
        state, following = following, []
    return (
        [*state, *(stack.tensor for stack in stacks.values())] if stacks else [*state, *map(empty_stack, loop.stacked)]
    )


def _is_true(condition: Tensor, loop: Loop) -> bool:
    if not isinstance(condition, np.ndarray) or condition.size != 1:
        raise InputError(f"{loop.title}: a condition of shape {list(condition.shape)} should be a scalar")
    return bool(condition.item())
