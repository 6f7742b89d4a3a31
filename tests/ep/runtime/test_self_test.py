from dataclasses import replace

import numpy as np
import pytest

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.common import observers
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.kernels_cl.target.device_info import DeviceInfo
from onnxruntime_ep_opencl.kernels_cl.target.profiles import profile_for
from onnxruntime_ep_opencl.runtime import self_test
from onnxruntime_ep_opencl.runtime.executor import Executor
from support.helpers import assert_matches_cpu, layer_model, random_array


def test_the_trial_product_passes_on_a_working_device(device):
    assert self_test._fault(device, device.profile, Options.resolve()) == ""


def test_a_profile_that_computes_wrongly_gives_way_only_at_that_precision(device, use_profile, monkeypatch, tmp_path):
    suspect = use_profile("tensor", fallback="gpu")
    options = Options.resolve({"cache_dir": tmp_path})
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="came out wrong"):
        patch.setattr(Executor, "outputs_for", lambda _, inputs: [np.zeros((len(inputs[0]), 8), np.float32)])
        assert self_test.trusted_profile(device, options).name == "gpu"
    assert device.profile is suspect

    launched = []
    monkeypatch.setattr(observers, "on_run", [lambda executor, inputs: launched.extend(executor.profile(inputs))])
    assert_matches_cpu(layer_model(), {"x": random_array(4, 8)}, cache_dir=tmp_path)
    assert [launch.name for launch in launched] == ["contraction_portable"]

    monkeypatch.setattr(self_test, "_fault", lambda *_: "")
    assert self_test.trusted_profile(device, replace(options, precision="fp16")) is suspect


def test_a_trace_leaves_out_the_self_test(device, use_profile, tmp_path):
    suspect = use_profile("mali", fallback="gpu")
    with opencl.trace() as counters:
        before = replace(counters)
        assert self_test.trusted_profile(device, Options.resolve({"cache_dir": tmp_path})) is suspect
    assert vars(counters) == vars(before)


def test_only_gpus_whose_costs_are_not_known_are_calibrated():
    gpu = DeviceInfo("GPU", "NVIDIA Corporation", False, 80, 1024, 49152, 2**31, 2**33)
    known = [replace(gpu, compute_capability=each) for each in [(7, 5), (9, 0)]] + [replace(gpu, is_cpu=True)]
    assert not any(profile_for(info).calibrates for info in known)
    assert profile_for(replace(gpu, vendor="Qualcomm")).calibrates
