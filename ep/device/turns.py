"""Lets one queue at a time launch. Threads that interleave their launches spend their time at the driver's lock."""

import ctypes
from ctypes import addressof, c_bool, c_void_p

from onnxruntime_ep_opencl.device import driver

_python = ctypes.PyDLL("", handle=ctypes.pythonapi._handle)
_python.PyThread_allocate_lock.restype = c_void_p
_acquire = driver.Function(_python.PyThread_acquire_lock, "", None)
_release = driver.Function(_python.PyThread_release_lock, "", None)
_locks: dict[int, int] = {}
"""By the index of a device."""


class Turn:
    """One queue's use of its device's lock. It is taken and given back among the calls, without Python's lock."""

    def __init__(self, device: int) -> None:
        lock = _locks.get(device) or _locks.setdefault(device, _python.PyThread_allocate_lock())
        self._is_held = c_bool()
        self.take = _acquire.call(lock, 1) + driver.host_fill.call(addressof(self._is_held), 1, 1)
        self.end = driver.host_fill.call(addressof(self._is_held), 0, 1) + _release.call(lock)

    def give_back(self) -> None:
        """After one of the calls has failed."""
        if self._is_held:
            driver.issue([self.end])
