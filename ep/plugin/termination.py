"""Watches `RunOptions.terminate`, which ONNX Runtime itself looks at only between nodes."""

import ctypes
import threading
from collections.abc import Callable
from functools import cache

from onnxruntime_ep_opencl.plugin.abi import api, fetch

_SEARCHED_BYTES = 64  # the structure also holds a hash table, so it is longer than this


class _Run(threading.local):
    options = 0


current = _Run()
"""Sessions with loops set the `options` at the start of each run."""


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


def watcher() -> Callable[[], bool] | None:
    """Tells whether the run in progress on this thread has been terminated."""
    if not current.options:
        return None
    flag = ctypes.c_bool.from_address(current.options + _flag_offset())
    return lambda: flag.value
