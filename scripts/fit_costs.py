"""Fit a back end's cost constants to this device: time many tiles on the matmuls of some models, and print the fit.

The result goes into the back end's costs.py. It needs SciPy.
"""

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from onnxruntime_ep_opencl.cli.profile import subgraph_runs
from onnxruntime_ep_opencl.cli.workload import Workload
from onnxruntime_ep_opencl.kernels_cl.backends.protocol import backend_of
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Problem
from onnxruntime_ep_opencl.kernels_cl.specs.tile import Tile
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.runtime import autotune
from onnxruntime_ep_opencl.runtime.self_test import trusted_profile

_PULL = 0.05
"""Towards today's constants, which keeps those that the samples say nothing about."""


class Sample(NamedTuple):
    problem: Problem
    tile: Tile
    cycles: float


def measure(workload: Workload, profile: Profile, candidates: int) -> Iterator[Sample]:
    """The models need static shapes: a kernel of changing size is not run on the problem that it was chosen for."""
    megahertz = workload.device.listed.handle.max_clock_frequency
    session = workload.device_session()
    for executor, inputs in subgraph_runs(session, workload.feeds):
        for trial in autotune.trials(executor, inputs, range(candidates)):
            for (problem_key, tile_key), nanoseconds in () if trial.rejected else trial.times.items():
                problem = Problem(**json.loads(problem_key))
                tile = next(t for t in backend_of(profile).matmul_tiles(problem, profile) if t.key == tile_key)
                yield Sample(problem, tile, nanoseconds * megahertz / 1000)


def log_errors(samples: Sequence[Sample], profile: Profile, costs: Any) -> np.ndarray:
    """Only the ratios between the tiles of a problem matter, and layers repeat, so each problem has its own scale."""
    by_problem = defaultdict(list)
    for problem, tile, cycles in samples:
        by_problem[problem].append(math.log(tile.estimate(problem, profile, costs) / cycles))
    return np.concatenate([np.array(errors) - np.mean(errors) for errors in by_problem.values()])


def fit(samples: Sequence[Sample], profile: Profile, costs: Any) -> Any:
    """The samples' tiles are of one family, and `costs` are its constants."""

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([log_errors(samples, profile, type(costs)(*np.exp(logs) * costs)), _PULL * logs])

    logs = least_squares(residuals, np.zeros(len(costs)), bounds=(-2, 2)).x
    return type(costs)(*(float(f"{value:.3g}") for value in np.exp(logs) * costs))


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.fit_costs", description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="ONNX files with static shapes")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--candidates", type=int, default=12, help="tiles to time for each matmul")
    arguments = parser.parse_args()
    by_family = defaultdict(list)
    for path in arguments.models:
        workload = Workload(path, (), None, {"precision": arguments.precision})
        profile = trusted_profile(workload.device, workload.options)
        for sample in measure(workload, profile, arguments.candidates):
            by_family[sample.tile.family, sample.tile.costs_for(sample.problem)].append(sample)
    for (family, costs), samples in by_family.items():
        if costs:
            fitted = fit(samples, profile, costs)
            before, after = (log_errors(samples, profile, each).std() for each in (costs, fitted))
            print(f"# {family}: {len(samples)} timings, off by {before:.1%} before and {after:.1%} now\n{fitted}")


if __name__ == "__main__":
    main()
