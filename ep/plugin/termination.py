"""Watches `RunOptions.terminate`, which ONNX Runtime itself looks at only between nodes."""

import ctypes
import threading
from functools import cache

from onnxruntime_ep_opencl.plugin.abi import api, fetch

_SEARCHED_BYTES = 64  # the structure also holds a hash table, so it is longer than this


class Runs:
    """The runs in progress of one session, which reports them if it has loops."""

    def __init__(self) -> None:
        self._flags: dict[int, ctypes.c_bool] = {}
        """By the thread that made the call."""

    def start(self, run_options: int) -> None:
        self._flags[threading.get_ident()] = ctypes.c_bool.from_address(run_options + _flag_offset())

    def end(self) -> None:
        self._flags.pop(threading.get_ident(), None)

    def is_terminated(self) -> bool:
        if (flag := self._flags.get(threading.get_ident())) is not None:
            return flag.value
        flags = list(self._flags.values())  # in parallel mode, nothing says which run a thread is working for
        return bool(flags) and all(flags)


@cache
def _flag_offset() -> int:
    """The C interface can set the flag but not read it, so this sees which byte changes."""
    options = fetch(api.CreateRunOptions)
    before = ctypes.string_at(options, _SEARCHED_BYTES)
    api.RunOptionsSetTerminate(options)
    after = ctypes.string_at(options, _SEARCHED_BYTES)
    api.ReleaseRunOptions(options)
    (offset,) = (offset for offset in range(_SEARCHED_BYTES) if before[offset] != after[offset])
    return offset
