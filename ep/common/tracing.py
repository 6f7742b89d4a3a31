"""Counters for everything the provider does in this process."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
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
    interim_runs: int = 0
    """Runs of a subgraph on the CPU provider while it is built in the background."""
    peak_compile_workers: int = 0
    peak_device_bytes: int = 0


_active: list[Trace] = []
"""No lock guards these, since an interrupt could leave one held. Python does not switch threads within `+=`."""
_is_counted = ContextVar("is_counted", default=True)
allocations: dict[weakref.ref, int] = {}
"""The bytes of device memory in use, by the object whose end frees them."""


@contextmanager
def trace() -> Iterator[Trace]:
    """Count what the provider does, on every thread, inside the block."""
    counters = Trace(peak_device_bytes=device_bytes())
    _active.append(counters)
    try:
        yield counters
    finally:
        _active.remove(counters)


@contextmanager
def uncounted() -> Iterator[None]:
    """For the provider's tests of the device, which are no part of any session's work."""
    token = _is_counted.set(False)
    try:
        yield
    finally:
        _is_counted.reset(token)


def device_bytes() -> int:
    """Device memory in use now."""
    return sum(allocations.copy().values())


def count(**amounts: int) -> None:
    if _active and _is_counted.get():
        for counters in map(vars, _active.copy()):
            for name, amount in amounts.items():
                counters[name] += amount


def record_peak(name: str, level: int) -> None:
    for counters in map(vars, _active.copy() if _is_counted.get() else ()):
        if level > counters[name]:
            counters[name] = level


def record_allocation(holder: object, nbytes: int) -> None:
    allocations[weakref.ref(holder, allocations.pop)] = nbytes  # a finalizer in Python would swallow Ctrl-C
    if _active and _is_counted.get():
        record_peak("peak_device_bytes", device_bytes())
