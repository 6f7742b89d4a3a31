"""Watchdogs, and kernels that allow fewer work-items than the device."""

from dataclasses import replace

import numpy as np
import pytest

from onnxruntime_ep_opencl.cli.profile import subgraph_runs
from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.kernels_cl.target.profiles import profile_for
from onnxruntime_ep_opencl.runtime import group_limits
from onnxruntime_ep_opencl.runtime.bound_plan import BoundPlan
from scripts.vendors.targets import TARGETS
from support.helpers import (
    assert_matches_cpu,
    assert_same,
    cpu_session,
    device_session,
    parse_model,
    random_array,
    skip_where_decoding_is_miscompiled,
)
from support.one_node import Weight, node_model
from support.planning import plan_of


def attention_layer():
    return parse_model(
        """g (float[1,L,16] x) => (float[1,L,16] y) {
            q = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(q)  s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, q) }""",
        {"w": random_array(16, 16) / 8},
    )


@pytest.fixture
def launched(monkeypatch):
    """For each run, the most launches that a kernel of each name took."""
    runs, resize = [], BoundPlan.resize

    def counting(bound, sizes):
        resize(bound, sizes)
        counts = [call.count(driver.launch.call()[:8]) for call in bound.launch_calls(bound.active)]
        names = [bound.plan.kernels[number].name for number in bound.active]
        runs.append({name: count for count, name in sorted(zip(counts, names, strict=True))})

    monkeypatch.setattr(BoundPlan, "resize", counting)
    return runs


@pytest.fixture
def limit_launches(use_profile, device):
    def limit(cycles):
        seconds = cycles and cycles / Profile.cycles_per_second
        use_profile("gpu", longest_launch_seconds=seconds, info=replace(device.info, compute_units=2))

    return limit


def test_a_launch_is_cut_only_at_the_sizes_that_would_take_too_long(limit_launches, launched):
    limit_launches(1000)
    assert_matches_cpu(attention_layer(), [{"x": random_array(1, length, 16)} for length in (9, 700, 9, 500)])
    assert [min(counts.values()) > 1 for counts in launched] == [False, True, False, True]
    assert set(launched[1]) == {"contraction_portable", "attention_portable"}


def integers(end, *shape):
    return np.random.default_rng(shape).integers(0, end, shape)


def recurrent_layer(op_type, gates, lengths, units=8, dynamic=True):
    weights = [Weight(random_array(2, gates * units, width) / 4) for width in (5, units)]
    inputs = random_array(11, len(lengths), 5), *weights, None, np.int32(lengths)
    return node_model(op_type, *inputs, outputs=2, hidden_size=units, direction="bidirectional", dynamic=dynamic)


def suppression():
    corners = random_array(1, 150, 2) * 3
    limits = map(Weight, (np.int64([60]), np.float32([0.3]), np.float32([-1])))
    return node_model("NonMaxSuppression", np.dstack([corners, corners + 1]), random_array(1, 3, 150), *limits)


def linear_attention():
    inputs = (random_array(1, 13, width, seed=seed) / 4 for seed, width in enumerate((80, 80, 10)))
    settings = {"update_rule": "linear", "q_num_heads": 2, "kv_num_heads": 2}
    return node_model("com.microsoft.LinearAttention", *inputs, outputs=2, dynamic=False, **settings)


def scatter(turns, reduction):
    inputs = random_array(4, 90), integers(4, turns, 90), random_array(turns, 90)
    return node_model("ScatterElements", *inputs, reduction=reduction)


def decoding():
    new, past = random_array(3, 1, 32), random_array(3, 2, 40, 16)
    inputs = new, new / 2, new / 3, past, past / 2, np.int32([40, 8, 30]), np.int32(41)
    return node_model("com.microsoft.GroupQueryAttention", *inputs, outputs=3, num_heads=2, kv_num_heads=2)


def quantised_gemv():
    weights = Weight(integers(256, 96, 2, 16).astype(np.uint8)), Weight(random_array(192) / 50)
    return node_model("com.microsoft.MatMulNBits", random_array(2, 64), *weights, K=64, N=96, bits=4, block_size=32)


def experts():
    weights = Weight(random_array(4, 16, 8) / 4), None, Weight(random_array(4, 8, 16) / 4)
    return node_model(
        "com.microsoft.MoE", random_array(5, 8), random_array(5, 4), *weights, k=2, activation_type="relu"
    )


def few_queries():
    return node_model("Attention", *(random_array(1, 5, n, 8, seed=n) for n in (1, 40, 40)), version=23)


def depthwise(side):
    return node_model("Conv", random_array(1, 8, 200, 200), Weight(random_array(8, 1, side, side) / side), group=8)


def group_norm():
    inputs = random_array(3, 4, 200, 200), Weight(random_array(4)), Weight(random_array(4))
    return node_model("InstanceNormalization", *inputs)


def case(kernels, cycles, build, *marks, name=None):
    return pytest.param(kernels.split(), cycles, build, marks=marks, id=name or kernels)


slow, oclgrind = pytest.mark.slow, pytest.mark.oclgrind
LONG_LAUNCHES = [
    case("recurrent", 50_000, lambda: recurrent_layer("LSTM", 4, [11, 4, 0]), slow, oclgrind, name="LSTM"),
    case("recurrent", 1, lambda: recurrent_layer("GRU", 3, [7, 11], dynamic=False), slow, name="GRU"),
    case("scan", 20_000, lambda: node_model("CumSum", random_array(3, 900), Weight(np.int64(1))), oclgrind),
    case(
        "scan",
        12_000,
        lambda: node_model("CumSum", integers(9, 200, 21), Weight(np.int64(1))),
        slow,
        name="short scans",
    ),
    case(
        "sort_tile sort_merge", 1, lambda: node_model("TopK", random_array(2, 4500), Weight(np.int64([300])), outputs=2)
    ),
    case("nms", 25_000, suppression, slow, oclgrind),
    case("linear_attention", 100_000, linear_attention, slow, oclgrind),
    case("scatter_runs", 50_000, lambda: scatter(70, "add"), oclgrind),
    case("scatter_claim", 1, lambda: scatter(70, "none"), slow),
    case("scatter", 1, lambda: scatter(9, "add"), slow),
    case("determinant", 45_000, lambda: node_model("Det", random_array(70, 5, 5) / 2 + np.eye(5, dtype="f")), slow),
    case("plain_matmul", 1, lambda: node_model("MatMul", integers(9, 70, 20), integers(9, 20, 50)), slow),
    case("rows", 1, lambda: node_model("Softmax", random_array(40, 300), dynamic=True), slow),
    case("pointwise", 50_000, lambda: depthwise(7), slow),
    case("value_range", 1, lambda: node_model("DynamicQuantizeLinear", random_array(30000), outputs=3), slow),
    case("moments", 1, group_norm, slow),
    case("block_product", 1, quantised_gemv, slow),
    case("route_experts", 1, experts, slow),
    case("attention_row", 1, few_queries, slow),
    case("cached_attention", 1, decoding, slow),
]


@pytest.mark.parametrize(("kernels", "cycles", "build"), LONG_LAUNCHES)
def test_a_kernel_in_parts_gives_the_same_bits(limit_launches, launched, device, kernels, cycles, build):
    if "cached_attention" in kernels:
        skip_where_decoding_is_miscompiled(device)
    (model, feeds), results = build(), []
    for limit in (None, cycles):
        limit_launches(limit)
        launched.clear()
        results.append(device_session(model).run(None, feeds))
        assert all((launched[0][name] > 1) == bool(limit) for name in kernels), launched
    assert_same(*results, rtol=0, atol=0)
    assert_same(results[0], cpu_session(model).run(None, feeds))


def test_a_timed_run_makes_every_part(limit_launches):
    limit_launches(1)
    model, feeds = node_model("CumSum", np.ones((3, 20), np.float32), Weight(np.int64(1)))
    session = device_session(model)
    ((executor, _),) = subgraph_runs(session, feeds)
    with executor.timing() as times:
        (result,) = session.run(None, {"in0": 2 * feeds["in0"]})
    assert [launch.name for launch in times] == ["scan"]
    np.testing.assert_array_equal(result, np.cumsum(2 * feeds["in0"], 1))


@slow
def test_a_loop_in_one_kernel_takes_fewer_iterations_at_a_time(limit_launches):
    model = parse_model(
        """g (int64 n, float[8] x) => (float[8] y) { y = Loop(n, , x) <body = step (int64 i, bool go, float[8] a)
            => (bool on, float[8] b) { on = Identity(go)  b = Sin(a) }> }"""
    )
    dispatches = []
    for cycles in (None, 50_000):
        limit_launches(cycles)
        dispatches.append(assert_matches_cpu(model, {"n": np.array(300), "x": random_array(8)}).dispatches)
    assert dispatches[0] + 3 < dispatches[1] < 300


def test_a_window_counts_with_all_its_taps():
    def most_groups(side):
        model, feeds = depthwise(side)
        (kernel,) = plan_of(model, feeds, replace(profile_for(TARGETS["mali"].info), cycles_per_second=1e8)).kernels
        return size_hint(kernel.parts.most_groups)

    assert 3 < most_groups(7) / most_groups(14) < 5


def test_a_kernel_with_a_lower_limit_than_the_device_gets_smaller_groups(use_profile, monkeypatch):
    use_profile("gpu")
    monkeypatch.setattr(group_limits, "group_limit", lambda *_: 48)
    sizes, resize = set(), BoundPlan.resize
    monkeypatch.setattr(
        BoundPlan, "resize", lambda b, s: sizes.update(k.group_size for k in b.plan.kernels) or resize(b, s)
    )
    assert_matches_cpu(attention_layer(), {"x": random_array(1, 70, 16)})
    assert max(sizes) == 32
