"""Python functions that ONNX Runtime can call, and the C structures that hold them. No exception gets past here."""

import itertools
import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, TracebackType
from typing import Any

from onnxruntime_ep_opencl.common.interrupts import interrupt_in
from onnxruntime_ep_opencl.common.options import OptionError
from onnxruntime_ep_opencl.partition.graph.errors import InputError
from onnxruntime_ep_opencl.plugin._shim import lib
from onnxruntime_ep_opencl.plugin.abi import API_VERSION, api, ffi
from onnxruntime_ep_opencl.plugin.signatures import callback_name

_FAIL, _INVALID_ARGUMENT = 1, 2  # never EP_FAIL, after which ONNX Runtime moves the session to the CPU for good
_TABLE_SLOTS = 64  # more than any table has, so a newer ONNX Runtime finds its added slots empty
_numbers: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
_log = logging.getLogger("onnxruntime_ep_opencl")


class _Redelivery:
    """Raises an interrupt from the call into ONNX Runtime, in place of the error that the call ends with.

    Sending the signal again would not do: it would be handled only after that error has passed the user's `except`.
    ONNX Runtime's own Python methods return first, since they catch some exceptions to fall back on the CPU.
    """

    def __init__(self, interrupt: BaseException, caller: FrameType | None) -> None:
        self._interrupt, self._method = interrupt, None
        while caller is not None and caller.f_globals.get("__name__", "").startswith("onnxruntime.capi."):
            self._method, caller = caller, caller.f_back
        self._caller = caller
        self._traced: list[FrameType] = []

    def install(self) -> None:
        """Python removes a hook that raises, so take the one that the program is not using."""
        frames = [frame for frame in (self._method, self._caller) if frame]
        if not frames or any(isinstance(hook, _Redelivery) for hook in (sys.getprofile(), sys.gettrace())):
            return
        if sys.getprofile() is None or sys.gettrace() is not None:
            return sys.setprofile(self)
        self._traced = frames
        for frame in frames:
            frame.f_trace = self
        sys.settrace(self)

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        if frame is self._caller or (frame is self._method and event == "return"):
            for traced in self._traced:
                traced.f_trace = None
            raise self._interrupt


def _note(error: BaseException, traceback: TracebackType | None) -> None:
    if interrupt := interrupt_in(error.with_traceback(traceback)):
        _Redelivery(interrupt, sys._getframe(1).f_back).install()
    else:
        _log.debug("a call from ONNX Runtime failed", exc_info=error)


def status_for(kind: type, error: BaseException, traceback: TracebackType | None) -> int:
    _note(error, traceback)
    is_callers_mistake = isinstance(error, InputError | OptionError)
    message = str(error) if is_callers_mistake else f"{kind.__name__}: {error}"
    code = _INVALID_ARGUMENT if is_callers_mistake else _FAIL
    return api.CreateStatus(code, f"OpenCL provider: {message}".encode(errors="backslashreplace"))


def _repeat(frame: FrameType) -> None:
    """For a function that releases something. An interrupt most often comes as it starts, and nobody asks again."""
    code = frame.f_code
    if function := frame.f_globals.get(code.co_name):
        function(*(frame.f_locals[name] for name in code.co_varnames[: code.co_argcount]))


def callback(signature: str, on_error: Any = None) -> Callable[[Callable[..., Any]], Any]:
    """Make a C function. An exception becomes its status, or the result `on_error` if it returns no status."""
    is_finalizing = sys.is_finalizing  # held here, because at that stage the modules' globals are gone

    def result_for(kind: type, error: BaseException, traceback: TracebackType | None) -> Any:
        if not is_finalizing():
            _note(error, traceback)
            if signature.startswith("v") and traceback and interrupt_in(error):
                _repeat(traceback.tb_frame)
        return on_error

    def wrap(function: Callable[..., Any]) -> Any:
        handler = status_for if signature.startswith("!") else result_for
        name = callback_name(signature, next(_numbers[signature]))
        if not hasattr(lib, name):
            raise ImportError(f"the shim has no {name}: add it in signatures.py, and install the package again")
        ffi.def_extern(name, onerror=handler)(function)
        return getattr(lib, name)

    return wrap


def constant(signature: str, value: Any) -> Any:
    """A C function that always returns `value`."""
    return callback(signature, on_error=value)(lambda *arguments: value)


def constant_text(text: str) -> Any:
    return constant("s h", ffi.new("char[]", text.encode()))


class Table:
    """A C structure made of a version number and then function pointers, which are numbered from 1."""

    def __init__(self, functions: Mapping[int, Any]) -> None:
        self._slots = ffi.new("void *[]", _TABLE_SLOTS)
        ffi.cast("uint32_t *", self._slots)[0] = API_VERSION
        for position, function in functions.items():
            self.set(position, function)
        self.address = int(ffi.cast("uintptr_t", self._slots))

    def set(self, position: int, function: Any) -> None:
        self._slots[position] = function
