"""`ort-opencl bench`."""

import statistics
import time
from collections.abc import Callable
from functools import partial

from onnxruntime_ep_opencl.cli.output import counted, say, show_json, show_table, size_text
from onnxruntime_ep_opencl.cli.workload import DEFAULT_TOLERANCES, Workload, require_launches
from onnxruntime_ep_opencl.common import tracing
from onnxruntime_ep_opencl.common.compare import distance, distance_text

_FEWEST_RUNS = 5


def time_runs(run: Callable[[], object], seconds: float) -> dict[str, float]:
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(durations) < _FEWEST_RUNS or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        durations.append(1000 * (time.perf_counter() - start))
    return {"median_ms": statistics.median(durations), "fastest_ms": min(durations), "runs": len(durations)}


def show_timings(workload: Workload, seconds: float, as_json: bool) -> None:
    feeds = workload.feeds
    start = time.perf_counter()
    session = workload.cpu_session()
    expected = workload.run_on_cpu(session)
    cpu = {"first_result_s": time.perf_counter() - start, **time_runs(partial(session.run, None, feeds), seconds)}
    del session  # its threads spin, and would take cores from a CPU device

    start = time.perf_counter()
    with tracing.trace() as first:
        session = workload.device_session()
        session.run(None, feeds)
    require_launches(first.dispatches)
    device = {"first_result_s": time.perf_counter() - start, **time_runs(partial(session.run, None, feeds), seconds)}
    with tracing.trace() as warm:
        results = session.run(None, feeds)
    difference, tolerance = distance(results, expected), DEFAULT_TOLERANCES[workload.precision]
    exact = distance(results, [*workload.exact_outputs().values()]) if difference > tolerance else None

    name, speedup = workload.device.info.name, cpu["median_ms"] / device["median_ms"]
    if as_json:
        device |= {"dispatches": warm.dispatches, "compilations": first.compilations}
        device["peak_device_bytes"] = first.peak_device_bytes
        differences = {"difference": difference, "exact_difference": exact}
        show_json({"device": name, "opencl": device, "cpu": cpu, "speedup": speedup, **differences})
        return
    say(f"{workload.path.name} on {name}, {workload.precision}, with {workload.describe_feeds()}")
    rows = [
        [label, f"{row['median_ms']:.3f}", f"{row['fastest_ms']:.3f}", row["runs"], f"{row['first_result_s']:.2f}"]
        for label, row in (("OpenCL", device), ("CPU", cpu))
    ]
    show_table(["Provider", ">Median ms", ">Fastest ms", ">Runs", ">First result s"], rows)
    say(f"{speedup:.2f} times the CPU provider's speed, host array to host array.")
    say(f"A run takes {counted(warm.dispatches, 'launch')} and {size_text(first.peak_device_bytes)} on the device.")
    say(f"The first result needed {counted(first.compilations, 'build')}.")
    say(f"The outputs differ {distance_text(difference)}.")
    if exact is not None:
        is_explained = exact <= max(tolerance, difference / 10)
        say(exactness_text(workload, exact) if is_explained else "`ort-opencl check` looks for the cause.")


def exactness_text(workload: Workload, difference: float) -> str:
    cause = f"The CPU provider is the one that is off: {workload.cpu_shortcuts}"
    return f"{cause}. Without that, the outputs differ {distance_text(difference)}."
