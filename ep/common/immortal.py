"""Objects that must outlast the interpreter's shutdown."""

import ctypes
from typing import Any


def immortal(value: Any) -> Any:
    """Keep `value` through interpreter shutdown, when sessions that are still alive call back to release things."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value
