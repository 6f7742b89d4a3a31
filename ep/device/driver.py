"""The OpenCL calls that are made without pyopencl.

It would create an event for each call, and release Python's lock around each. Beside a busy thread, getting that lock
back takes 5 ms, so the calls of a run are prepared as bytes, and the shim issues them all in one go.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_size_t, c_void_p
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pyopencl as cl
from pyopencl import _cl

from onnxruntime_ep_opencl.common.finalizers import on_collection

# These must come from the loader that pyopencl is linked against, which its wheels bring along.
if sys.platform == "win32":  # where a module does not answer for the libraries that it has loaded
    _LOADER = str(next(Path(_cl.__file__).parent.with_name("pyopencl.libs").glob("opencl*.dll"), "OpenCL"))
else:
    _LOADER = _cl.__file__
_library = ctypes.CDLL(_LOADER)
_library.clCreateContext.restype = _library.clGetExtensionFunctionAddressForPlatform.restype = c_void_p
_quick = ctypes.PyDLL(_LOADER)
"""For calls that never wait, and so keep Python's lock."""
_quick.clCreateKernel.restype = c_void_p
_shim: Any = find_spec("onnxruntime_ep_opencl.plugin._shim")
_issue_calls = ctypes.CDLL(_shim.origin).issue_calls
_issue_quick_calls = ctypes.PyDLL(_shim.origin).issue_calls
_CALL, _WORD = struct.Struct("10N"), struct.Struct("N")
_CALL_WORDS = _CALL.size // _WORD.size
_SPARE_ARGUMENTS = [(0,) * (9 - count) for count in range(10)]
_status_name: Any = cl.status_code.to_string
_actions: dict[int, str] = {}
_array_arguments: dict[int, tuple[int, ...]] = {}

set_argument = _quick.clSetKernelArg
"""Its handle and size must be ctypes' integers."""
is_inherited = False
"""Whether this process was forked after a driver was loaded."""


class DriverError(RuntimeError):
    def __init__(self, action: str, status: int, log: str = "") -> None:
        super().__init__(f"{action} failed: {_status_name(status, 'OpenCL status %d')}\n{log}".strip())
        self.action, self.status = action, status


class Function:
    """A C function of up to nine integers or addresses. It must outlive the calls that are prepared for it."""

    def __init__(
        self, function: Any, action: str, status_type: Any = ctypes.c_uint32, arrays: tuple[int, ...] = ()
    ) -> None:
        """It fails by returning a `status_type` other than 0, or never if that is None.

        `arrays` are the arguments that may point into a caller's array.
        """
        mask = status_type(-1).value if status_type else 0
        self.entry = (c_size_t * 2)(ctypes.cast(function, c_void_p).value or 0, mask)
        self._key = ctypes.addressof(self.entry)
        _actions[self._key], _array_arguments[self._key] = action, arrays

    def call(self, *arguments: int) -> bytes:
        """A call for `issue`."""
        return _CALL.pack(self._key, *arguments, *_SPARE_ARGUMENTS[len(arguments)])


class Checkpoint(Function):
    """A call that does nothing, unless another thread has asked for a pause there."""

    def __init__(self) -> None:
        super().__init__(ctypes.memset, _PAUSE, None)  # which returns its first argument
        self.pause_point = self.call(self._key)

    @property
    def is_requested(self) -> bool:
        return bool(self.entry[1])

    def request(self, is_wanted: bool = True) -> None:
        self.entry[1] = -is_wanted


_PAUSE = "a pause"
WAITING = "a run on the device"
launch = Function(_library.clEnqueueNDRangeKernel, "a launch")
write = Function(_library.clEnqueueWriteBuffer, "an upload", arrays=(5,))
read = Function(_library.clEnqueueReadBuffer, "a read-back", arrays=(5,))
copy = Function(_library.clEnqueueCopyBuffer, "a copy")
fill = Function(_library.clEnqueueFillBuffer, "clearing memory")
set_argument_later = Function(_library.clSetKernelArg, "setting a buffer")
mark = Function(_library.clEnqueueMarkerWithWaitList, WAITING)
flush = Function(_library.clFlush, WAITING)
finish = Function(_library.clFinish, WAITING)
wait_for = Function(_library.clWaitForEvents, WAITING)
host_copy = Function(ctypes.memmove, "", None, arrays=(0, 1))
host_fill = Function(ctypes.memset, "", None)
release_event = _quick.clReleaseEvent


_MAKE_EVENTS = {function.call()[: _WORD.size] for function in (launch, write, read, copy)}
_NO_EVENT = _WORD.pack(0)


def with_event(calls: bytes, queue: int, event: int) -> bytes | None:
    """The same calls, of which the last leaves its event at the address `event`, if it is a command that can."""
    last = calls[-_CALL.size :]
    is_command = last[: _WORD.size] in _MAKE_EVENTS and _WORD.unpack_from(last, _WORD.size)[0] == queue
    return calls[: -_WORD.size] + _WORD.pack(event) if is_command and last.endswith(_NO_EVENT) else None


def array_words(words: Sequence[int]) -> list[int]:
    """The places in the words of some calls that may point into a caller's array."""
    starts = range(0, len(words), _CALL_WORDS)
    return [start + 1 + argument for start in starts for argument in _array_arguments[words[start]]]


def issue(calls: Sequence[bytes], pause: Callable[[], None] = lambda: None) -> None:
    """Make the calls in order, up to the first that fails. `pause` is called at a checkpoint that was requested."""
    data, status = b"".join(calls), c_size_t()
    while True:
        stop = _issue_calls(data, c_size_t(len(data) // _CALL.size), byref(status)) * _CALL.size
        if not status:
            return
        if (action := _actions[_CALL.unpack_from(data, stop)[0]]) is not _PAUSE:
            raise DriverError(action, c_int(status.value).value)
        pause()
        data, status.value = data[stop + _CALL.size :], 0


class Batch:
    """Calls that never wait. They stay in place, so that one can leave its result in the arguments of a later one."""

    def __init__(self, count: int) -> None:
        self._words, self._status = (c_size_t * (count * _CALL_WORDS))(), c_size_t()
        self._arguments = self._words, c_size_t(count), byref(self._status)

    def put(self, number: int, call: bytes) -> None:
        self._words[number * _CALL_WORDS : (number + 1) * _CALL_WORDS] = [*_CALL.unpack(call)]

    def first_argument(self, number: int) -> int:
        """Its address."""
        return ctypes.addressof(self._words) + number * _CALL.size + _WORD.size

    def set_first_arguments(self, value: int, step: int) -> None:
        places = slice(1, None, step * _CALL_WORDS)
        self._words[places] = [value] * len(self._words[places])

    def issue(self) -> int:
        """The status of the first call that fails, or 0."""
        _issue_quick_calls(*self._arguments)
        return self._status.value


def set_host_argument(kernel: c_size_t, place: int, address: int) -> int:
    """Only for a device with system SVM: a loader of OpenCL 1.2 has no such function."""
    return _quick.clSetKernelArgSVMPointer(kernel, place, c_void_p(address))


def check(status: int, action: str) -> None:
    if status:
        raise DriverError(action, status)


def _note_fork() -> None:
    global is_inherited
    is_inherited = True


def load_drivers() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_note_fork)
    _library.clGetPlatformIDs(0, None, byref(c_int()))


def extension_function(platform: cl.Platform, name: str) -> int:
    if address := _library.clGetExtensionFunctionAddressForPlatform(c_void_p(platform.int_ptr), name.encode()):
        return address
    raise DriverError(f"looking for {name}", cl.status_code.INVALID_OPERATION)


def sizes_of(device: cl.Device, query: int) -> tuple[int, ...]:
    """A list that pyopencl has no name for. It is empty if the driver does not answer."""
    values, nbytes = (c_size_t * 16)(), c_size_t()
    status = _library.clGetDeviceInfo(
        c_void_p(device.int_ptr), query, c_size_t(ctypes.sizeof(values)), values, byref(nbytes)
    )
    return () if status else tuple(values[: nbytes.value // ctypes.sizeof(c_size_t)])


def create_context(device: cl.Device) -> cl.Context:
    status = c_int()
    handle = _library.clCreateContext(None, 1, byref(c_void_p(device.int_ptr)), None, None, byref(status))
    check(status.value, "creating a context")
    return cl.Context.from_int_ptr(handle, retain=False)


def build(context: cl.Context, code: str | bytes, flags: Sequence[str] = ()) -> cl.Program:
    """From a source or a binary. pyopencl would warn of any text in the log, which one thread alone cannot mute."""
    (device,) = context.devices
    if isinstance(code, str):
        program = cl.Program(_cl._Program(context, code))
    else:
        program = cl.Program(context, [device], [code])
    if status := _library.clBuildProgram(c_void_p(program.int_ptr), 0, None, " ".join(flags).encode(), None, None):
        raise DriverError("a build", status, program.get_build_info(device, cl.program_build_info.LOG))
    return program


class Kernels:
    """The kernel of each program. pyopencl would generate code to call each, and look it up in a database."""

    def __init__(self, programs: Sequence[cl.Program]) -> None:
        self.handles: list[c_size_t] = []
        on_collection(self, _quick.clReleaseKernel, zip(self.handles))
        status = c_int()
        for program in programs:
            handle = _quick.clCreateKernel(c_void_p(program.int_ptr), b"run", byref(status))
            check(status.value, "creating a kernel")
            self.handles.append(c_size_t(handle))


def kernel_of(program: cl.Program) -> cl.Kernel:
    """For launches through pyopencl."""
    return _cl.Kernel(program._get_prg(), "run")
