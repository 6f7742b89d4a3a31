"""A large batch starts through its first kernels while it still arrives."""

import pytest

from onnxruntime_ep_opencl.device import transfers
from onnxruntime_ep_opencl.partition.scheduler import upload_overlap
from onnxruntime_ep_opencl.runtime import io_binding
from support.helpers import assert_matches_cpu, parse_model, random_array

WEIGHTS = {"v": random_array(16, 8, 3, 3) / 8, "w": random_array(16, 16, 1, 1) / 4, "u": random_array(8, 16, 3, 3) / 12}


@pytest.fixture(params=["direct", "staged"])
def overlapping(request, use_profile, monkeypatch):
    """Small batches count as large. Staged, they pass through several rounds of pinned memory, on several threads."""
    use_profile("tensor")
    monkeypatch.setattr(upload_overlap, "LEAST_BYTES", 1)
    monkeypatch.setattr(io_binding, "LEAST_BYTES", 1)
    if request.param == "staged":
        limits = {"STAGING_BYTES": 40_000, "_LARGEST_PIECE": 3_000, "_THREADED_BYTES": 2_000}
        for name, nbytes in limits.items():
            monkeypatch.setattr(transfers, name, nbytes)
        request.getfixturevalue("staged")


def feeds(*batches):
    return [{"x": random_array(batch, 8, 16, 16, seed=seed)} for seed, batch in enumerate(batches)]


@pytest.mark.parametrize("batch", [pytest.param(8, marks=pytest.mark.slow), "N"])
def test_a_batch_is_computed_in_parts_and_what_outlives_them_is_kept(overlapping, batch):
    model = parse_model(
        f"""g (float[{batch},8,16,16] x) => (float[{batch},8,16,16] y) {{
            a = Conv<pads=[1,1,1,1]>(x, v)  b = Conv(a, w)  c = Relu(b)  d = Conv(c, w)  e = Conv<pads=[1,1,1,1]>(d, u)
            mean = ReduceMean(e)  y = Sub(e, mean) }}""",
        WEIGHTS,
    )
    counters = assert_matches_cpu(model, feeds(8, 8) if batch == 8 else feeds(1, 2, 3, 13, 8))
    assert counters.dispatches >= 4 * 4
    assert (counters.uploads, counters.waits) == (1, 1)


@pytest.mark.parametrize(
    "mixing", ["Slice(x, last, before, zero, last)", "Gather(x, order)", "Pad<mode='wrap'>(x, shift)", "Mul(x, each)"]
)
def test_a_kernel_that_tells_samples_apart_waits_for_them_all(overlapping, mixing):
    constants = {"last": [-1], "before": [-9], "zero": [0], "order": [7, 1, 2, 3, 4, 5, 6, 0]}
    constants |= {"shift": [1, 0, 0, 0, -1, 0, 0, 0], "each": random_array(8, 1, 1, 1)}
    node = mixing.replace("'", '"')
    model = parse_model(f"g (float[8,8,16,16] x) => (float[8,8,16,16] y) {{ y = {node} }}", constants)
    assert assert_matches_cpu(model, feeds(8, 8)).dispatches == 1
