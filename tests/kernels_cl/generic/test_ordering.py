"""Sorts, suppression, scatters and scans, with the kernels of a CPU and of a GPU."""

import numpy as np
import pytest

from support.helpers import assert_matches_cpu, assert_same, device_session, random_array
from support.one_node import Weight, assert_node_matches_cpu, node_model, random_integers
from support.operator_cases import floats, ints

pytestmark = pytest.mark.usefixtures("profile")


@pytest.fixture(params=["cpu", "mali"])
def profile(request, use_profile):
    return use_profile(request.param)


def places(limit, *shape):
    return np.random.default_rng(shape).integers(0, limit, shape)


@pytest.mark.parametrize("largest", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_top_k_of_any_length_with_one_plan(largest):
    model, _ = node_model("TopK", random_array(1, 1), ints(1), outputs=2, largest=largest, dynamic=True)
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_value = 1
    sizes = [(1, 1), (5, 0), (33, 33), (1024, 7), (1025, 1025), (4097, 1500), (20_000, 50), (17_000, 17_000)]
    runs = [{"in0": (20 * random_array(3, length)).round(), "in1": ints(k)} for length, k in sizes]
    assert assert_matches_cpu(model, runs, rtol=0, atol=0).compilations == 0


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64, np.float16])
def test_top_k_down_columns(dtype):
    x = random_integers(dtype, 2500, 3) if np.dtype(dtype).kind == "i" else random_array(2500, 3, dtype=dtype)
    assert_node_matches_cpu("TopK", x, Weight(ints(40)), axis=0, outputs=2, rtol=0, atol=0)


@pytest.mark.parametrize(("largest", "expected"), [(1, [200, 250, 290, 0, 1]), (0, [280, 0, 1, 2, 3])])
def test_nan_is_the_greatest_and_zeros_are_equal(largest, expected):
    x = np.tile(floats(0, -0.0), 150)
    x[[200, 250, 280, 290]] = -np.nan, np.nan, -np.inf, np.inf
    model, feeds = node_model("TopK", x, Weight(ints(5)), outputs=2, largest=largest)
    assert_same(device_session(model).run(None, feeds), [x[expected], ints(*expected)])


@pytest.mark.slow
@pytest.mark.parametrize("least_score", [None, np.float32(0.5)])
def test_suppression_of_many_boxes(least_score):
    def boxes(count):
        corners = 10 * random_array(2, count, 2)
        return np.concatenate([corners, corners + 3 + random_array(2, count, 2, seed=1)], axis=2)

    inputs = boxes(1), random_array(2, 3, 1), np.int64(1), np.float32(0.3), least_score
    model, feeds = node_model("NonMaxSuppression", *inputs, dynamic=True)
    runs = [
        {**feeds, "in0": boxes(count), "in1": random_array(2, 3, count).round(1), "in2": np.array(most)}
        for count, most in [(1, 5), (40, 0), (70, 33), (2500, 2**63 - 1), (5000, 100)]
    ]
    assert_matches_cpu(model, runs)


@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize("turns", [*(pytest.param(n, marks=pytest.mark.slow) for n in (1, 20)), 3000])
def test_updates_that_meet_take_effect_in_order(reduction, turns):
    x, updates, indices = random_array(7, 8), random_array(turns, 8), places(7, turns, 8)
    assert_node_matches_cpu("ScatterElements", x, indices, updates, reduction=reduction, rtol=0, atol=0)
    expected = x.copy()
    for row, update in zip(indices[:, 0], updates, strict=True):
        expected[row] = update + expected[row] if reduction == "add" else update
    model, feeds = node_model("ScatterND", x, indices[:, :1].copy(), updates, reduction=reduction)
    assert_same(device_session(model).run(None, feeds), [expected], 0, 0)


@pytest.mark.parametrize(("shape", "dtype"), [((2, 9, 528), np.float32), ((40, 3), np.int64)])
def test_running_sums_down_columns(shape, dtype):
    x = (9 * random_array(*shape)).astype(dtype)
    assert_node_matches_cpu("CumSum", x, Weight(np.array(-2)), exclusive=1, reverse=1, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.oclgrind
def test_small_cases_of_the_kernels_that_share_work():
    scores, corners = random_array(1, 1, 1100), random_array(1, 1100, 2)
    assert_node_matches_cpu("TopK", scores, Weight(ints(9)), outputs=2)
    limits = np.int64(20), np.float32(0.3), np.float32(1.5)
    assert_node_matches_cpu("NonMaxSuppression", np.concatenate([corners, corners + 1], axis=2), scores, *limits)
    for reduction in ("none", "add"):
        inputs = random_array(7, 2), places(7, 70, 2), random_array(70, 2)
        assert_node_matches_cpu("ScatterElements", *inputs, reduction=reduction)
