"""The CPU provider lacks these operators, so it runs the standard ones that they stand for."""

import numpy as np
import pytest

from support.helpers import assert_same, cpu_session, device_session, random_array
from support.one_node import Weight, node_model


def on_cpu(operator, *inputs, **arguments):
    model, feeds = node_model(operator, *inputs, **arguments)
    return cpu_session(model).run(None, feeds)[0]


def assert_gives(expected, operator, *inputs, tolerance=1e-4, **arguments):
    model, feeds = node_model(f"com.microsoft.{operator}", *inputs, outputs=len(expected), **arguments)
    assert_same(device_session(model).run(None, feeds), expected, tolerance, tolerance)


def first(x):
    return np.moveaxis(x, -1, 1).copy()


def last(x):
    return np.moveaxis(x, 1, -1).copy()


X, SCALE, SHIFT, BIAS = random_array(2, 5, 6, 8), *(random_array(8, seed=seed) for seed in range(3))


@pytest.mark.parametrize(("group", "wrap"), [(1, Weight), (2, np.asarray), (8, Weight)])
def test_nhwc_conv(group, wrap):
    weights, geometry = random_array(8, 3, 2, 8 // group), {"group": group, "pads": [1, 0, 1, 1], "strides": [2, 1]}
    expected = last(on_cpu("Conv", first(X), first(weights), BIAS, **geometry))
    assert_gives([expected], "NhwcConv", X, wrap(weights), Weight(BIAS), **geometry)


def test_group_norm_of_halves_with_the_channels_first():
    x = first(X).astype(np.float16)
    expected = on_cpu("GroupNormalization", x.astype(np.float32), SCALE, SHIFT, num_groups=4).astype(np.float16)
    assert_gives([expected], "GroupNorm", x, SCALE, SHIFT, groups=4, activation=0, channels_last=0, tolerance=1e-3)


@pytest.mark.parametrize("shape", [X.shape, (2, 1, 1, 8), (2, 8)])
def test_skip_group_norm(shape):
    skip = random_array(*shape, seed=1)
    total = X + (skip if skip.ndim == 4 else skip[:, None, None]) + BIAS
    normed = last(on_cpu("GroupNormalization", first(total), SCALE, SHIFT, num_groups=2, epsilon=0.1))
    inputs = X, Weight(SCALE), Weight(SHIFT), skip, Weight(BIAS)
    expected = [normed / (1 + np.exp(-normed)), total]
    assert_gives(expected, "SkipGroupNorm", *inputs, groups=2, activation=1, epsilon=0.1, dynamic=True)


def test_the_operators_that_add_a_bias():
    value, gate = np.split(X[0] + BIAS, 2, axis=-1)
    assert_gives([value * on_cpu("Gelu", gate)], "BiasSplitGelu", X[0], Weight(BIAS))
    assert_gives([X[0] + BIAS + X[1]], "BiasAdd", X[0], Weight(BIAS), X[1])
    weights = random_array(8, 8)
    expected = on_cpu("Gelu", X[0] @ weights + BIAS, approximate="tanh")
    assert_gives([expected], "GemmFastGelu", X[0], Weight(weights), Weight(BIAS))


def test_attention_with_packed_inputs():
    packed = random_array(2, 5, 4, 3, 8)
    query, key, value = (packed[:, :, :, part].reshape(2, 5, 32) for part in range(3))
    expected = on_cpu("com.microsoft.MultiHeadAttention", query, key, value, num_heads=4)
    assert_gives([expected], "MultiHeadAttention", packed, num_heads=4)
    assert_gives([expected], "MultiHeadAttention", query, packed[:, :, :, 1:].copy(), num_heads=4)
