"""Drivers that hold LLVM put its signal handlers in place of the program's. They swallow SIGUSR1, for one."""

import ctypes
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

_NAMES = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGPIPE", "SIGTERM", "SIGXCPU", "SIGXFSZ")
"""Not those of faults, which a driver for the CPU may need for its kernels."""
_ROOM_FOR_A_SIGACTION = 256


@contextmanager
def signal_handlers_kept() -> Iterator[None]:
    """For any thread, unlike `signal.signal`."""
    if os.name != "posix":
        yield
        return
    sigaction = ctypes.CDLL(None).sigaction
    saved = []
    for number in (signal.Signals[name] for name in _NAMES):
        saved.append((number, signal.getsignal(number), action := ctypes.create_string_buffer(_ROOM_FOR_A_SIGACTION)))
        sigaction(number, None, action)
    try:
        yield
    finally:
        for number, handler, action in saved:
            if signal.getsignal(number) is handler:  # or the program has just set another
                sigaction(number, action, None)
