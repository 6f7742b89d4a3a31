from dataclasses import replace

import numpy as np
import pytest

from onnxruntime_ep_opencl.common import observers
from onnxruntime_ep_opencl.common.options import Options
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
