from dataclasses import replace

import numpy as np
import pytest

import onnxruntime_ep_opencl as opencl
from support.helpers import assert_matches_cpu, cpu_session, device_session, parse_model, random_array, relative_error

LOWEST = np.finfo(np.float32).min


def attention_model(depth, columns, ending="o = MatMul(p, v)"):
    return parse_model(
        f"""g (float[B,2,Q,{depth}] q, float[B,2,K,{depth}] k, float[B,2,K,{columns}] v, float[B,1,Q,K] mask)
            => (float[B,2,Q,{columns}] o) {{
            kt = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, kt)  scaled = Div(s, root)  masked = Add(scaled, mask)
            p = Softmax(masked)  {ending} }}""",
        {"root": np.float32(depth**0.5), "zero": np.float32(0)},
    )


def feeds_for(batch, rows, keys, depth, columns):
    shapes = {"q": (2, rows, depth), "k": (2, keys, depth), "v": (2, keys, columns), "mask": (1, rows, keys)}
    return {name: random_array(batch, *shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


# Oclgrind picks the wrong lane in the tensor kernel's path for infinite values; the next test covers that kernel.
@pytest.mark.parametrize(
    "profile",
    [
        *(pytest.param(name, marks=pytest.mark.oclgrind) for name in ("cpu", "gpu")),
        pytest.param("tensor", marks=pytest.mark.slow),
    ],
)
def test_attention_is_one_launch_at_every_length(use_profile, profile):
    use_profile(profile)
    feeds = [feeds_for(*sizes, 24, 40) for sizes in [(2, 37, 45), (1, 1, 150), (1, 70, 3), (1, 6, 1)]]
    mask = feeds[0]["mask"][0, 0]
    mask[0], mask[1], mask[2, :-1], mask[3, 1:] = LOWEST, -np.inf, -np.inf, LOWEST
    feeds[0]["v"][1, 0, 5, 7] = np.inf
    assert assert_matches_cpu(attention_model(24, 40), feeds).dispatches == 1


@pytest.mark.oclgrind
@pytest.mark.parametrize(
    "profile", ["cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mali", "tensor"))]
)
def test_masked_rows_can_be_zeroed_and_heads_can_be_odd(use_profile, profile):
    use_profile(profile)
    model = attention_model(5, 7, "nan = IsNaN(p)  safe = Where(nan, zero, p)  o = MatMul(safe, v)")
    feeds = [feeds_for(1, rows, 11, 5, 7) for rows in (2, 9)]
    for one_run in feeds:
        one_run["mask"][0, 0, 1] = -np.inf
    assert assert_matches_cpu(model, feeds).dispatches == 1


@pytest.mark.parametrize("lanes", [8, 16])
def test_a_cpu_takes_long_queries_and_wide_heads_in_blocks(use_profile, lanes):
    use_profile("cpu", lanes=lanes)
    feeds = [feeds_for(1, rows, keys, 16, 80) for rows, keys in [(131, 64), (3, 200)]]
    feeds[1]["mask"][..., :130] = -np.inf
    assert assert_matches_cpu(attention_model(16, 80), feeds).dispatches == 1


@pytest.mark.parametrize(
    ("profile", "depth", "columns"),
    [
        ("nvidia-portable", 64, 64),
        pytest.param("mali", 128, 128, marks=pytest.mark.slow),
        *(pytest.param("tensor", *sizes, marks=pytest.mark.slow) for sizes in [(64, 64), (40, 24), (72, 8)]),
    ],
)
def test_a_gpu_walks_over_long_keys_with_few_and_with_many_rows(use_profile, device, profile, depth, columns):
    use_profile(profile, info=replace(device.info, compute_units=2))
    feeds = [feeds_for(1, rows, keys, depth, columns) for rows, keys in [(70, 131), (9, 256)]]
    feeds[0]["mask"][..., :70] = -np.inf
    feeds[1]["mask"][..., 200:] += 30
    assert assert_matches_cpu(attention_model(depth, columns), feeds).dispatches == 1


@pytest.mark.slow
@pytest.mark.parametrize("rows", [9, 70])
def test_half_precision_keeps_scores_past_its_range(use_profile, device, rows):
    use_profile("tensor", info=replace(device.info, compute_units=2))
    model, feeds = attention_model(32, 32), feeds_for(1, rows, 80, 32, 32)
    feeds["q"][..., 0], feeds["k"][..., 0] = 512, 256
    with opencl.trace() as counters:
        (result,) = device_session(model, precision="fp16").run(None, feeds)
    assert counters.dispatches == 1
    # Scores near 2**17 have float32 steps of 2**-6, which the weights inherit.
    assert relative_error(result, cpu_session(model).run(None, feeds)[0]) < 2**-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "depth", "columns", "limit"),
    [("fp32", 40, 24, 2e-6), ("fp16", 80, 128, 2**-10), ("fp16", 64, 64, 2**-10), ("tf32", 64, 64, 2**-10)],
)
def test_long_keys_are_prepacked_once_for_all_queries(use_profile, device, precision, depth, columns, limit):
    if not use_profile("tensor", info=replace(device.info, compute_units=2)).has_instruction("wgmma"):
        pytest.skip("these tensor cores have no warp groups")
    model, feeds = attention_model(depth, columns), feeds_for(1, 260, 650, depth, columns)
    feeds["mask"][..., :150] = -np.inf
    with opencl.trace() as counters:
        (result,) = device_session(model, precision=precision).run(None, feeds)
    assert counters.dispatches == 2
    assert relative_error(result, cpu_session(model).run(None, feeds)[0]) < limit


def test_on_a_gpu_a_costly_query_is_computed_where_it_is_read(use_profile):
    use_profile("gpu")
    model = parse_model(
        """g (float[2,Q,8] x, float[2,8,K] kt, float[2,K,8] v) => (float[2,Q,8] o) {
            e = Erf(x)  t = Tanh(x)  q = Mul(e, t)  s = MatMul(q, kt)  p = Softmax(s)  o = MatMul(p, v) }"""
    )
    feeds = {"x": random_array(2, 9, 8), "kt": random_array(2, 8, 11), "v": random_array(2, 11, 8)}
    assert assert_matches_cpu(model, feeds).dispatches == 1
