"""An in-order command queue whose commands are collected, and then issued together."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from ctypes import addressof, c_void_p
from operator import attrgetter
from typing import Any

import pyopencl as cl

from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.device.device import Device, DeviceError
from onnxruntime_ep_opencl.device.memory import Allocation, DeviceBuffer, Pointer, allocations_of
from onnxruntime_ep_opencl.device.turns import Turn

MOST_IN_FLIGHT = 4
"""Submissions that the host may be ahead of the device."""
_FENCES, _POINTER = attrgetter("fences"), attrgetter("pointer")
_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS
_AFTER_A_FAILED_COMMAND = cl.status_code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST


class Fence:
    """The end of one submission. It holds what the commands use."""

    __slots__ = ("_handle", "event", "held", "is_done", "wait")

    def __init__(self, event: cl.Event, held: list[Any]) -> None:
        self.event, self.held, self.is_done = event, held, False
        self._handle = c_void_p(event.int_ptr)
        self.wait = driver.wait_for.call(1, addressof(self._handle))


class Queue:
    """For one thread at a time. Append prepared calls to `calls`, and `submit` them."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.opencl = cl.CommandQueue(device.context)
        self.handle = self.opencl.int_ptr
        self.calls: list[bytes] = []
        self.held: list[Any] = []
        """What must live until the calls have been carried out."""
        self.in_flight: deque[Fence] = deque()
        self.flush, self.finish = driver.flush.call(self.handle), driver.finish.call(self.handle)
        self.checkpoint, self.turn = driver.Checkpoint(), Turn(device.listed.index)
        self.give_way: Callable[[], None] = lambda: None
        """Called where a pause was requested."""
        self._used: dict[DeviceBuffer, Allocation] = {}
        """None of these is recycled before it has its fence."""
        self.created: list[tuple[Callable[[c_void_p], object], c_void_p]] = []
        """The handles that the calls create, and what releases each."""
        self._marker = c_void_p()
        self._mark = driver.mark.call(self.handle, 0, 0, addressof(self._marker))

    def use(self, buffer: DeviceBuffer) -> Pointer:
        """For a buffer that other queues may use too. The calls that follow wait for what they have submitted."""
        if allocation := self._used.get(buffer):
            return allocation.pointer
        allocation = buffer.allocation
        fences = allocation.fences
        if len(fences) > (self in fences):
            for queue, fence in fences.copy().items():
                if queue is not self and not fence.is_done:
                    self.calls.append(fence.wait)
                    self.held.append(fence)
        self._used[buffer] = allocation
        return allocation.pointer

    def use_all(self, buffers: Collection[DeviceBuffer]) -> list[Pointer]:
        """A decoder has dozens, which one queue usually has to itself."""
        self.device.check_usable()
        allocations = allocations_of(buffers)
        if not set().union(*map(_FENCES, allocations)) <= {self}:
            return list(map(self.use, buffers))
        self._used.update(zip(buffers, allocations, strict=True))
        return list(map(_POINTER, allocations))

    def new_handle(self, release: Callable[[c_void_p], object]) -> c_void_p:
        """Room for a handle that one of the calls creates for the others."""
        self.created.append((release, handle := c_void_p()))
        return handle

    def copy(self, source: Pointer, start: int, target: Pointer, to: int, nbytes: int) -> None:
        if nbytes:
            self.calls.append(driver.copy.call(self.handle, source.handle, target.handle, start, to, nbytes))

    def issue(self) -> None:
        """Hand the calls to the driver. `submit` or `wait` must still follow."""
        calls, self.calls = self.calls, []
        try:
            driver.issue(calls, self.give_way)
        except driver.DriverError as error:
            self.turn.give_back()
            check_survived(self.device, error)
            raise
        finally:
            while self.created:
                release, handle = self.created.pop()
                if handle:
                    release(handle)
                    handle.value = None

    def _end_with_event(self) -> None:
        """The last command's own, if possible: a marker is one more command for the device."""
        calls = self.calls
        place = -2 if calls and calls[-1] is self.turn.end else -1
        if calls and (last := driver.with_event(calls[place], self.handle, addressof(self._marker))):
            calls[place] = last
        else:
            calls.append(self._mark)

    def submit(self, flush: bool = True) -> None:
        """Start the calls, and wait only if the device is far behind. Without `flush`, they may start with the next."""
        in_flight = self.in_flight
        self._end_with_event()
        if is_full := len(in_flight) >= MOST_IN_FLIGHT:
            self.calls += (self.flush, in_flight[0].wait)
        elif flush:
            self.calls.append(self.flush)
        fence = Fence(self._issue_marked(), [self.held, used := list(self._used.values())])
        in_flight.append(fence)
        for allocation in used:
            allocation.fences[self] = fence
        self.held, self._used = [], {}
        if is_full:
            self._retire()

    def wait(self) -> None:
        """Carry out the calls and all before them."""
        self.end()
        self.carry_out()

    def end(self, then: Sequence[bytes] = (), meanwhile: Sequence[bytes] = ()) -> None:
        """Add the wait for the device, and calls that only involve the host `meanwhile` and `then`."""
        self._end_with_event()
        self.calls += (*meanwhile, self.finish, *then)

    def carry_out(self) -> None:
        """The calls, after `end`."""
        check_status(self.device, self._issue_marked())
        while self.in_flight:
            self._retire()
        self.held.clear()
        self._used.clear()

    def abandon(self) -> None:
        """Drop the calls that have not been issued, and let the device come to rest."""
        self.turn.give_back()
        self.calls.clear()
        self._drop_marker()
        with suppress(DeviceError):
            self.wait()
        self._drop_marker()
        self.held, self._used = [], {}
        while self.in_flight:
            self.in_flight.pop().held.clear()

    def _issue_marked(self) -> cl.Event:
        self.issue()
        return self._take_marker()

    def _take_marker(self) -> cl.Event:
        handle, self._marker.value = self._marker.value, None
        return cl.Event.from_int_ptr(handle or 0, False)

    def _drop_marker(self) -> None:
        """That of a submission which failed or was interrupted. It would keep the OpenCL context alive."""
        if self._marker:
            self._take_marker()

    def _retire(self) -> None:
        fence = self.in_flight[0]
        check_status(self.device, fence.event)
        fence.is_done = True
        fence.held.clear()
        self.in_flight.popleft()


def check_status(device: Device, event: cl.Event) -> None:
    """A failed command fails those behind it. `clFinish` need not say so: only their events do."""
    status: Any = event.get_info(_STATUS)
    if status < 0:
        device.lose(str(driver.DriverError(driver.WAITING, status)))
    if device.closed:
        device.check_usable()


def check_survived(device: Device, error: driver.DriverError) -> None:
    """A call that was refused harms nothing. One that met a failed command costs the context."""
    if error.action == driver.WAITING or error.status == _AFTER_A_FAILED_COMMAND:
        device.lose(str(error))
        device.check_usable()
