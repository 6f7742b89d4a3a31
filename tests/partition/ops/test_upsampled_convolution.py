"""A convolution after nearest-neighbour upsampling works on the small image."""

import json

import numpy as np
import pytest
from onnx.helper import make_node

from onnxruntime_ep_opencl.cli.profile import subgraph_runs
from support.helpers import assert_matches_cpu, build_model, device_session, random_array

CHANNELS = 16


def model_of(shape, factors, size, pads, weights=None):
    nodes = [
        make_node("Resize", ["x", "", "scales"], ["large"], mode="nearest"),
        make_node("Conv", ["large", "w", "bias"], ["sums"], pads=pads),
        make_node("Relu", ["sums"], ["y"]),
    ]
    weights = random_array(8, CHANNELS, *size) / 12 if weights is None else weights
    constants = {"scales": np.float32([1, 1, *factors]), "w": weights, "bias": random_array(8)}
    return build_model(nodes, {"x": (np.float32, [2, CHANNELS, *shape])}, weights=constants)


def taps_of(model, feeds):
    ((executor, inputs),) = subgraph_runs(device_session(model), feeds)
    (depth,) = {json.loads(launch.tuning[0])["K"] for launch in executor.profile(inputs) if launch.tuning}
    return depth // CHANNELS


@pytest.mark.parametrize(
    ("factors", "size", "pads", "taps"),
    [
        ((2, 2), (3, 3), [1, 1, 1, 1], 4),
        ((1, 2), (2, 5), [0, 3, 1, 1], 6),
        ((3,), (7,), [0, 0], 3),
        ((2, 4), (3, 3), [1, 1, 1, 1], 9),
        ((2, 2), (3, 3), [1, 1, 0, 1], 9),
    ],
)
def test_taps_on_copies_of_a_pixel_become_one(factors, size, pads, taps):
    shape = (5, 6)[: len(size)]
    model, feeds = model_of(shape, factors, size, pads), {"x": random_array(2, CHANNELS, *shape)}
    assert_matches_cpu(model, feeds)
    assert taps_of(model, feeds) == taps


@pytest.mark.parametrize("profile", ["cpu", "gpu", pytest.param("tensor", marks=pytest.mark.slow)])
def test_at_any_size(use_profile, profile):
    use_profile(profile)
    model = model_of(("H", "W"), (2, 2), (3, 3), [1] * 4)
    feeds = [{"x": random_array(2, CHANNELS, *shape)} for shape in [(1, 1), (7, 3)]]
    feeds[1]["x"][0, 3, 6, 1] = np.nan
    feeds[1]["x"][1, 5, 2, 1] = np.inf  # which gives NaN under taps of both signs
    assert_matches_cpu(model, feeds)
    assert taps_of(model, feeds[1]) == 4


def test_weights_whose_sums_would_overflow_stay_apart():
    model = model_of((4, 4), (2, 2), (3, 3), [1] * 4, np.full((8, CHANNELS, 3, 3), 2e38, np.float32))
    assert_matches_cpu(model, {"x": np.full((2, CHANNELS, 4, 4), 1e-30, np.float32)})
