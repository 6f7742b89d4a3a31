"""Many threads on one session and on several, with changing shapes, injected failures and timeouts.

python -m scripts.stress [--seconds 600] [--threads 16]

Every answer is compared with the CPU provider's. It fails on a wrong one, on an error that no injected fault explains,
or if memory grows.
"""

import argparse
import ctypes
import gc
import random
import signal
import statistics
import sys
import threading
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import FrameType

import numpy as np
import onnxruntime as ort

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.device import driver
from scripts.benchmark.serving_models import products
from tests.support import faults
from tests.support.faults import ending_in_a_failed_event, refusing
from tests.support.helpers import cpu_session, device_session, parse_model, random_array

_LOOP = """g (float[N,64] x) => (float[2,N,64] y) <int64 n = {3}, int64[2] at = {2, 0}> {
    last, all = Loop(n, "", x) <body = b (int64 i, bool c, float[N,64] s) => (bool d, float[N,64] r, float[N,64] o) {
        t = Tanh(s)  r = Add(t, x)  o = Neg(r)  top = ReduceMax<keepdims=0>(t)  d = Greater(top, low) }>
    y = Gather(all, at) }"""
_ROWS = (1, 2, 7, 33, 100, 1000, 5000)
_FAULTS = {
    "launch": lambda: refusing(driver.launch),
    "upload": lambda: refusing(driver.write),
    "read-back": lambda: refusing(driver.read),
    "memory": lambda: refusing(driver.launch, -4),
    "command": ending_in_a_failed_event,
}
_PHASES = 6
_M_ARENA_MAX = -8
_GROWTH, _SLACK_BYTES = 1.1, 64 << 20


class Timeout(Exception):
    pass


class Workload:
    def __init__(self, model: bytes) -> None:
        self.model, reference = model, cpu_session(model)
        inputs = [random_array(rows, 64, seed=seed) for rows in _ROWS for seed in range(3)]
        self.calls = [(x, reference.run(None, {"x": x})[0]) for x in inputs]
        self.shared = [self.session(), self.session(on_error="fallback"), self.session(device_tensors=True)]
        for session in self.shared:
            for x, _ in self.calls:
                session.run(None, {"x": x})

    def session(self, **options: object) -> ort.InferenceSession:
        return device_session(self.model, **options)

    def check(self, own: ort.InferenceSession | None = None) -> None:
        (x, expected), session = random.choice(self.calls), own or random.choice(self.shared)
        if session is self.shared[2]:
            binding = session.io_binding()
            binding.bind_ortvalue_input("x", opencl.to_device(x))
            opencl.bind_output(binding, session.get_outputs()[0].name)
            session.run_with_iobinding(binding)
            result = opencl.to_host(binding.get_outputs()[0])
        else:
            (result,) = session.run(None, {"x": x})
        assert result.shape == expected.shape and np.abs(result - expected).max() < 1e-3, "a wrong answer"


class Stress:
    def __init__(self, threads: int) -> None:
        self._threads, self._pool = threads, ThreadPoolExecutor(threads + 1)
        loop = parse_model(_LOOP, {"low": np.float32(-2)}).SerializeToString()
        self.workloads = [Workload(products(1, 64, 10).data), Workload(loop)]
        self.counts: Counter[str] = Counter()
        self._last_fault = 0.0
        self._awaits_alarm = False
        self._lock = threading.Lock()

    def attempt(self, workload: Workload, own: ort.InferenceSession | None = None) -> None:
        began, outcome = time.monotonic(), "right answers"
        try:
            workload.check(own)
        except (AssertionError, Timeout):
            raise
        except Exception as error:
            # A failure in a run that did not wait comes out later.
            if began > self._last_fault and "were lost" not in str(error):
                raise
            outcome = "errors"
        with self._lock:
            self.counts[outcome] += 1

    def work(self, end: float) -> None:
        """Half of the runs are on the shared sessions, and half on sessions that come and go."""
        while time.monotonic() < end:
            workload = random.choice(self.workloads)
            own = workload.session()
            for number in range(200):
                if time.monotonic() < end:
                    self.attempt(workload, own if number % 2 else None)

    def inject_faults(self, end: float) -> None:
        while time.monotonic() < end - 0.6:
            time.sleep(0.5)
            name = random.choice(list(_FAULTS))
            self._last_fault = float("inf")
            with _FAULTS[name]():
                time.sleep(0.003)
            self._last_fault = time.monotonic()
            self.counts[f"{name} faults"] += 1

    def time_out(self, end: float) -> None:
        """On the main thread, where signal handlers run."""
        session = self.workloads[0].shared[1]
        while time.monotonic() < end:
            with suppress(Timeout):
                self._awaits_alarm = True  # the timer itself reads zero before its handler has run
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 0.05))
                while self._awaits_alarm:
                    assert time.monotonic() < end + 60, "a signal was lost"
                    self.workloads[0].check(session)
                self.counts["timeouts swallowed"] += 1
            self.counts["timeouts"] += 1

    def on_alarm(self, number: int, frame: FrameType | None) -> None:
        if any(caller.f_code.co_filename == faults.__file__ for caller, _ in traceback.walk_stack(frame)):
            signal.setitimer(signal.ITIMER_REAL, 0.01)  # ctypes would swallow it, in a fault's callback
        else:
            self._awaits_alarm = False
            raise Timeout

    def phase(self, seconds: float) -> None:
        end, submit = time.monotonic() + seconds, self._pool.submit
        jobs = [submit(self.inject_faults, end), *(submit(self.work, end) for _ in range(self._threads))]
        self.time_out(end)
        for job in jobs:
            job.result()


def _memory_levels() -> dict[str, int]:
    """Pinned memory comes and goes with the execution contexts, and would hide a slow leak in the heap."""
    ctypes.CDLL(None).malloc_trim(0)
    resident, heap, is_heap = 0, 0, False
    for fields in map(str.split, Path("/proc/self/smaps").read_text().splitlines()):
        if not fields[0].endswith(":"):
            is_heap = fields[5:] in ([], ["[heap]"])
        elif fields[0] == "Rss:":
            resident, heap = resident + (int(fields[1]) << 10), heap + is_heap * (int(fields[1]) << 10)
    return {"resident": resident, "heap": heap, "device": opencl.device_bytes()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--threads", type=int, default=16)
    arguments = parser.parse_args()
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)  # glibc cannot trim the ends of the arenas of other threads
    warnings.simplefilter("ignore", opencl.FallbackWarning)
    ort.set_default_logger_severity(4)
    stress, levels = Stress(arguments.threads), []
    signal.signal(signal.SIGALRM, stress.on_alarm)
    for _ in range(_PHASES):
        with opencl.trace() as counters:
            stress.phase(arguments.seconds / _PHASES)
        gc.collect()
        levels.append(_memory_levels())
        memory = ", ".join(f"{name} {level >> 20} MiB" for name, level in levels[-1].items())
        work = f"{counters.dispatches} launches, {counters.fallbacks} fallbacks, {threading.active_count()} threads"
        print(f"{work}, {memory}", flush=True)
    print(", ".join(f"{count} {name}" for name, count in sorted(stress.counts.items())))
    for name in levels[0]:
        values = [each[name] for each in levels]
        if statistics.median(values[_PHASES // 2 :]) > _GROWTH * max(values[: _PHASES // 2]) + _SLACK_BYTES:
            sys.exit(f"{name} memory has grown")


if __name__ == "__main__":
    main()
