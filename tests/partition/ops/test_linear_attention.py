"""The operators of hybrid and multimodal decoders."""

import numpy as np
import pytest
from onnx.helper import make_node

from support.helpers import assert_matches_cpu, build_model, cpu_session, device_session, random_array

slow = pytest.mark.slow


def model_of(op_type, runs, outputs=1, **attributes):
    """Axes that differ between the runs are symbolic. A name that starts with _ is an omitted input."""
    inputs = {
        name: (
            x.dtype,
            [n if all(run[name].shape[axis] == n for run in runs) else None for axis, n in enumerate(x.shape)],
        )
        for name, x in runs[0].items()
        if name[0] != "_"
    }
    names = [name if name in inputs else "" for name in runs[0]]
    node = make_node(op_type, names, [f"y{n}" for n in range(outputs)], domain="com.microsoft", **attributes)
    return build_model([node], inputs)


def check(op_type, runs, outputs=1, **attributes):
    feeds = [{name: x for name, x in run.items() if name[0] != "_"} for run in runs]
    assert_matches_cpu(model_of(op_type, runs, outputs, **attributes), feeds)


def attention_inputs(tokens, queries=2, keys=2, heads=4, depth=40, channels=48, by_channel=False, past=True):
    return {
        "q": random_array(2, tokens, queries * depth),
        "k": random_array(2, tokens, keys * depth, seed=1) / depth**0.5,
        "v": random_array(2, tokens, heads * channels),
        "past" if past else "_past": random_array(2, heads, depth, channels),
        "decay": -np.abs(random_array(2, tokens, heads * (depth if by_channel else 1), seed=2)) / 4,
        "beta": np.abs(np.tanh(random_array(2, tokens, heads))),
    }


@pytest.mark.parametrize(
    ("rule", "form", "profile"),
    [
        ("gated_delta", {}, None),
        pytest.param("gated_delta", {"depth": 75, "channels": 35}, "gpu", marks=slow),
        pytest.param("gated_delta", {"queries": 8, "keys": 4, "by_channel": True}, "gpu", marks=slow),
        pytest.param("gated", {"queries": 4, "keys": 4, "by_channel": True, "channels": 5}, None, marks=slow),
        pytest.param("delta", {"past": False}, None, marks=slow),
        pytest.param("linear", {"depth": 8}, "gpu", marks=slow),
    ],
)
def test_linear_attention(rule, form, profile, use_profile):
    use_profile(profile)
    runs = [attention_inputs(tokens, **form) for tokens in (1, 37)]
    check("LinearAttention", runs, 2, update_rule=rule, q_num_heads=form.get("queries", 2), kv_num_heads=4)


def assert_window_holds_the_last_states(op_type, whole, token_axes, **attributes):
    """The CPU provider has no windows, so each state comes from a run of its own."""

    def first(count):
        return whole | {name: whole[name].take(range(count), axis) for name, axis in token_axes.items()}

    runs = [first(count) | {"past": np.stack([whole["past"] + n for n in (2, 1, 0)])} for count in (2, 5)]
    session = device_session(model_of(op_type, runs, 2, state_window=3, **attributes))
    plain = cpu_session(model_of(op_type, [first(1), first(2)], 2, **attributes))
    for count, run in zip((2, 5), runs, strict=True):
        states = [plain.run(None, first(n))[1] if n else 0 * whole["past"] for n in range(count - 2, count + 1)]
        output, window = session.run(None, run)
        np.testing.assert_allclose(output, plain.run(None, first(count))[0], atol=1e-4)
        np.testing.assert_allclose(window, states, atol=1e-4)


@slow
def test_windows_of_states():
    axes = dict.fromkeys(["q", "k", "v", "decay", "beta"], 1)
    assert_window_holds_the_last_states("LinearAttention", attention_inputs(5), axes, q_num_heads=2, kv_num_heads=4)
    inputs = {
        "x": random_array(2, 8, 5),
        "w": random_array(8, 1, 4),
        "b": random_array(8),
        "past": random_array(2, 8, 3),
    }
    assert_window_holds_the_last_states("CausalConvWithState", inputs, {"x": 2})


@pytest.mark.parametrize(
    ("outer", "packed", "by_channel", "activation"),
    [
        ((2, -1), False, False, "softplus"),
        pytest.param((-1,), True, False, "none", marks=slow),
        pytest.param((-1,), False, True, "sigmoid", marks=slow),
    ],
)
def test_gated_delta_net(outer, packed, by_channel, activation):
    def inputs(tokens):
        def values(*shape, seed=0):
            return random_array(2, tokens, *shape, seed=seed).reshape(*outer, *shape)

        small = values(2, 16, seed=1) * np.float32([[1], [1e-6]])
        apart = {"q": values(2, 16), "k": small, "v": values(4, 32), "_starts": None}
        gate = (4, 16) if by_channel else (4,)
        return {
            **({"qkv": values(192), "_k": None, "_v": None, "_starts": None} if packed else apart),
            "decay": -np.abs(values(*gate)),
            "beta": values(4, seed=1),
            "past": random_array(2, 4, 32, 16),
            **({} if activation == "none" else {"a_log": random_array(4), "dt_bias": random_array(*gate, seed=1)}),
        }

    attributes = {"gate_activation": activation, "beta_activation": "sigmoid", "qk_l2_norm": 1}
    check("GatedDeltaNet", [inputs(1), inputs(9)], 2, **attributes)


@pytest.mark.parametrize(
    ("taps", "past", "attributes"),
    [(4, "past", {"activation": "silu"}), (12, "_past", {}), (3, "past", {"dilation": 2, "channels_last": 1})],
)
def test_causal_convolution(taps, past, attributes):
    def series(length, seed=0):
        return random_array(*((2, length, 3, 8) if "channels_last" in attributes else (2, 24, length)), seed=seed)

    state = series((taps - 1) * attributes.get("dilation", 1), seed=1)
    runs = [{"x": series(n), "w": random_array(24, 1, taps), "b": random_array(24), past: state} for n in (1, 2, 33)]
    check("CausalConvWithState", runs, 2, **attributes)


def test_gates():
    x, y = random_array(2, 3, 64), random_array(2, 3, 64, seed=1)
    for activation in ("silu", "sigmoid"):
        check("GatedRMSNorm", [{"x": x, "scale": random_array(16), "gate": y}], activation=activation, epsilon=0.1)
    check("GatedAdd", [{"x": x, "y": y, "gate": random_array(2, 3, 1)}])
    check("LinearAttentionGate", [{"a": 30 * x, "bias": random_array(64), "scale": -y[0, 0], "b": y}], 2)


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 5, 96), {"mrope_section": [4, 7, 5], "num_heads": 3}),
        ((2, 3, 5, 32), {"mrope_section": [8, 5, 3], "mrope_layout": 1, "interleaved": 1, "scale": 0.5}),
        ((2, 5, 128), {"mrope_section": [6, 4, 6], "mrope_layout": 1, "rotary_embedding_dim": 32, "num_heads": 2}),
    ],
)
def test_multimodal_rotary_embedding(shape, attributes):
    ids = np.random.default_rng(0).integers(50, size=(3, 2, 5))
    run = {"x": random_array(*shape), "ids": ids, "cos": random_array(50, 16), "sin": random_array(50, 16, seed=1)}
    check("MRotaryEmbedding", [run], **attributes)
