"""The OpenCL calls that are made without pyopencl.

It would create an event for each call of a run, and keep other threads waiting while a driver starts.
"""

import os
import sys
from collections.abc import Sequence
from typing import Any

import cffi
import pyopencl as cl
from pyopencl import _cl

ffi = cffi.FFI()
ffi.cdef("""
    int clEnqueueNDRangeKernel(uintptr_t queue, uintptr_t kernel, unsigned rank, size_t *offset, size_t *items,
                               size_t *group, unsigned waits, uintptr_t wait_list, uintptr_t event);
    int clSetKernelArg(uintptr_t kernel, unsigned place, size_t size, const void *value);
    int clEnqueueWriteBuffer(uintptr_t queue, uintptr_t buffer, unsigned blocking, size_t offset, size_t size,
                             uintptr_t source, unsigned waits, uintptr_t wait_list, uintptr_t event);
    int clEnqueueReadBuffer(uintptr_t queue, uintptr_t buffer, unsigned blocking, size_t offset, size_t size,
                            uintptr_t target, unsigned waits, uintptr_t wait_list, uintptr_t *event);
    int clFinish(uintptr_t queue);
    int clFlush(uintptr_t queue);
    int clGetPlatformIDs(unsigned room, uintptr_t platforms, unsigned *count);
    uintptr_t clCreateContext(uintptr_t properties, unsigned count, uintptr_t *devices, uintptr_t notify,
                              uintptr_t user_data, int *status);
    int clBuildProgram(uintptr_t program, unsigned count, uintptr_t devices, const char *flags, uintptr_t notify,
                       uintptr_t user_data);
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
is_inherited = False
"""Whether this process was forked after a driver was loaded."""


class DriverError(RuntimeError):
    def __init__(self, action: str, status: int, log: str = "") -> None:
        super().__init__(f"{action} failed: {_status_name(status, 'OpenCL status %d')}\n{log}".strip())


def check(status: int, action: str) -> None:
    if status:
        raise DriverError(action, status)


def _note_fork() -> None:
    global is_inherited
    is_inherited = True


def load_drivers() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_note_fork)
    _library.clGetPlatformIDs(0, 0, ffi.new("unsigned *"))


def create_context(device: cl.Device) -> cl.Context:
    status = ffi.new("int *")
    handle = _library.clCreateContext(0, 1, [device.int_ptr], 0, 0, status)
    check(status[0], "creating a context")
    return cl.Context.from_int_ptr(handle, retain=False)


def build(context: cl.Context, code: str | bytes, flags: Sequence[str] = ()) -> cl.Program:
    """From a source or a binary. pyopencl would warn of any text in the log, which one thread alone cannot mute."""
    (device,) = context.devices
    if isinstance(code, str):
        program = cl.Program(_cl._Program(context, code))
    else:
        program = cl.Program(context, [device], [code])
    if status := _library.clBuildProgram(program.int_ptr, 0, 0, " ".join(flags).encode(), 0, 0):
        raise DriverError("a build", status, program.get_build_info(device, cl.program_build_info.LOG))
    return program


def kernel_of(program: cl.Program) -> cl.Kernel:
    """Without the code that pyopencl generates for calling each kernel."""
    return _cl.Kernel(program._get_prg(), "run")
