"""The memory for a run's intermediate tensors. Every subgraph that runs in one execution context uses the same."""

from collections.abc import Hashable
from ctypes import addressof, c_uint8
from typing import Any
from weakref import WeakSet

from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.device.memory import DeviceBuffer, Pointer
from onnxruntime_ep_opencl.device.queue import Queue

_HEADROOM = 1.125  # so that slowly growing inputs do not reallocate on every run
_RUNS_BETWEEN_REVIEWS = 64
_IDLE_SECONDS = 10.0
_SLACK_BYTES = 64 << 10
_ZERO = c_uint8()


class Claim:
    """The most that one subgraph has needed of each slot, since its last review and in the period before."""

    def __init__(self, now: float, earlier: dict[Hashable, int] | None = None) -> None:
        self.nbytes: dict[Hashable, int] = {}
        self.earlier = earlier or {}
        self.runs, self.last_run = 0, now


class Scratch:
    """Slots grow on demand, and are given back once no claim needs half of one."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._slots: dict[Hashable, DeviceBuffer] = {}
        self._zeroed: set[Hashable] = set()
        self._claims: dict[Hashable, Claim] = {}
        self.claim = Claim(0)
        """That of the run in progress."""
        self.version = 0
        """Changes whenever a slot has gone."""
        self.needs_trim = False
        self.recordings: WeakSet[Any] = WeakSet()
        """They keep slots alive in the driver, so each is told to `discard` when one goes."""

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._slots.copy().values())

    def begin(self, owner: Hashable, now: float) -> None:
        claim = self._claims.get(owner) or self._claims.setdefault(owner, Claim(now))
        claim.runs, claim.last_run = claim.runs + 1, now
        if claim.runs > _RUNS_BETWEEN_REVIEWS:
            for other, theirs in self._claims.copy().items():
                if now - theirs.last_run > _IDLE_SECONDS:
                    self.forget(other)
            claim = self._claims[owner] = Claim(now, claim.nbytes)
            self.trim()
        self.claim = claim

    def slot(self, key: Hashable, nbytes: int, zeroed: bool = False) -> tuple[Pointer, int]:
        """Its memory, and the bytes claimed of it. A `zeroed` slot starts as zeros, and runs must leave it so."""
        claimed = self.claim.nbytes[key] = max(nbytes, self.claim.nbytes.get(key, 0))
        nbytes = claimed
        buffer = self._slots.get(key)
        if buffer is None or buffer.nbytes < nbytes:
            device = self._queue.device
            if buffer is not None:
                self._drop(key)
                nbytes = max(nbytes, min(int(nbytes * _HEADROOM), device.info.max_allocation_bytes))
            buffer = DeviceBuffer(device, nbytes)
            if zeroed:
                self._zeroed.add(key)
                handle = buffer.allocation.pointer.handle
                fill = driver.fill.call(self._queue.handle, handle, addressof(_ZERO), 1, 0, buffer.nbytes)
                self._queue.calls.append(fill)
            self._slots[key] = buffer
        return buffer.allocation.pointer, claimed

    def forget(self, owner: Hashable) -> None:
        """Any thread may call this at any time."""
        if self._claims.pop(owner, None):
            self.needs_trim = True

    def trim(self) -> None:
        self.needs_trim = False
        needed: dict[Hashable, int] = {}
        for claim in self._claims.copy().values():
            for key, nbytes in (*claim.nbytes.items(), *claim.earlier.items()):
                needed[key] = max(nbytes, needed.get(key, 0))
        for key, buffer in list(self._slots.items()):
            if key not in needed or buffer.nbytes > 2 * needed[key] + _SLACK_BYTES:
                self._drop(key)

    def drop_zeroed(self) -> None:
        for key in self._zeroed & self._slots.keys():
            self._drop(key)
        self._zeroed.clear()

    def clear(self) -> None:
        self._claims.clear()
        self.trim()

    def _drop(self, key: Hashable) -> None:
        self.version += 1
        for recording in list(self.recordings):
            recording.discard()
        queue, buffer = self._queue, self._slots[key]
        if (queue.in_flight or queue.calls) and not queue.device.closed:
            queue.held.append(buffer.allocation)
        del self._slots[key]
        buffer.release()
