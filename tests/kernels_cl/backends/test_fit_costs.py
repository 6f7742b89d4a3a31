import itertools

import pytest

from onnxruntime_ep_opencl.kernels_cl.backends.portable.backend import BACKEND
from onnxruntime_ep_opencl.kernels_cl.backends.portable.matmul import PortableTile
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Problem
from onnxruntime_ep_opencl.kernels_cl.target.device_info import DeviceInfo
from onnxruntime_ep_opencl.kernels_cl.target.profiles import profile_for
from scripts import fit_costs


def test_the_fit_finds_the_costs_behind_some_timings():
    profile = profile_for(DeviceInfo("GPU", "any", False, 20, 256, 32768, 2**31, 2**33))
    usual = PortableTile.costs
    true = usual._replace(fetch=2 * usual.fetch, store=usual.store / 2)
    problems = [Problem(1, *sizes, "fp32") for sizes in itertools.product((50, 3000), (64, 500), (40, 900))]
    samples = [
        fit_costs.Sample(problem, tile, tile.estimate(problem, profile, true))
        for problem in problems
        for tile in BACKEND.matmul_tiles(problem, profile)
    ]
    fitted = fit_costs.fit(samples, profile, usual)
    assert fitted.fetch == pytest.approx(true.fetch, rel=0.1)
    assert (
        fit_costs.log_errors(samples, profile, fitted).std() < fit_costs.log_errors(samples, profile, usual).std() / 10
    )
