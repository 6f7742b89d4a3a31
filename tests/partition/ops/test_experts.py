"""MoE and QMoE."""

import numpy as np
import pytest
from onnx.helper import make_node

from support.helpers import assert_matches_cpu, build_model, cpu_session, device_session, random_array, relative_error

EXPERTS, WIDTH, INNER = 6, 64, 96
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = {**SWIGLU, "activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}


def feeds(*tokens, dtype=np.float32):
    return [
        {"x": random_array(1, n, WIDTH, dtype=dtype), "scores": random_array(n, EXPERTS, dtype=dtype)} for n in tokens
    ]


def model_of(op_type, inputs, weights, dtype=np.float32, **attributes):
    names = ["x", "scores", *(name if name in weights or name == "scores" else "" for name in inputs)]
    node = make_node(op_type, names, ["y"], domain="com.microsoft", **{"k": 2, **attributes})
    inputs = {"x": (dtype, ["batch", "length", WIDTH]), "scores": (dtype, ["tokens", EXPERTS])}
    return build_model([node], inputs, weights=weights)


def dense_weights(rows):
    shapes = {"up": (rows, WIDTH), "up_bias": (rows,), "down": (WIDTH, INNER), "down_bias": (WIDTH,)}
    return {name: random_array(EXPERTS, *shape) / 8 for name, shape in shapes.items()}


def dense(weights, **attributes):
    return model_of("MoE", ["up", "up_bias", "down", "down_bias", "third", "third_bias"], weights, **attributes)


def quantised(bits=4, block=32, zeros=False, dtype=np.float32, mixing="", **attributes):
    random, weights = np.random.default_rng(0), {}
    for name, (rows, depth) in {"up": (2 * INNER, WIDTH), "down": (WIDTH, INNER)}.items():
        scales = (EXPERTS, rows, depth // block) if block else (EXPERTS, rows)
        weights[name] = random.integers(256, size=(EXPERTS, rows, depth * bits // 8), dtype=np.uint8)
        weights[f"{name}_scales"] = (random.uniform(0.2, 0.4, scales) / 2**bits).astype(dtype)
        weights[f"{name}_bias"] = random_array(EXPERTS, rows, dtype=dtype) / 8
        if zeros:
            packed = (*scales[:-1], -(-scales[-1] * bits // 8))
            weights[f"{name}_zeros"] = random.integers(256, size=packed, dtype=np.uint8)
    inputs = [f"{name}{part}" for name in ("up", "down", "third") for part in ("", "_scales", "_bias")]
    attributes |= {"expert_weight_bits": bits, **({"block_size": block} if block else {})}
    return model_of("QMoE", [*inputs, "up_zeros", "down_zeros", "", mixing], weights, dtype, **SWIGLU | attributes)


@pytest.mark.parametrize(
    "attributes",
    [
        {**CLAMPED, "normalize_routing_weights": 1},
        pytest.param({"activation_type": "gelu", "k": 1}, marks=pytest.mark.slow),
        pytest.param({"activation_type": "silu", "k": EXPERTS}, marks=pytest.mark.slow),
        pytest.param({"activation_type": "relu"}, marks=pytest.mark.slow),
    ],
)
def test_dense_experts(attributes):
    weights = dense_weights(2 * INNER if "swiglu_fusion" in attributes else INNER)
    assert_matches_cpu(dense(weights, **attributes), feeds(1, 2, 7, 300))


@pytest.mark.slow
def test_the_other_forms_of_swiglu_equal_the_interleaved_one():
    weights = dense_weights(2 * INNER)
    gate, linear = ({name: weights[name][:, start::2] for name in ("up", "up_bias")} for start in (0, 1))
    joined = weights | {name: np.concatenate([gate[name], linear[name]], axis=1) for name in gate}
    apart = weights | gate | {"third": linear["up"], "third_bias": linear["up_bias"]}
    reference = cpu_session(dense(weights, **SWIGLU))
    for model in (dense(joined, **SWIGLU | {"swiglu_fusion": 2}), dense(apart, activation_type="silu")):
        session = device_session(model)
        for one in feeds(1, 9):
            assert relative_error(session.run(None, one), reference.run(None, one)) < 1e-5


def test_four_bit_experts():
    assert_matches_cpu(quantised(**CLAMPED), feeds(1, 3, 100))


@pytest.mark.slow
@pytest.mark.parametrize(
    "form",
    [
        {"block": 16, "zeros": True},
        {"block": 0, "zeros": True},
        {"bits": 8, "block": 0},
        {"bits": 2},
        {"mixing": "scores"},
    ],
)
def test_other_quantised_experts(form):
    assert_matches_cpu(quantised(**form), feeds(1, 20), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["gpu", "tensor"])
@pytest.mark.parametrize("block", [32, 0])
def test_float16_experts_on_gpus(profile, block, use_profile):
    use_profile(profile)
    model = quantised(block=block, zeros=True, dtype=np.float16)
    session, reference = device_session(model), cpu_session(model)
    for one in feeds(1, 2, 70, dtype=np.float16):
        assert relative_error(session.run(None, one), reference.run(None, one)) < 2e-3


@pytest.mark.slow
def test_dense_experts_on_gpus(use_profile):
    use_profile("gpu")
    assert_matches_cpu(dense(dense_weights(2 * INNER), **SWIGLU), feeds(1, 70))


def test_ties_are_broken_as_on_the_cpu():
    tied = [one | {"scores": np.round(one["scores"])} for one in feeds(1, 100)]
    assert_matches_cpu(quantised(**CLAMPED), tied)
    assert_matches_cpu(dense(dense_weights(2 * INNER), **CLAMPED, normalize_routing_weights=1), tied)


def test_experts_that_are_not_chosen_and_other_tokens_do_not_reach_the_result():
    weights = dense_weights(2 * INNER)
    for name in weights:
        weights[name][0] = np.nan
    session = device_session(dense(weights, **CLAMPED, normalize_routing_weights=1))
    for one in feeds(1, 40, 0):
        one["scores"][:, 0], one["scores"][1:2] = -np.inf, np.nan
        is_finite = np.isfinite(session.run(None, one)[0][0]).all(axis=1)
        assert list(is_finite) == [token != 1 for token in range(len(is_finite))]
