"""The few OpenCL calls that every run makes. pyopencl would create an event for each, which takes time."""

import sys
from typing import Any

import cffi
import pyopencl as cl
from pyopencl import _cl

ffi = cffi.FFI()
ffi.cdef("""
    int clEnqueueNDRangeKernel(uintptr_t queue, uintptr_t kernel, unsigned rank, uintptr_t offset, size_t *items,
                               size_t *group, unsigned waits, uintptr_t wait_list, uintptr_t event);
    int clSetKernelArg(uintptr_t kernel, unsigned place, size_t size, const void *value);
    int clEnqueueWriteBuffer(uintptr_t queue, uintptr_t buffer, unsigned blocking, size_t offset, size_t size,
                             uintptr_t source, unsigned waits, uintptr_t wait_list, uintptr_t event);
    int clEnqueueReadBuffer(uintptr_t queue, uintptr_t buffer, unsigned blocking, size_t offset, size_t size,
                            uintptr_t target, unsigned waits, uintptr_t wait_list, uintptr_t *event);
    int clFinish(uintptr_t queue);
    int clFlush(uintptr_t queue);
""")
# These must come from the loader that pyopencl is linked against, which its wheels bring along except on Windows.
_library: Any = ffi.dlopen("OpenCL" if sys.platform == "win32" else _cl.__file__)
launch = _library.clEnqueueNDRangeKernel
set_argument = _library.clSetKernelArg
write = _library.clEnqueueWriteBuffer
read = _library.clEnqueueReadBuffer
finish = _library.clFinish
flush = _library.clFlush
_status_name: Any = cl.status_code.to_string


class DriverError(RuntimeError):
    def __init__(self, action: str, status: int) -> None:
        super().__init__(f"{action} failed: {_status_name(status, 'OpenCL status %d')}")


def check(status: int, action: str) -> None:
    if status:
        raise DriverError(action, status)
