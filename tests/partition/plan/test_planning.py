"""Plans stay right and small on graphs that strain fusion."""

import gc

import numpy as np
from onnx.helper import make_node

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FALSE, below
from support.helpers import assert_matches_cpu, build_model, device_session, parse_model, random_array
from support.operator_cases import ints


def test_a_map_that_a_late_reader_wants_stored_is_ready_for_an_earlier_one():
    model = parse_model(
        """g (float[64,64] x) => (float[1,1] total, float[64,64] y) {
            dear = Pow(x, x)  again = Pow(dear, x)  more = Pow(again, x)  row = Gather(more, first)
            total = ReduceSum(row)  y = ScatterND(more, place, row) }""",
        {"first": ints(1), "place": ints([0])},
    )
    assert_matches_cpu(model, {"x": np.abs(random_array(64, 64)) % 1})


def test_a_long_chain_of_slices_of_unknown_size_is_one_kernel():
    nodes = [make_node("Slice", [f"v{n}", "start", "end"], [f"v{n + 1}"]) for n in range(200)]
    model = build_model(nodes, {"v0": (np.float32, [None])}, weights={"start": ints(1), "end": ints(-1)})
    counters = assert_matches_cpu(model, [{"v0": random_array(length)} for length in (500, 10, 401)])
    assert (counters.dispatches, counters.compilations) == (1, 0)


def test_a_shape_whose_own_rank_is_unknown_is_supported():
    model = build_model(
        [make_node("Reshape", ["x", "shape"], ["y"])], {"x": (np.float32, None), "shape": (np.int64, None)}
    )
    assert_matches_cpu(model, [{"x": random_array(4, 6), "shape": shape} for shape in (ints(24), ints(2, 3, -1))])


def test_the_weights_of_a_dropped_plan_leave_the_device(monkeypatch):
    monkeypatch.setattr("onnxruntime_ep_opencl.runtime.plan_cache.MOST_PLANS", 1)
    model = parse_model(
        """g (bool which, float[1,256] x) => (float[1,256] y) { y = If(which) <
            then_branch = a () => (float[1,256] p) { p = MatMul(x, v) },
            else_branch = b () => (float[1,256] q) { q = MatMul(x, w) }> }""",
        {"v": random_array(256, 256, seed=1), "w": random_array(256, 256, seed=2)},
    )
    feeds = [{"which": np.array(which), "x": random_array(1, 256)} for which in (True, False, True)]
    assert_matches_cpu(model, feeds, atol=1e-4)
    gc.collect()
    session, levels = device_session(model), []
    for one_run in feeds:
        session.run(None, one_run)
        levels.append(opencl.device_bytes())
    assert levels[2] == levels[1] <= levels[0]


def test_a_comparison_that_only_rounding_settles_is_a_constant():
    size = ix.Symbol()
    assert below(3, ix.Var(4 * size) // size) is FALSE
