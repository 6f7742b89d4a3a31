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

type Place = Callable[[int, tuple[int, ...], np.dtype], Tensor]
"""Gives the destination of an output, by its number, shape and type."""
type RunBody = Callable[[list[Tensor], Place], None]
_MOST_HOST_ELEMENTS = 8
_MOST_LEFT = 2**30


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

    def extended(self, iterations: int) -> DeviceTensor:
        """The room for so many more."""
        before = self.tensor
        self.cut(before.shape[0] + iterations)
        if self.tensor.nbytes > before.buffer.nbytes:
            device, needed = before.buffer.device, self.tensor.nbytes
            room = max(needed, min(2 * needed, device.info.max_allocation_bytes))
            self.tensor = replace(self.tensor, buffer=DeviceBuffer(device, room, recycled=True))
            self._queue.copy(self._queue.use(before.buffer), 0, self._queue.use(self.tensor.buffer), 0, before.nbytes)
        return replace(self.tensor, offset_bytes=before.nbytes, shape=(iterations, *before.shape[1:]))

    def cut(self, iterations: int) -> None:
        self.tensor = replace(self.tensor, shape=(iterations, *self.tensor.shape[1:]))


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
    """Many iterations at a time, unless their plan gives no outputs: then one by one."""
    count, *given = operands
    assert isinstance(count, np.ndarray)
    carried, slices_end = len(loop.carried), len(loop.carried) + len(loop.sliced)
    state, sliced, fixed = given[:carried], given[carried:slices_end], given[slices_end:]
    spares: dict[int, Tensor] = {}
    following: list[Tensor] = []
    stacks: dict[int, _Stack] = {}
    done = np.zeros((), np.int64)

    def place(number: int, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
        if number < carried:
            following.append(new_tensor(queue.device, shape, dtype, spares.get(number)))
            return following[-1]
        if number == len(loop.outputs):
            return done
        iterations, *own = shape if are_many else (1, *shape)
        if number not in stacks:
            stacks[number] = _Stack(queue, tuple(own), dtype)
        if own != (first := list(stacks[number].tensor.shape[1:])):
            raise InputError(f"{loop.title}: the output of one iteration has the shape {own} instead of {first}")
        return replace(stacks[number].extended(iterations), shape=shape)

    iteration, last, are_many = 0, count.item(), True
    while iteration < last and (not loop.has_condition or _is_true(state[0], loop)):
        if are_many:
            numbers = [np.empty((number, 0), np.uint8) for number in (iteration, min(last - iteration, _MOST_LEFT))]
            run_body([*state, *sliced, *fixed, *numbers], place)
            if not (are_many := bool(done)):
                continue
        else:
            counter = [np.array(iteration, np.int64)] if loop.counter else []
            run_body([*state, *(_slice(tensor, iteration) for tensor in sliced), *fixed, *counter], place)
        if iteration:  # an initial value may share its buffer with a tensor that is read after the loop
            spares = dict(enumerate(state))
        state, following = following, []
        iteration += done.item() if are_many else 1
        if are_many:
            done[()] = 0
            for stack in stacks.values():
                stack.cut(iteration)
    return (
        [*state, *(stack.tensor for stack in stacks.values())] if stacks else [*state, *map(empty_stack, loop.stacked)]
    )


def _is_true(condition: Tensor, loop: Loop) -> bool:
    if not isinstance(condition, np.ndarray) or condition.size != 1:
        raise InputError(f"{loop.title}: a condition of shape {list(condition.shape)} should be a scalar")
    return bool(condition.item())
