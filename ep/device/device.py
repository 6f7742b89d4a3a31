"""An open OpenCL device: the context that a process shares on it."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyopencl as cl

from onnxruntime_ep_opencl.device import driver, memory
from onnxruntime_ep_opencl.device.addresses import Addresses
from onnxruntime_ep_opencl.device.transfers import transfers_for
from onnxruntime_ep_opencl.kernels_cl.target.device_info import DeviceInfo
from onnxruntime_ep_opencl.kernels_cl.target.profiles import profile_for


class DeviceError(RuntimeError):
    """No device can be used; the message gives the cause and the remedy."""

    def __init__(self, message: str, faults: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.faults = faults
        """What went wrong on each device that was tried."""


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
    """One context and its in-order queues. Hold `lock` while using them."""

    def __init__(self, listed: ListedDevice, profile_name: str | None = None) -> None:
        self.listed = listed
        self.info = listed.info
        self.profile = profile_for(listed.info, profile_name)
        self.context = driver.create_context(listed.handle)
        self.queue = cl.CommandQueue(self.context)
        self.side_queue = cl.CommandQueue(self.context)
        """For what need not wait for the kernels in `queue`."""
        self.addresses = Addresses(self)
        self.lock = threading.RLock()
        self.closed = False
        self.on_close: list[Callable[[], None]] = []

    def prepare(self) -> None:
        """Set up now what the first run would wait for."""
        transfers_for(self)

    def check_usable(self) -> None:
        refuse_after_fork()
        if self.closed:
            raise DeviceError(f"the OpenCL device {self.info.name} was retired; create a new session to open it again")

    def close(self) -> None:
        """Release every buffer on the device. The next `open_device` makes a new context."""
        if self.closed or driver.is_inherited:
            return
        with self.lock:
            self.closed = True
            try:
                self.queue.finish()
            finally:
                for buffer in list(memory.live_buffers):
                    if buffer.device is self:
                        buffer.release()
                while self.on_close:
                    self.on_close.pop()()


def refuse_after_fork() -> None:
    if driver.is_inherited:
        raise DeviceError(
            "OpenCL drivers do not survive a fork, and this process was forked after one was loaded; "
            "start workers with multiprocessing's 'spawn' method, or create the first session after the fork"
        )
