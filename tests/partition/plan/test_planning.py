"""Plans stay right and small on graphs that strain fusion."""

import gc

import numpy as np
import pytest
from onnx.helper import make_node

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.kernels_cl.codegen.arguments import argument_bytes
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FALSE, below
from support.helpers import assert_matches_cpu, build_model, device_session, parse_model, random_array
from support.operator_cases import ints
from support.planning import plan_of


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


@pytest.mark.parametrize("change", ["n = Cast<to=6>(end)  last = Cast<to=7>(n)", "last = Add(end, one)"])
def test_integers_wrap_on_the_host_as_on_the_device(change):
    text = f"g (float[N] x, int64[1] end) => (float[?] y) {{ {change}  y = Slice(x, one, last) }}"
    feeds = [{"x": random_array(9), "end": ints(end)} for end in (5, 2**63 - 1, 2**32 + 4, 3)]
    assert_matches_cpu(parse_model(text, {"one": ints(1)}), feeds)


def test_a_product_of_sizes_wraps_in_32_bits():
    text = """g (float[N] x) => (float[N] y, int64[1] wide) {
        shape = Shape(x)  n = Cast<to=6>(shape)  square = Mul(n, n)  wide = Cast<to=7>(square)  y = Neg(x) }"""
    assert_matches_cpu(parse_model(text), [{"x": random_array(length)} for length in (9, 70_000)])


def test_values_that_a_later_plan_needs_are_not_all_stored_by_one_kernel(device):
    steps = " ".join(f"v{n + 1} = Tanh(v{n})" for n in range(150))
    total = f"Sum(nothing, {', '.join(f'w{n}' for n in range(150))})"
    cuts = " ".join(f"w{n} = Slice(v{n}, zero, count)" for n in range(150))
    model = parse_model(
        f"""g (float[N] v0) => (float[?] y) {{ {steps} found = NonZero(v150)  count = Shape<start=1>(found)
            nothing = Slice(v0, zero, count) {cuts} y = {total} }}""",
        {"zero": ints(0)},
    )
    plan = plan_of(model, {"v0": random_array(5)}, device.profile)
    assert not plan.is_last
    assert max(map(argument_bytes, plan.kernels)) <= 1024


def test_the_states_of_many_layers_share_no_slot_with_other_buffers(device):
    layers, states = range(8), {f"s{n}": random_array(64, seed=n) for n in range(8)}
    body = " ".join(f"c{n} = CumSum(h{n}, zero) t{n} = Add(c{n}, s{n}) h{n + 1} = Tanh(t{n})" for n in layers)
    inputs, outputs = (", ".join(f"float[64] {name}{n}" for n in layers) for name in "st")
    model = parse_model(f"g (float[64] h0, {inputs}) => ({outputs}) {{ {body} }}", {"zero": np.int64(0)})
    feeds = {"h0": random_array(64, seed=9)} | states
    assert_matches_cpu(model, feeds)
    plan = plan_of(model, feeds, device.profile)
    ends = {*plan.input_buffers, *plan.export_buffers}
    assert all(ends.issuperset(slot) or ends.isdisjoint(slot) for slot in plan.slots)
    assert sum(buffer in ends for slot in plan.slots for buffer in slot) == len(ends)
