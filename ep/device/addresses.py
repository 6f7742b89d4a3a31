"""Where buffers lie on a device. Some drivers launch a fifth sooner with addresses, which they need not track."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import pyopencl as cl

from onnxruntime_ep_opencl.device import driver

if TYPE_CHECKING:
    from onnxruntime_ep_opencl.device.device import Device

FINDER = "kernel void run(global ulong *found, global char *buffer) { found[get_global_id(0)] = (ulong)buffer; }"
_AT_ONCE = 1024


class Addresses:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._known: dict[int, int] = {}
        self._finder: tuple[cl.Kernel, cl.Buffer] | None = None

    def of(self, handles: Sequence[cl.Buffer], finder: cl.Program) -> list[int]:
        """`finder` is built from FINDER. Hold the device's lock."""
        unknown = [handle for handle in handles if handle.int_ptr not in self._known]
        for first in range(0, len(unknown), _AT_ONCE):
            self._find(unknown[first : first + _AT_ONCE], finder)
        return [self._known[handle.int_ptr] for handle in handles]

    def _find(self, handles: Sequence[cl.Buffer], finder: cl.Program) -> None:
        queue, addresses = self._device.side_queue, np.zeros(len(handles), np.uint64)
        if self._finder is None:
            answers = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, _AT_ONCE * addresses.itemsize)
            self._finder = driver.kernel_of(finder), answers
        kernel, answers = self._finder
        kernel.set_arg(0, answers)
        for place, handle in enumerate(handles):
            kernel.set_arg(1, handle)
            cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,), (place,))
        cl.enqueue_copy(queue, addresses, answers)
        self._known.update(zip((handle.int_ptr for handle in handles), addresses.tolist(), strict=True))

    def release(self, handle: cl.Buffer) -> None:
        """Queued kernels may still use the address. A last command that names the buffer makes the driver wait."""
        if self._known.pop(handle.int_ptr, None):
            with suppress(RuntimeError, cl.Error):  # nothing runs on a device that is closed, lost or inherited
                self._device.check_usable()
                cl.enqueue_fill_buffer(self._device.queue, handle, np.zeros(1, np.uint8), 0, 1)
        handle.release()
