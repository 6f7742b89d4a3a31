"""Issues a long run in slices. Many devices work in the order of submission, and others would wait for all of it."""

from collections.abc import Sequence
from ctypes import addressof

from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.device.contexts import LONG_SECONDS
from onnxruntime_ep_opencl.device.queue import Queue

_SLICE_SECONDS = 0.01
_UNKNOWN_SECONDS = 0.2


class Pace:
    """How long a plan takes, judging by its last timed run and its work-groups."""

    def __init__(self) -> None:
        self._seconds, self._groups = _UNKNOWN_SECONDS, 0

    def note(self, seconds: float, groups: int) -> None:
        self._seconds, self._groups = seconds, groups

    def slices(self, groups: int) -> int:
        """0 for a short run."""
        seconds = self._seconds * groups / self._groups if self._groups else self._seconds
        return int(seconds / _SLICE_SECONDS) if seconds > LONG_SECONDS else 0


def launch_in_slices(queue: Queue, launches: Sequence[bytes], slices: int) -> None:
    """The next slice is always queued while the host waits, so the device has no gaps unless the run gives way."""
    step, wait_for_last = max(len(launches) // slices, 1), b""
    for first in range(0, len(launches), step):
        queue.calls += launches[first : first + step]
        if first + step < len(launches):
            end = addressof(queue.new_handle(driver.release_event))
            mark = driver.mark.call(queue.handle, 0, 0, end)
            queue.calls += (mark, queue.flush, wait_for_last, queue.checkpoint.pause_point)
            wait_for_last = driver.wait_for.call(1, end)
