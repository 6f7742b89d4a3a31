"""Row reductions and pointwise maps, at the lengths where their work is divided differently."""

from dataclasses import replace

import numpy as np
import pytest

import onnxruntime_ep_opencl as opencl
from support.helpers import assert_matches_cpu, device_session, parse_model, random_array

LOWEST = np.finfo(np.float32).min
PROFILES = ["cpu", "gpu", "mali"]


def softmax_model(shape, axis=-1):
    return parse_model(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Softmax<axis={axis}>(x) }}")


@pytest.mark.oclgrind
@pytest.mark.parametrize("profile", PROFILES)
def test_rows_of_any_length_share_one_kernel(use_profile, profile):
    use_profile(profile)
    feeds = [{"x": random_array(3, length) * 4} for length in (1, 2, 15, 16, 17, 63, 257, 1030)]
    counters = assert_matches_cpu(softmax_model("N,L"), feeds, atol=1e-9)
    assert (counters.dispatches, counters.compilations) == (1, 0)


@pytest.mark.oclgrind
@pytest.mark.parametrize("profile", ["cpu", "gpu"])
@pytest.mark.parametrize(("length", "launches"), [(37, 1), (768, 1), (8200, 5)])
def test_a_fixed_row_is_one_launch_unless_it_is_long_enough_to_split(use_profile, profile, length, launches):
    use_profile(profile)
    model = parse_model(
        f"""g (float[N,{length}] x) => (float[N,{length}] y, float[N,1] mean) {{
            y, mean = LayerNormalization(x, scale, bias) }}""",
        {"scale": random_array(length), "bias": random_array(length, seed=1)},
    )
    x = random_array(3, length)
    x[1, : length * 2 // 3], x[1, length * 2 // 3 :] = 0, 3
    assert assert_matches_cpu(model, {"x": x}).dispatches <= launches


@pytest.mark.oclgrind
@pytest.mark.parametrize("profile", PROFILES)
def test_rows_can_run_across_memory(use_profile, profile):
    use_profile(profile)
    feeds = [{"x": random_array(*shape)} for shape in [(1, 1, 3), (2, 7, 19), (1, 70, 32)]]
    assert assert_matches_cpu(softmax_model("N,L,W", axis=1), feeds).dispatches == 1
    assert assert_matches_cpu(softmax_model("2,37,48", axis=1), {"x": random_array(2, 37, 48)}).dispatches == 1


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_long_sums_keep_their_last_digits(use_profile, profile):
    use_profile(profile)
    model = parse_model("g (float[L,4] x) => (float[1,4] y) { y = ReduceSum(x, axes) }", {"axes": np.array([0])})
    (total,) = device_session(model).run(None, {"x": np.full((50_001, 4), 0.1, np.float32)})
    np.testing.assert_allclose(total, 5000.1, rtol=1e-5)  # one running sum is off by 5e-4


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
@pytest.mark.parametrize("repeats", [1, 19])
def test_masked_softmax_rows(use_profile, profile, repeats):
    use_profile(profile)
    x = np.tile(np.array([[LOWEST, LOWEST], [-np.inf, 0], [-np.inf, -np.inf]], np.float32), repeats)
    with opencl.trace() as counters:
        (result,) = device_session(softmax_model("N,L")).run(None, {"x": x})
    assert counters.dispatches == 1
    np.testing.assert_allclose(result * repeats, np.tile([[0.5, 0.5], [0, 1], [np.nan, np.nan]], repeats), rtol=1e-6)


@pytest.mark.oclgrind
@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_integer_rows_keep_all_64_bits(use_profile, profile):
    use_profile(profile)
    model = parse_model(
        "g (int64[N,L] x) => (int64[N,1] most, int64[N,1] at) { most = ReduceMax(x, axes)  at = ArgMax<axis=1>(x) }",
        {"axes": np.array([1])},
    )
    x = 2**53 + np.random.default_rng(0).integers(0, 9, (3, 300))
    with opencl.trace() as counters:
        most, at = device_session(model).run(None, {"x": x})
    assert counters.dispatches > 0
    np.testing.assert_array_equal(most, x.max(axis=1, keepdims=True))
    np.testing.assert_array_equal(at, x.argmax(axis=1, keepdims=True))


@pytest.mark.oclgrind
@pytest.mark.parametrize("profile", ["cpu", "gpu"])
@pytest.mark.parametrize(("last", "lengths"), [("L", (1, 15, 16, 37, 4200)), (32, (32,)), (37, (37,))])
def test_a_map_covers_every_element_once(use_profile, profile, last, lengths):
    use_profile(profile)
    model = parse_model(
        f"""g (float[N,{last}] x, float[N,1] row, float[{last}] column) => (float[N,{last}] y, bool[N,{last}] z) {{
            a = Mul(x, row)  b = Add(a, column)  y = Sigmoid(b)  z = Less(x, row) }}"""
    )
    feeds = [{"x": random_array(3, n), "row": random_array(3, 1), "column": random_array(n)} for n in lengths]
    assert_matches_cpu(model, feeds)


@pytest.mark.oclgrind
@pytest.mark.parametrize("profile", ["cpu", "gpu"])
@pytest.mark.parametrize(("channels", "stride"), [(48, 1), (20, 2)])
def test_a_window_stays_inside_its_image(use_profile, profile, channels, stride):
    use_profile(profile)
    model = parse_model(
        f"""g (float[N,H,W,{channels}] x) => (float[N,?,?,{channels}] y) {{
            t = Transpose<perm=[0,3,1,2]>(x)
            c = Conv<group={channels}, pads=[1,1,1,1], strides=[{stride},{stride}]>(t, w)
            y = Transpose<perm=[0,2,3,1]>(c) }}""",
        {"w": random_array(channels, 1, 3, 3)},
    )
    feeds = [{"x": random_array(*shape, channels)} for shape in [(1, 1, 1), (1, 2, 3), (2, 5, 9)]]
    assert assert_matches_cpu(model, feeds).dispatches == 1


def test_few_long_rows_across_memory_take_narrow_groups(use_profile, device):
    use_profile("gpu", info=replace(device.info, compute_units=64))
    model = parse_model("g (float[3001,13] x) => (float[1,13] y) { y = ReduceMax(x, axes) }", {"axes": [0]})
    assert_matches_cpu(model, {"x": random_array(3001, 13)})


def test_a_large_map_that_gathers():
    model = parse_model("g (float[1501,804] x) => (float[804,1501] y) { y = Transpose(x) }")
    assert_matches_cpu(model, {"x": random_array(1501, 804)}, rtol=0, atol=0)
