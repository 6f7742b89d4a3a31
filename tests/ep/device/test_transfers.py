from dataclasses import replace

import pytest

from onnxruntime_ep_opencl.device.transfers import Transfers
from support.helpers import assert_matches_cpu, parse_model, random_array


@pytest.mark.parametrize("is_integrated", [False, True])
def test_only_a_gpu_with_its_own_memory_stages_its_copies(device, use_profile, request, monkeypatch, is_integrated):
    use_profile("gpu")
    monkeypatch.setattr(device, "info", replace(device.info, is_cpu=False, has_unified_memory=is_integrated))
    request.getfixturevalue("pool")
    staged, reserve = [], Transfers._reserve
    monkeypatch.setattr(Transfers, "_reserve", lambda self, nbytes: staged.append(nbytes) or reserve(self, nbytes))
    model = parse_model("g (float[9000] x) => (float[9000] y) { y = Relu(x) }")
    assert_matches_cpu(model, {"x": random_array(9000)})
    assert len(staged) == (0 if is_integrated else 2)
