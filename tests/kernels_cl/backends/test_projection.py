"""Float16 activations times large or quantised weights on tensor cores: GEMV, small batches and prompts."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from onnx.helper import make_node

from onnxruntime_ep_opencl.common import observers
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia import projection
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.mma import MmaTile
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.wgmma import WgmmaTile
from onnxruntime_ep_opencl.kernels_cl.dispatch import matmul, tile_ranking
from support.helpers import build_model, cpu_session, device_session, random_array, relative_error
from support.marks import RELEASE
from support.one_node import random_integers

HALF = np.float16
ONE_ROUNDING = 2**-11


@pytest.fixture
def run(monkeypatch):
    """Checks a model at each number of rows, and returns the kernels that each launched."""

    def check(model, K, all_rows, roundings):
        launched = []
        note = lambda executor, inputs: launched.append([each.name for each in executor.profile(inputs)])  # noqa: E731
        monkeypatch.setattr(observers, "on_run", [note])
        session, reference = device_session(model), cpu_session(model)
        for rows in all_rows:
            feeds = {"x": random_array(rows, K, dtype=HALF)}
            for result, expected in zip(session.run(None, feeds)[0], reference.run(None, feeds)[0], strict=True):
                assert relative_error(result, expected) < roundings * ONE_ROUNDING, rows
        return launched

    return check


def quantised(name, source, K, N, bits=4, block_size=32, has_zeros=False):
    blocks, seed = -(-K // block_size), ord(name[0])
    weights = {
        f"{name}_words": np.roll(random_integers(np.uint8, N, blocks, block_size * bits // 8), seed),
        f"{name}_scales": (random_array(N, blocks, seed=seed) / 2**bits / K**0.5).astype(HALF),
    }
    if has_zeros:
        weights[f"{name}_zeros"] = random_integers(np.uint8, N, -(-blocks * bits // 8))
    sizes = {"K": K, "N": N, "bits": bits, "block_size": block_size}
    return make_node("MatMulNBits", [source, *weights], [name], domain="com.microsoft", **sizes), weights


def batch_launches(profile):
    return ["pack_rows", "gemv"] if profile.info.misbuilds_branches else ["gemv_chain"]


def expected_launches(profile):
    prompt = ["pack_rows", "mixed_input"] if profile.has_instruction("wgmma") else ["contraction_warps"]
    return [["gemv"], batch_launches(profile), prompt]


@pytest.mark.slow
@pytest.mark.parametrize(
    "form",
    [
        {"K": 1300, "N": 38, "has_zeros": True},
        pytest.param({"K": 256, "N": 400, "bits": 8, "block_size": 128, "has_zeros": True}, marks=RELEASE),
        pytest.param({"K": 9000, "N": 16, "block_size": 64}, marks=RELEASE),
    ],
    ids=str,
)
def test_quantised_weights_at_any_number_of_rows(use_profile, device, run, form):
    profile = use_profile("tensor", info=replace(device.info, compute_units=2))
    node, weights = quantised("y", "x", **form)
    model = build_model([node], {"x": (HALF, ["M", form["K"]])}, weights=weights)
    assert run(model, form["K"], (1, 19, 130), roundings=2) == expected_launches(profile)


@pytest.mark.slow
def test_a_norm_and_two_projections_of_it_are_one_gemv(use_profile, run):
    profile = use_profile("tensor")
    (gate, gate_weights), (up, up_weights) = (quantised(name, "normed", 96, 48) for name in ("gate", "up"))
    nodes = [make_node("SimplifiedLayerNormalization", ["x", "gain"], ["normed"]), gate, up]
    nodes += [make_node("Sigmoid", ["gate"], ["open"]), make_node("Mul", ["open", "up"], ["y"])]
    weights = gate_weights | up_weights | {"gain": random_array(96, dtype=HALF)}
    launched = run(build_model(nodes, {"x": (HALF, ["M", 96])}, weights=weights), 96, (1, 2, 65), roundings=4)
    assert (
        launched[: 2 + profile.has_instruction("wgmma")]
        == expected_launches(profile)[: 2 + profile.has_instruction("wgmma")]
    )


@pytest.mark.slow
@pytest.mark.parametrize("as_fragments", [False, True])
def test_dense_weights_are_streamed_from_the_layout_that_the_tiles_use(use_profile, monkeypatch, run, as_fragments):
    profile = use_profile("tensor")
    if not profile.has_instruction("wgmma") and as_fragments:
        pytest.skip("these tensor cores have no warp groups")
    tile = WgmmaTile(64, 32, 64, 1, 1, True) if as_fragments else MmaTile(32, 32, 32, 1, 1, 32, 16, 1)
    monkeypatch.setattr(matmul, "_choose", lambda *_, **__: tile)
    monkeypatch.setattr(tile_ranking, "_RESULTS_PER_UNIT", (96, 96))
    monkeypatch.setattr(projection, "_FEWEST_DENSE_WEIGHTS", 1)
    weights = {"w": random_array(1120, 43, dtype=HALF) / 32, "bias": random_array(43, dtype=HALF)}
    model = build_model([make_node("Gemm", ["x", "w", "bias"], ["y"])], {"x": (HALF, ["M", 1120])}, weights=weights)
    assert run(model, 1120, (1, 64, 65), roundings=2) == [["gemv"], batch_launches(profile), [tile.name]]


@pytest.mark.slow
@pytest.mark.parametrize("outputs", [["y"], ["y", "normed"]], ids=["alone", "with the norm as an output"])
def test_a_dense_gemv_does_the_norm_before_it_and_the_gate_after_it(use_profile, monkeypatch, run, outputs):
    profile = use_profile("tensor")
    monkeypatch.setattr(tile_ranking, "_RESULTS_PER_UNIT", (96, 96))
    monkeypatch.setattr(projection, "_FEWEST_DENSE_WEIGHTS", 1)
    nodes = [make_node("SimplifiedLayerNormalization", ["x", "gain"], ["normed"])]
    nodes += [make_node("MatMul", ["normed", f"{name}_weights"], [name]) for name in ("gate", "up")]
    nodes += [make_node("Sigmoid", ["gate"], ["open"]), make_node("Mul", ["open", "up"], ["y"])]
    weights = {f"{name}_weights": random_array(96, 42, dtype=HALF, seed=len(name)) / 8 for name in ("gate", "up")}
    model = build_model(nodes, {"x": (HALF, ["M", 96])}, outputs, weights | {"gain": random_array(96, dtype=HALF)})
    token, batch, prompt = run(model, 96, (1, 19, 65), roundings=4)
    norm = ["rows"] * (len(outputs) - 1)
    assert (token, batch, prompt[:-1]) == ([*norm, "gemv"], norm + batch_launches(profile), ["rows"])


@pytest.mark.slow
def test_gemvs_that_follow_one_another_are_one_launch(use_profile, device, run):
    if device.info.misbuilds_branches:
        pytest.skip("this driver gets no chains")
    use_profile("tensor", info=replace(device.info, compute_units=2))
    (up, up_weights), (down, down_weights) = quantised("up", "x", 96, 288), quantised("down", "normed", 288, 96)
    nodes = [up, make_node("Erf", ["up"], ["a"]), make_node("SimplifiedLayerNormalization", ["a", "gain"], ["normed"])]
    nodes += [down, make_node("Erf", ["down"], ["b"]), make_node("Add", ["b", "x"], ["y"])]
    weights = up_weights | down_weights | {"gain": random_array(288, dtype=HALF)}
    model = build_model(nodes, {"x": (HALF, ["M", 96])}, weights=weights)
    assert run(model, 96, (1, 19, 1), roundings=4) == [["gemv_chain"]] * 3


@pytest.mark.release
def test_chains_of_several_threads_share_the_device(use_profile):
    use_profile("tensor")
    layers = [quantised(f"{chr(97 + n)}_out", f"{chr(96 + n)}_out" if n else "x", 1024, 1024) for n in range(4)]
    weights = {name: array for _, own in layers for name, array in own.items()}
    model = build_model([node for node, _ in layers], {"x": (HALF, ["M", 1024])}, ["d_out"], weights)
    session, reference = device_session(model), cpu_session(model)

    def check(rows):
        feeds = {"x": random_array(rows, 1024, dtype=HALF)}
        (first,) = session.run(None, feeds)
        assert relative_error(first, reference.run(None, feeds)[0]) < 8 * ONE_ROUNDING
        assert all(np.array_equal(session.run(None, feeds)[0], first) for _ in range(20))

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(check, (1, 1, 1, 1, 5, 17)))
