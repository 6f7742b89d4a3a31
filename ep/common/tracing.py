"""Counters for everything the provider does in this process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class Trace:
    dispatches: int = 0
    """Kernels launched."""
    uploads: int = 0
    """Tensors copied to the device."""
    downloads: int = 0
    """Tensors copied to the host."""
    waits: int = 0
    """Times the host blocked on the device."""
    compilations: int = 0
    """Programs built from source."""
    fallbacks: int = 0
    """Runs of a subgraph on the CPU provider after a failure."""
    peak_compile_workers: int = 0
    peak_device_bytes: int = 0


_active: list[Trace] = []
_lock = threading.RLock()  # re-entrant because a finalizer may report freed memory in the middle of a count
_device_bytes = 0


@contextmanager
def trace() -> Iterator[Trace]:
    """Count what the provider does, on every thread, inside the block."""
    with _lock:
        counters = Trace(peak_device_bytes=_device_bytes)
        _active.append(counters)
    try:
        yield counters
    finally:
        with _lock:
            _active.remove(counters)


def device_bytes() -> int:
    """Device memory in use now."""
    return _device_bytes


def count(**amounts: int) -> None:
    if _active:
        with _lock:
            for counters in _active:
                for name, amount in amounts.items():
                    setattr(counters, name, getattr(counters, name) + amount)


def record_peak(name: str, level: int) -> None:
    with _lock:
        for counters in _active:
            setattr(counters, name, max(getattr(counters, name), level))


def record_allocation(change: int) -> None:
    global _device_bytes
    with _lock:
        _device_bytes += change
        record_peak("peak_device_bytes", _device_bytes)
