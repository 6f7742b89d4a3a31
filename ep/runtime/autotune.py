"""Searches for the fastest tile of each product in a subgraph, by running it with one candidate after another."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxruntime_ep_opencl.common.compare import distance
from onnxruntime_ep_opencl.compiler.pool import BuildError
from onnxruntime_ep_opencl.device.driver import DriverError
from onnxruntime_ep_opencl.runtime.executor import Executor
from onnxruntime_ep_opencl.runtime.group_limits import with_groups_that_fit
from onnxruntime_ep_opencl.runtime.self_test import trusted_profile

_REPEATS = 5
_TOLERANCE = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2}
_WORTH_CHANGING = 0.97


@dataclass(frozen=True)
class Trial:
    times: dict[tuple[str, str], int]
    """Nanoseconds by problem and tile."""
    rejected: str = ""
    """Why its tiles must not be used."""


def _agree(results: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float) -> bool:
    """Integers count as numbers, since another order of summation may round a quantised value the other way."""
    pairs = zip(results, expected, strict=True)
    return all(distance(result.astype(float), wanted.astype(float)) <= tolerance for result, wanted in pairs)


def _times(executor: Executor, inputs: Sequence[np.ndarray]) -> dict[tuple[str, str], int]:
    times: dict[tuple[str, str], int] = defaultdict(int)
    for repeats in zip(*(executor.profile(inputs) for _ in range(_REPEATS)), strict=True):
        if repeats[0].tuning:
            times[repeats[0].tuning] += min(launch.end_ns - launch.start_ns for launch in repeats)
    return times


def trials(executor: Executor, inputs: Sequence[np.ndarray], ranks: Iterable[int]) -> Iterator[Trial]:
    """For each rank, every product takes the tile at that place in the cost model's order. The first is trusted."""
    expected, profile = None, trusted_profile(executor.device, executor.options)
    for rank in ranks:
        executor.replan(replace(profile, trial=rank))
        try:
            results = with_groups_that_fit(executor, partial(executor.outputs_for, inputs), lambda: True)
        except (BuildError, DriverError) as error:
            if expected is None:
                raise
            yield Trial({}, str(error))
            continue
        expected = expected or results
        is_right = _agree(results, expected, _TOLERANCE[executor.options.precision])
        yield Trial(_times(executor, inputs), "" if is_right else "its results differ")


def winners(done: Iterable[Trial]) -> dict[str, tuple[str, int, int]]:
    """For each problem: the best tile, its time, and the time of the first tile tried."""
    best: dict[str, tuple[str, int, int]] = {}
    for trial in done:
        for (problem, tile), time in () if trial.rejected else trial.times.items():
            _, fastest, default = best.setdefault(problem, (tile, time, time))
            if time < min(fastest, default * _WORTH_CHANGING):
                best[problem] = (tile, time, default)
    return best
