"""Group and instance norms over images that are large enough to be summed in parts."""

import numpy as np
import pytest

from support.helpers import assert_matches_cpu, device_session, parse_model, random_array, relative_error

EXPORTED = """g (float[N,3,H,W] x) => (float[N,24,H,W] y) {
    c = Conv(x, w)  grouped = Reshape(c, groups)  n = InstanceNormalization(grouped, ones, zeros)
    whole = Shape(c)  back = Reshape(n, whole)  scaled = Mul(back, gain)  y = Sigmoid(scaled) }"""


@pytest.mark.oclgrind
@pytest.mark.parametrize("profile", ["gpu", "mali"])
def test_an_exported_group_norm_is_three_launches_in_the_layout_of_its_input(use_profile, profile):
    use_profile(profile)
    weights = {"w": random_array(24, 3, 1, 1), "groups": [0, 4, -1], "gain": random_array(24, 1, 1)}
    model = parse_model(EXPORTED, weights | {"ones": random_array(4), "zeros": random_array(4, seed=1)})
    feeds = [{"x": random_array(*sizes)} for sizes in [(2, 3, 23, 17), (1, 3, 1, 2)]]
    assert assert_matches_cpu(model, feeds).dispatches == 4


@pytest.mark.parametrize(
    ("operator", "opset", "scales"),
    [
        ("InstanceNormalization", 21, 6),
        ("GroupNormalization<num_groups=2>", 21, 6),
        ("GroupNormalization<num_groups=2>", 18, 2),
    ],
)
def test_a_large_mean_and_an_outlier_cost_no_accuracy(use_profile, operator, opset, scales):
    use_profile("gpu")
    weights = {"scale": np.ones(scales, np.float32), "bias": np.zeros(scales, np.float32)}
    model = parse_model(
        f"g (float[1,6,70,91] x) => (float[1,6,70,91] y) {{ y = {operator}(x, scale, bias) }}", weights, opset
    )
    x = random_array(1, 6, 70, 91) + 30
    x[..., 0, 0] = 1000
    rows = x.astype(np.float64).reshape(6 if "Instance" in operator else 2, -1)
    expected = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + 1e-5)
    assert relative_error(device_session(model).run(None, {"x": x})[0], expected.reshape(x.shape)) < 1e-6
