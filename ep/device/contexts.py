"""Execution contexts: all that a run needs to itself. Runs that overlap get one each, and so need no common lock."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any
from weakref import WeakSet

from onnxruntime_ep_opencl.common.threads import uninterrupted
from onnxruntime_ep_opencl.device import driver, memory
from onnxruntime_ep_opencl.device.addresses import AddressFinder
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.device.queue import Queue, check_status, check_survived
from onnxruntime_ep_opencl.device.scratch import Scratch
from onnxruntime_ep_opencl.device.transfers import STAGING_BYTES, Transfers

LONG_SECONDS = 0.04
"""Runs that take longer give way to new ones."""
_YOUNG_SECONDS = 0.1
_MOST_CONTEXTS = 32
_SHARE_OF_MEMORY = 0.25  # for all the contexts, beyond which runs take turns
_IDLE_SECONDS = 5.0
_IN_USE_SECONDS = 0.5
_POLL_SECONDS = 0.001
_pools: dict[Device, ContextPool] = {}
_pools_lock = threading.RLock()


class ExecutionContext:
    """Queues, pinned memory and scratch memory. Each plan also keeps its kernels' arguments by context."""

    def __init__(self, device: Device) -> None:
        self.queue = Queue(device)
        self.side_queue = Queue(device)
        """For what need not wait for the kernels in `queue`."""
        # Staging would only add a copy where the memory is the host's, unless kernels use the pinned memory itself.
        is_direct = device.info.is_cpu or (device.info.has_unified_memory and not device.profile.overlaps_uploads)
        self.transfers = Transfers(self.queue, self.side_queue, not is_direct)
        self.scratch = Scratch(self.queue)
        self.address_finder: AddressFinder | None = None
        self.is_clean = True
        """False from the start of a run until it has succeeded, or has been cleaned up after."""
        self.last_run, self.last_end, self.last_thread = 0.0, 0.0, 0
        self.work = 0, 0
        """What it runs or ran last: the id of a plan, and its work-groups."""
        self.paused_seconds = 0.0
        """All that its runs have spent giving way."""

    def may_be_shorter_than(self, other: ExecutionContext) -> bool:
        """Like runs that gave way to each other would starve the oldest."""
        return self.work[0] != other.work[0] or 2 * self.work[1] < other.work[1]

    def reset(self) -> None:
        self.transfers.abandon()
        self.scratch.drop_zeroed()
        self.scratch.trim()
        self.is_clean = True

    def empty(self) -> None:
        self.transfers.abandon()
        self.scratch.clear()


class _Habit(threading.local):
    context: ExecutionContext | None = None
    """This thread's last. Its kernels are ready, and device tensors that stay in one queue need no waiting."""


class ContextPool:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.contexts: list[ExecutionContext] = []
        self._add_context().transfers.pin()
        self._busy: dict[object, ExecutionContext] = {}
        """By a token of the holder's. An interrupt could leave a lock held, so there is none."""
        self._habit = _Habit()
        self.users: WeakSet[Any] = WeakSet()
        """They hold kernels, which keep the OpenCL context alive. Each is told to `close` when the device does."""
        self._takes_turns = False
        self._timer: threading.Timer | None = None
        device.on_close.insert(0, self._close)
        device.on_low_memory.append(lambda: self._for_idle(ExecutionContext.empty))

    def run[Result](self, owner: Hashable, work: Callable[..., Result], *arguments: Any) -> Result:
        """Call `work` with a context and the arguments. Scratch memory is claimed for `owner`, unless that is None."""
        self._device.check_usable()  # a forked child may have inherited contexts that stay busy
        token, busy = object(), self._busy
        try:
            context = self._take(token)
            context.last_run = start = time.perf_counter()
            if len(busy) > 1:
                for other in list(busy.values()):
                    if start - other.last_run > LONG_SECONDS / 2:
                        other.queue.checkpoint.request()
            context.transfers.spinning.begin_run(start)
            context.last_thread = threading.get_ident()
            if not context.is_clean:
                context.reset()
            context.is_clean = False
            try:
                if context.scratch.needs_trim:
                    context.scratch.trim()
                if owner is not None:
                    context.scratch.begin(owner, start)
                result = work(context, *arguments)
            except BaseException as error:
                if isinstance(error, driver.DriverError | MemoryError):
                    context.scratch.forget(owner)
                context.reset()
                raise
            context.is_clean = True
            context.last_end = end = time.perf_counter()
            context.transfers.spinning.end_run(end)
            return result
        finally:
            busy.pop(token, None)

    def step_aside(self) -> None:
        """Before a build: leave the contexts that other threads are using to them, or they would set up new ones."""
        thread, cutoff = threading.get_ident(), time.perf_counter() - _IN_USE_SECONDS
        for context in filter(None, [self._habit.context, *self.contexts]):
            if context not in self._busy.values() and (context.last_thread == thread or context.last_end < cutoff):
                self._habit.context = context
                return
        if self.contexts and not self._takes_turns:
            self._habit.context = self._one_more()

    def _claim(self, token: object, context: ExecutionContext, alone: bool = False) -> bool:
        """Each claimant shows itself before it looks for others, so no two can succeed."""
        busy = self._busy
        busy[token] = context
        if len(busy) == 1 or (not alone and list(busy.values()).count(context) == 1):
            return True
        del busy[token]
        return False

    def _take(self, token: object) -> ExecutionContext:
        context = self._habit.context
        while context is None or not self._claim(token, context, self._takes_turns):
            self._device.check_usable()
            context = self._habit.context = self._another()
            if context is None:
                time.sleep(_POLL_SECONDS)
        if self._device.closed:
            self._device.check_usable()
        if self._timer is None and (self._takes_turns or context is not self.contexts[0]):
            self._review_later()
        return context

    def _another(self) -> ExecutionContext | None:
        taken = list(self._busy.values())
        if self._device.closed or (taken and self._takes_turns):
            return None
        for context in self.contexts:
            if context not in taken:
                return context
        return self._one_more()

    def _one_more(self) -> ExecutionContext | None:
        each = STAGING_BYTES + max(context.scratch.nbytes for context in self.contexts)
        affordable = _SHARE_OF_MEMORY * self._device.info.memory_bytes // each
        if len(self.contexts) >= min(max(affordable, 2), _MOST_CONTEXTS):
            return None
        return self._add_context()

    def _add_context(self) -> ExecutionContext:
        self.contexts.append(context := ExecutionContext(self._device))
        context.queue.give_way = partial(self._give_way, context)
        return context

    def _give_way(self, context: ExecutionContext) -> None:
        """Leave the device to the runs that have just started, until they end or prove to be long too."""
        context.queue.checkpoint.request(False)
        deadlines = {
            token: other.last_run + _YOUNG_SECONDS
            for token, other in self._busy.copy().items()
            if other.last_run > context.last_run + LONG_SECONDS / 2 and other.may_be_shorter_than(context)
        }
        start = time.perf_counter()
        while any(token in self._busy and time.perf_counter() < end for token, end in deadlines.items()):
            time.sleep(_POLL_SECONDS)
        context.paused_seconds += time.perf_counter() - start

    def synchronize(self) -> None:
        """Wait for all the work that has been submitted."""
        self._device.check_usable()
        fences = [fence for context in self.contexts for fence in list(context.queue.in_flight)]
        try:
            driver.issue([fence.wait for fence in fences])
        except driver.DriverError as error:
            check_survived(self._device, error)
        for fence in fences:
            check_status(self._device, fence.event)

    def forget(self, owner: Hashable) -> None:
        """Give back the scratch memory that only `owner` needed."""
        for context in self.contexts:
            context.scratch.forget(owner)
        self._for_idle(_trim)

    def make_room(self) -> bool:
        """After a lack of memory: free all scratch memory, and let runs take turns for a while. Could that help?"""
        if len(self.contexts) <= 1 and not any(context.scratch.nbytes for context in self.contexts):
            return False
        self._takes_turns = True

        def empty_all(own: ExecutionContext) -> None:
            own.empty()
            self._for_idle(ExecutionContext.empty)

        self.run(None, empty_all)
        return True

    def _for_idle(self, work: Callable[[ExecutionContext], None]) -> None:
        token = object()
        for context in () if driver.is_inherited else self.contexts:
            try:
                if self._claim(token, context) and not self._device.closed:
                    work(context)
            finally:
                self._busy.pop(token, None)

    def _review_later(self) -> None:
        timer = threading.Timer(_IDLE_SECONDS, self._review)
        timer.name, timer.daemon = "opencl", True
        self._timer = timer
        try:
            if threading.main_thread().is_alive():  # no thread starts once the interpreter is exiting
                timer.start()
        except BaseException:  # such as an interrupt
            self._timer = None
            raise

    def _review(self) -> None:
        """Empty the contexts that a burst of threads has left behind, but for the one used last."""
        if threading.current_thread() is not self._timer:  # threads that raced have each started one
            return
        latest = max(self.contexts, key=lambda context: context.last_run, default=None)
        cutoff = time.perf_counter() - _IDLE_SECONDS

        def empty_if_unused(context: ExecutionContext) -> None:
            if context is not latest and 0 < context.last_run < cutoff:
                context.empty()
                context.transfers.unpin()
                context.last_run = 0

        self._for_idle(empty_if_unused)
        self._takes_turns, self._timer = False, None
        if not self._device.closed and sum(context.last_run > 0 for context in self.contexts) > 1:
            self._review_later()

    def _close(self) -> None:
        while self._busy:
            time.sleep(_POLL_SECONDS)
        for context in self.contexts:
            context.empty()
            context.transfers.unpin()
            context.queue.give_way = lambda: None  # which ends a cycle of references
        self.contexts, self._habit = [], _Habit()
        for user in list(self.users):
            user.close()
        memory.release_all(self._device)
        _pools.pop(self._device, None)


def _trim(context: ExecutionContext) -> None:
    if context.scratch.needs_trim:
        context.transfers.abandon()
        context.scratch.trim()


def pool_of(device: Device) -> ContextPool:
    if pool := _pools.get(device):
        return pool
    device.check_usable()
    return uninterrupted(partial(_create_pool, device))


def _create_pool(device: Device) -> ContextPool:
    with _pools_lock:
        return _pools.get(device) or _pools.setdefault(device, ContextPool(device))
