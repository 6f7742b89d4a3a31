"""Where buffers lie on a device. Some drivers launch a fifth sooner with addresses, which they need not track."""

from collections.abc import Iterable, Sequence
from ctypes import addressof, byref, c_size_t, c_uint64, sizeof

import pyopencl as cl

from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.device.memory import Pointer
from onnxruntime_ep_opencl.device.queue import Queue

FINDER = "kernel void run(global ulong *found, global char *buffer) { found[get_global_id(0)] = (ulong)buffer; }"
_AT_ONCE = 1024
_WORD = sizeof(c_size_t)


class AddressFinder:
    def __init__(self, queue: Queue, program: cl.Program) -> None:
        """`program` is built from FINDER."""
        self._queue, self._kernel = queue, driver.Kernels([program])
        self._answers = cl.Buffer(queue.device.context, cl.mem_flags.READ_WRITE, _AT_ONCE * sizeof(c_uint64))
        answers = byref(c_size_t(self._answers.int_ptr))
        driver.check(driver.set_argument(self._kernel.handles[0], 0, c_size_t(_WORD), answers), "setting a buffer")

    def look_up(self, pointers: Iterable[Pointer]) -> None:
        """Give each its `address`."""
        unknown = [pointer for pointer in pointers if not pointer.address]
        for first in range(0, len(unknown), _AT_ONCE):
            self._find(unknown[first : first + _AT_ONCE])

    def _find(self, pointers: Sequence[Pointer]) -> None:
        queue, kernel, count = self._queue, self._kernel.handles[0].value, len(pointers)
        handles = (c_size_t * count)(*(pointer.handle for pointer in pointers))
        numbers, addresses = (c_size_t * (count + 1))(*range(count + 1)), (c_uint64 * count)()
        one = addressof(numbers) + _WORD
        for offset in range(0, count * _WORD, _WORD):
            queue.calls += (
                driver.set_argument_later.call(kernel, 1, _WORD, addressof(handles) + offset),
                driver.launch.call(queue.handle, kernel, 1, addressof(numbers) + offset, one, one),
            )
        answers = self._answers.int_ptr
        queue.calls.append(driver.read.call(queue.handle, answers, 1, 0, sizeof(addresses), addressof(addresses)))
        queue.wait()
        for pointer, address in zip(pointers, addresses, strict=True):
            pointer.address = address
