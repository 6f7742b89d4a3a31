"""Gives ONNX Runtime's profiler a `Kernel` event for each launch."""

import json
import os
import threading
import time
from typing import Any, NamedTuple

from onnxruntime_ep_opencl.common.immortal import immortal
from onnxruntime_ep_opencl.common.observers import launch_times
from onnxruntime_ep_opencl.plugin.abi import EP_NAME, api, encode, fetch, ffi
from onnxruntime_ep_opencl.plugin.callbacks import Table, callback

_KERNEL = 2
_MOST_EVENTS = 1_000_000  # as ONNX Runtime limits its own
_profilers: dict[int, "_Profiler"] = immortal({})


class _Event(NamedTuple):
    launch: Any
    thread: int
    shift_ns: int
    """From the device's clock to the profile's."""


class _Profiler:
    def __init__(self) -> None:
        self.table = Table({1: _release, 2: _start_profiling, 3: _start_event, 4: _stop_event, 5: _end_profiling})
        self.origin_ns = 0
        self.events: list[_Event] = []


@callback("! hp")
def create_profiler(provider: int, result: Any) -> int:
    profiler = _Profiler()
    _profilers[profiler.table.address] = profiler
    ffi.cast("uintptr_t *", result)[0] = profiler.table.address
    return 0


@callback("v h")
def _release(this: int) -> None:
    _profilers.pop(this, None)


@callback("! hl")
def _start_profiling(this: int, elapsed_ns: int) -> int:
    _profilers[this].origin_ns = time.perf_counter_ns() - elapsed_ns
    return 0


@callback("! hl")
def _start_event(this: int, correlation: int) -> int:
    """Events nest, and a custom op's is the innermost."""
    launch_times.set([])
    return 0


@callback("! hlh")
def _stop_event(this: int, correlation: int, event: int) -> int:
    profiler, launches = _profilers[this], launch_times.get()
    launch_times.set(None)
    if launches and len(profiler.events) < _MOST_EVENTS:
        shift = time.perf_counter_ns() - profiler.origin_ns - launches[-1].end_ns
        profiler.events += [_Event(launch, threading.get_native_id(), shift) for launch in launches]
    return 0


@callback("! hh")
def _end_profiling(this: int, container: int) -> int:
    profiler = _profilers[this]
    events, profiler.events = profiler.events, []
    for launch, thread, shift in events:
        times = (launch.start_ns + shift) // 1000, round((launch.end_ns - launch.start_ns) / 1000)
        nodes = json.dumps([*launch.nodes])  # ONNX Runtime writes a list as it is
        texts = [ffi.new("char[]", encode(text)) for text in ("provider", "nodes", EP_NAME, nodes)]
        arguments = ffi.new("char *[]", texts[:2]), ffi.new("char *[]", texts[2:]), 2
        handle = fetch(api.CreateProfilingEvent, _KERNEL, os.getpid(), thread, encode(launch.name), *times, *arguments)
        try:
            api.ProfilingEventsContainer_AddEvents(container, ffi.new("uintptr_t *", handle), 1)
        finally:
            api.ReleaseProfilingEvent(handle)
    return 0
