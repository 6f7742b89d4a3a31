"""An open OpenCL device: the context that a process shares on it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyopencl as cl

from onnxruntime_ep_opencl.common.threads import Background
from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.kernels_cl.target.device_info import DeviceInfo
from onnxruntime_ep_opencl.kernels_cl.target.profiles import profile_for

_CLEAN_UP_SECONDS = 0.05


class DeviceError(RuntimeError):
    """No device can be used; the message gives the cause and the remedy."""

    def __init__(self, message: str, faults: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.faults = faults
        """What went wrong on each device that was tried."""


class DeviceLost(DeviceError):
    """A command failed, after which OpenCL promises nothing of the context or of its memory."""


@dataclass(frozen=True)
class ListedDevice:
    """A device that a driver lists. It may or may not work."""

    index: int
    position: tuple[int, int]
    """Its platform's place among the platforms, and its own on that platform."""
    handle: cl.Device
    info: DeviceInfo
    driver: str
    identity: str
    """Changes whenever built programs might no longer fit."""

    @property
    def kind(self) -> str:
        if self.info.is_cpu:
            return "cpu"
        return "gpu" if self.handle.type & cl.device_type.GPU else "accelerator"

    def __str__(self) -> str:
        return f"{self.index}: {self.info.name} ({self.kind}, {self.driver})"


class Device:
    """One OpenCL context, which all threads share. Its queues belong to the execution contexts."""

    def __init__(self, listed: ListedDevice, profile_name: str | None = None) -> None:
        self.listed = listed
        self.info = listed.info
        self.profile = profile_for(listed.info, profile_name)
        self._context: cl.Context | None = driver.create_context(listed.handle)
        self.closed = False
        self.failure: str | None = None
        """What closed it, unless the program did."""
        self.on_close: list[Callable[[], None]] = []
        """Called in order. The first waits for the runs in progress."""
        self.on_low_memory: list[Callable[[], None]] = []
        self._successor: Device | None = None
        self._renewing = threading.RLock()

    @property
    def context(self) -> cl.Context:
        if (context := self._context) is None:
            self.check_usable()
        assert context is not None
        return context

    def check_usable(self) -> None:
        if driver.is_inherited:
            refuse_after_fork()
        if self.closed:
            if self.failure:
                raise DeviceLost(f"{self.failure}; the contents of tensors on the device {self.info.name} were lost")
            raise DeviceError(f"the OpenCL device {self.info.name} was retired; create a new session to open it again")

    def close(self) -> None:
        """Release every buffer on the device. The next `open_device` makes a new context."""
        if not (self.closed or driver.is_inherited):
            self.closed = True
            self._clean_up()

    def lose(self, failure: str) -> None:
        """Give up the context. `current` makes a fresh one."""
        if not self.closed:
            self.failure, self.closed = failure, True

    def current(self) -> Device:
        """This device, or the one that has taken its place since it was lost."""
        device = self
        while device.failure and not driver.is_inherited:
            device = device._successor or device._renew()
        return device

    def _renew(self) -> Device:
        with self._renewing:
            if self._successor is None:
                Background(self._clean_up).wait(_CLEAN_UP_SECONDS)  # a run on the old context may be in a long build
                successor = Device(self.listed)
                successor.profile = self.profile
                self._successor = successor
            return self._successor

    def _clean_up(self) -> None:
        callbacks, self.on_close, self.on_low_memory = self.on_close, [], []
        for callback in callbacks:
            callback()
        self._context = None  # a GPU's takes much memory, and sessions may refer to this device for long


def refuse_after_fork() -> None:
    if driver.is_inherited:
        raise DeviceError(
            "OpenCL drivers do not survive a fork, and this process was forked after one was loaded; "
            "start workers with multiprocessing's 'spawn' method, or create the first session after the fork"
        )
