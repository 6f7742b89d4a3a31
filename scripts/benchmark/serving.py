"""Throughput, latency and host CPU time in the situations of a server or a camera loop, beside the CPU provider.

python -m scripts.benchmark.serving [--situations busy-thread,camera] [--peers opencl,cpu] [--seconds 3]
"""

import argparse
import functools
import random
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import onnxruntime as ort

import onnxruntime_ep_opencl as opencl
from scripts.benchmark import serving_models
from scripts.benchmark.serving_models import Model

type Run = Callable[[], object]
_FRAME_SECONDS = 1 / 30
_LONG_RUN_SECONDS = 1.0


@dataclass(frozen=True)
class Measurement:
    latencies: list[float]
    seconds: float
    cpu_seconds: float

    def __str__(self) -> str:
        median, p99, worst = np.percentile(self.latencies, [50, 99, 100]) * 1e3
        rate, cores = len(self.latencies) / self.seconds, self.cpu_seconds / self.seconds
        return f"{rate:9.1f} {median:10.3f} {p99:10.3f} {worst:10.3f} {cores:7.2f}"


def start(peer: str, model: Model, **options: object) -> Run:
    if peer == "cpu":
        session = ort.InferenceSession(model.data, providers=["CPUExecutionProvider"])
    else:
        settings = opencl.session_options(on_error="raise", **options)
        settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        session = ort.InferenceSession(model.data, settings, enable_fallback=False)
    return functools.partial(session.run, None, model.feeds)


@functools.cache
def warm(peer: str, name: str) -> Run:
    """A model that has run, and has given the CPU provider's answer."""
    model = getattr(serving_models, name)()
    run = start(peer, model)
    (result,), (expected,) = run(), start("cpu", model)()
    assert np.linalg.norm(result - expected) <= 1e-4 * np.linalg.norm(expected), f"{name} is wrong on {peer}"
    return run


def measure(run: Run, goes_on: Callable[[], bool], threads: int = 1, period: float = 0) -> Measurement:
    def call_repeatedly(_: int) -> list[float]:
        latencies: list[float] = []
        while not latencies or goes_on():
            began = time.perf_counter()
            run()
            latencies.append(time.perf_counter() - began)
            if period:
                time.sleep(max(period - latencies[-1], 0))
        return latencies

    with ThreadPoolExecutor(threads) as callers:
        began, cpu = time.perf_counter(), time.process_time()
        latencies = [latency for some in callers.map(call_repeatedly, range(threads)) for latency in some]
        return Measurement(latencies, time.perf_counter() - began, time.process_time() - cpu)


def timed(run: Run, seconds: float, threads: int = 1, period: float = 0) -> Measurement:
    """The first quarter of a second does not count."""
    for duration in (0.25, seconds):
        end = time.perf_counter() + duration
        result = measure(run, lambda end=end: time.perf_counter() < end, threads, period)
    return result


@contextmanager
def meanwhile(step: Run) -> Iterator[None]:
    stopped: list[bool] = []

    def repeat() -> None:
        while not stopped:
            step()

    with ThreadPoolExecutor(1) as other:
        job = other.submit(repeat)
        try:
            yield
        finally:
            stopped.append(True)
        job.result()


def quiet(peer: str, seconds: float) -> Measurement:
    return timed(warm(peer, "detector"), seconds)


def busy_thread(peer: str, seconds: float) -> Measurement:
    """The other thread's own core is in the CPU time."""
    run = warm(peer, "detector")
    with meanwhile(lambda: sum(range(100))):
        return timed(run, seconds)


def camera(peer: str, seconds: float) -> Measurement:
    return timed(warm(peer, "detector"), seconds, period=_FRAME_SECONDS)


def building(peer: str, seconds: float) -> Measurement:
    """For as long as another model takes to give its first result, from an empty cache."""
    run, other = warm(peer, "detector"), serving_models.detector(32 * random.randrange(5, 15), 24)
    with tempfile.TemporaryDirectory() as cache:
        builder = threading.Thread(target=lambda: start(peer, other, cache_dir=cache)())
        builder.start()
        return measure(run, builder.is_alive, period=_FRAME_SECONDS)


def long_run(peer: str, seconds: float) -> Measurement:
    """Beside a model whose runs take about a second, in 200 products."""
    run, rows = warm(peer, "detector"), 64
    while True:
        long = start(peer, serving_models.products(rows, 2048, 200))
        long()
        if (taken := measure(long, lambda: False).seconds) > _LONG_RUN_SECONDS / 2:
            break
        rows = 64 * round(rows / 64 * min(_LONG_RUN_SECONDS / taken, 32))
    with meanwhile(long):
        return timed(run, seconds, period=_FRAME_SECONDS)


def one_thread(peer: str, seconds: float) -> Measurement:
    return timed(warm(peer, "resnet50"), seconds)


def four_threads(peer: str, seconds: float) -> Measurement:
    return timed(warm(peer, "resnet50"), seconds, threads=4)


SITUATIONS = {
    situation.__name__.replace("_", "-"): situation
    for situation in (quiet, busy_thread, camera, building, long_run, one_thread, four_threads)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--situations", default=",".join(SITUATIONS), help="the last two run ResNet-50: %(default)s")
    parser.add_argument("--peers", default="opencl,cpu")
    parser.add_argument("--seconds", type=float, default=3)
    arguments = parser.parse_args()
    print(f"{'':22} {'runs/s':>9} {'median ms':>10} {'99% ms':>10} {'worst ms':>10} {'cores':>7}")
    for peer in arguments.peers.split(","):
        for name in arguments.situations.split(","):
            print(f"{name:14} {peer:7} {SITUATIONS[name](peer, arguments.seconds)}", flush=True)


if __name__ == "__main__":
    main()
