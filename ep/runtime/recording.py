"""Decides by trial whether a plan whose arguments have settled is replayed from a command buffer."""

import statistics
from collections.abc import Callable

from onnxruntime_ep_opencl.device.command_buffers import CommandBuffer
from onnxruntime_ep_opencl.device.driver import DriverError

FEWEST_LAUNCHES = 8
_RUNS_TO_SETTLE = 50
_TRIALS = 25
_WORTH_IT = 0.98


class Recording:
    """For short runs that wait for the device, and so can be timed."""

    def __init__(self) -> None:
        self._times: tuple[list[float], list[float]] = [], []
        """Of plain launches and of the command buffer, which take turns during the trial."""
        self._is_faster: bool | None = None
        self._is_replaying = False
        self.discard()

    def discard(self) -> None:
        """An argument or a size is about to change."""
        self._buffer: CommandBuffer | None = None
        self._settled_runs = 0

    @property
    def is_final(self) -> bool:
        """Whether `call` gives the same until the next `discard`."""
        return self._is_faster is False or bool(self._is_faster and self._buffer)

    def call(self, record: Callable[[], CommandBuffer]) -> bytes | None:
        """What to issue in place of the launches, if anything."""
        if self._is_replaying:  # the last replay never ended well
            self._is_faster, self._is_replaying, self._buffer = False, False, None
        if self._is_faster is False:
            return None
        if self._buffer is None:
            self._settled_runs += 1
            if self._settled_runs == _RUNS_TO_SETTLE:
                try:
                    self._buffer = record()
                except DriverError:
                    self._is_faster = False
            return None
        self._is_replaying = self._is_faster or len(self._times[1]) < len(self._times[0])
        return self._buffer.call if self._is_replaying else None

    def note(self, seconds: float) -> None:
        was_replayed, self._is_replaying = self._is_replaying, False
        if self._is_faster is None and self._buffer is not None:
            self._times[was_replayed].append(seconds)
            if len(self._times[1]) >= _TRIALS:
                plain, replayed = map(statistics.median, self._times)
                self._is_faster = replayed < _WORTH_IT * plain
                if not self._is_faster:
                    self.discard()
