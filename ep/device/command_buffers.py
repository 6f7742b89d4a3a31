"""Launches recorded with `cl_khr_command_buffer`, which some drivers replay sooner than they take them one by one."""

import ctypes
from collections.abc import Iterable
from ctypes import byref, c_int, c_uint, c_void_p
from functools import cache
from typing import Any

import pyopencl as cl

from onnxruntime_ep_opencl.common.finalizers import on_collection
from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.device.queue import Queue

_ACTION = "recording launches"


class _Functions:
    def __init__(self, platform: cl.Platform) -> None:
        def find(name: str, result: Any = c_int) -> Any:
            return ctypes.PYFUNCTYPE(result)(driver.extension_function(platform, name))

        self.create = find("clCreateCommandBufferKHR", c_void_p)
        self.add_launch = find("clCommandNDRangeKernelKHR")
        self.finalize = find("clFinalizeCommandBufferKHR")
        self.release = find("clReleaseCommandBufferKHR")
        self.enqueue = driver.Function(find("clEnqueueCommandBufferKHR"), "a launch")


_functions_of = cache(_Functions)


class CommandBuffer:
    """It keeps the arguments that the kernels have now. It must have finished before it is enqueued again."""

    def __init__(self, queue: Queue, launches: Iterable[tuple[int, int, int]]) -> None:
        """Each launch is a kernel, and the addresses of its work-items and its group size."""
        functions, status = _functions_of(queue.device.listed.handle.platform), c_int()
        handle = c_void_p(functions.create(1, byref(c_void_p(queue.handle)), None, byref(status)))
        driver.check(status.value, _ACTION)
        on_collection(self, functions.release, [(handle,)])
        after = None
        for kernel, *sizes in launches:
            point = byref(c_uint())
            arguments = None, None, c_void_p(kernel), 1, None, *map(c_void_p, sizes), int(after is not None), after
            driver.check(functions.add_launch(handle, *arguments, point, None), _ACTION)
            after = point
        driver.check(functions.finalize(handle), _ACTION)
        self.call = functions.enqueue.call(0, 0, handle.value or 0)
