import itertools

import numpy as np
import pytest

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.partition.plan.plan import Plan
from support.helpers import assert_matches_cpu, assert_same, cpu_session, device_session, parse_model, random_array
from support.long_graphs import branches, repeated

X = random_array(6, 8)


def test_if_takes_either_branch_of_a_computed_condition():
    model = parse_model("""g (float[N,8] x) => (float[?,?] y) {
        total = ReduceSum<keepdims=0>(x)  zero = Constant<value=float{0}>()  positive = Greater(total, zero)
        y = If(positive) <then_branch = a () => (float[?,?] r) { r = Tanh(x) },
                          else_branch = b () => (float[?,?] r) { r = Concat<axis=0>(x, x) }> }""")
    counters = assert_matches_cpu(model, [{"x": sign * np.abs(X)} for sign in (1, -1, 1, -1)])
    assert (counters.compilations, counters.waits) == (0, 2)


def test_a_condition_on_a_size_costs_no_wait_and_no_plan_for_each_size():
    model = parse_model("""g (float[N,8] x) => (float[N,8] y) {
        rows = Shape<end=1>(x)  one = Constant<value=int64[1]{1}>()  single = Equal(rows, one)
        y = If(single) <then_branch = a () => (float[N,8] r) { r = Neg(x) },
                        else_branch = b () => (float[N,8] r) { r = Tanh(x) }> }""")
    counters = assert_matches_cpu(model, [{"x": X[:rows]} for rows in (2, 1, 5)])
    assert (counters.compilations, counters.waits) == (0, 1)


LOOP = """g (int64 count, float[6,8] x, float limit) => (float[8] last, float[?,8] every) {
    yes = Constant<value=bool{1}>()  start = Constant<value=float[8]{0,0,0,0,0,0,0,0}>()
    last, every = Loop(count, yes, start) <body = b (int64 turn, bool going, float[8] sum)
                                                 => (bool again, float[8] next, float[8] shown) {
        row = Gather(x, turn)  size = Abs(row)  next = Add(sum, size)  shown = Neg(next)
        peak = ReduceMax<keepdims=0>(next)  again = CONDITION }> }"""


@pytest.mark.parametrize("condition", ["Identity(going)", pytest.param("Less(peak, limit)", marks=pytest.mark.slow)])
def test_a_loop_ends_by_its_count_or_its_condition(condition):
    runs = [
        {"count": np.array(count), "x": X, "limit": np.array(limit, np.float32)}
        for count, limit in ((3, 99), (0, 99), (6, 3))
    ]
    assert_matches_cpu(parse_model(LOOP.replace("CONDITION", condition)), runs)


def test_a_few_fixed_turns_are_part_of_one_plan():
    text = LOOP.replace("CONDITION", "Identity(going)").replace("int64 count, ", "")
    feeds = {"x": X, "limit": np.array(0, np.float32)}
    assert assert_matches_cpu(parse_model(text, {"count": np.array(4)}), feeds).waits == 1


@pytest.mark.slow
@pytest.mark.parametrize(("declared", "lengths"), [(8, [8]), ("L", [8, 1, 300])])
def test_scan_follows_its_axes_and_directions(declared, lengths):
    model = parse_model(f"""g (float[6] start, float[6,{declared}] x) => (float[6] last, float[6,?] every) {{
        last, every = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
                                      scan_output_axes=[-1], scan_output_directions=[1],
            body = b (float[6] state, float[6] column) => (float[6] next, float[6] shown) {{
                sum = Add(state, column)  next = Tanh(sum)  shown = Mul(next, column) }}> }}""")
    assert_matches_cpu(model, [{"start": random_array(6), "x": random_array(6, length)} for length in lengths])


def recurrent_layer_as_tensorflow_writes_it():
    text = """g (float[T,N,8] x, float[N,8] start) => (float[N,8] y, float[T,N,8] every) {
        shape = Shape(x)  steps = Gather(shape, zero)  any = Less(zero, steps)  first = Relu(start)
        end, last, same, every = Loop("", any, zero, first, w) <body = b
            (int64 turn, bool going, int64 time, float[?,8] state, float[8,8] weights)
            => (bool again, int64 later, float[?,8] next, float[8,8] kept, float[?,8] shown) {
                row = Gather(x, time)  mixed = MatMul(state, weights)  sum = Add(row, mixed)  next = Tanh(sum)
                later = Add(time, one)  again = Less(later, steps)  kept = Identity(weights)  shown = Identity(next) }>
        y = Add(last, first) }"""
    return parse_model(text, {"zero": np.array(0), "one": np.array(1), "w": random_array(8, 8) / 8})


def test_a_new_number_of_turns_is_not_planned_again(monkeypatch):
    model = recurrent_layer_as_tensorflow_writes_it()
    session, reference = device_session(model), cpu_session(model)
    for steps, batch in (3, 2), (1, 5), (1100, 1):
        feeds = {"x": random_array(steps, batch, 8), "start": random_array(batch, 8)}
        with opencl.trace() as counters:
            assert_same(session.run(None, feeds), reference.run(None, feeds))
        assert counters.dispatches < 20
        monkeypatch.setattr(Plan, "__init__", None)


@pytest.mark.slow
def test_loops_nest_and_their_state_can_grow():
    text = """g (int64 count, float[1,8] x) => (float[?,8] y, float[?,8] z) {
        y = Loop(count, "", x) <body = b (int64 turn, bool going, float[?,8] text) => (bool again, float[?,8] longer) {
            again = Identity(going)
            last = Loop(turn, "", x) <body = c (int64 i, bool on, float[1,8] a) => (bool more, float[1,8] next) {
                more = Identity(on)  mean = ReduceMean(text, axes)  next = Sub(mean, a) }>
            longer = Concat<axis=0>(text, last) }>
        z = Loop(count, "", x) <body = d (int64 j, bool still, float[1,8] e) => (bool also, float[1,8] twice) {
            also = Identity(still)  twice = Add(e, e) }> }"""
    feeds = [{"count": np.array(count), "x": X[:1]} for count in (5, 0, 2, 9)]
    assert_matches_cpu(parse_model(text, {"axes": np.array([0])}), feeds)


def test_an_error_in_one_turn_names_its_node_and_leaves_the_session_usable():
    model = parse_model(LOOP.replace("CONDITION", "Identity(going)"))
    session, feeds = device_session(model), {"count": np.array(6), "x": X, "limit": np.array(0, np.float32)}
    with pytest.raises(Exception, match=r"Gather node .* out of range"):
        session.run(None, feeds | {"count": np.array(7)})
    assert_same(session.run(None, feeds), cpu_session(model).run(None, feeds))


def assert_other_paths_need_no_plans(monkeypatch, model, first_runs, other_runs):
    session, reference = device_session(model), cpu_session(model)
    for feeds in first_runs:
        assert_same(session.run(None, feeds), reference.run(None, feeds))
    monkeypatch.setattr(Plan, "__init__", None)
    for feeds in other_runs:
        assert_same(session.run(None, feeds), reference.run(None, feeds))


def test_ifs_in_a_row_are_planned_by_branch_and_not_by_path(monkeypatch):
    model, _ = branches(16)
    extremes = [{"x": sign * np.abs(random_array(16, 16))} for sign in (1, -1)]
    assert_other_paths_need_no_plans(monkeypatch, model, extremes, [{"x": random_array(16 + n, 16)} for n in range(20)])


def test_ifs_on_inputs_may_change_the_shape(monkeypatch):
    step = """v# = If(c#) <then_branch = a () => (float[?,8] t#) { t# = Concat<axis=0>(v@, x) },
                          else_branch = b () => (float[?,8] e#) { e# = Tanh(v@) }>"""
    names = [f"c{n + 1}" for n in range(8)]
    model = repeated(step, 8, ", ".join(["float[N,8] x", *(f"bool {name}" for name in names)]))
    paths = [[True] * 8, [False] * 8, *(random_array(20, 8) > 0)]
    runs = [{"x": X, **dict(zip(names, map(np.array, path), strict=True))} for path in paths]
    assert_other_paths_need_no_plans(monkeypatch, model, runs[:2], runs[2:])


def test_an_if_in_a_short_loop_is_planned_by_branch(monkeypatch):
    text = """g (float[12,8] x, float[8] start) => (float[8] y) {
        y = Scan(start, x) <num_scan_inputs=1, body = b (float[8] state, float[8] row) => (float[8] next) {
            total = ReduceSum<keepdims=0>(row)  positive = Greater(total, zero)
            next = If(positive) <then_branch = p () => (float[8] t) { t = Tanh(state) },
                                 else_branch = q () => (float[8] e) { e = Add(state, row) }> }> }"""
    runs = [{"x": random_array(12, 8, seed=seed), "start": X[0]} for seed in range(10)]
    assert_other_paths_need_no_plans(monkeypatch, parse_model(text, {"zero": np.float32(0)}), runs[:1], runs[1:])


def test_ifs_that_ask_the_same_question_are_one_plan():
    step = """s# = Shape<end=1>(v@)  c# = Equal(s#, one)
              a# = If(c#) <then_branch = a () => (float[N,8] t#) { t# = Neg(v@) },
                           else_branch = b () => (float[N,8] e#) { e# = Tanh(v@) }>
              v# = If(flag) <then_branch = c () => (float[N,8] p#) { p# = Add(a#, x) },
                             else_branch = d () => (float[N,8] q#) { q# = Abs(a#) }>"""
    model = repeated(step, 10, "float[N,8] x, bool flag", one=np.array([1]))
    counters = assert_matches_cpu(model, [{"x": X[:rows], "flag": np.array(rows > 2)} for rows in (1, 2, 3)])
    assert (counters.dispatches, counters.waits) == (1, 1)


def test_many_questions_about_a_size_lead_to_few_plans(monkeypatch):
    step = """n# = Div(n@, two)  m# = Mod(n@, two)  c# = Cast<to=9>(m#)
              v# = If(c#) <then_branch = a () => (float[N] t#) { t# = Neg(v@) },
                           else_branch = b () => (float[N] e#) { e# = Tanh(v@) }>"""
    model = repeated(step, 9, "float[N] x", "v0 = Abs(x)  n0 = Shape(x)", two=np.array([2]))
    runs = [{"x": random_array(3 + 32 * high)} for high in (0, 15, *range(1, 15))]
    assert_other_paths_need_no_plans(monkeypatch, model, runs[:2], runs[2:])


@pytest.mark.slow
def test_called_ifs_read_weights_and_sizes_and_give_several_outputs():
    step = """v#, n# = If(c#) <
        then_branch = a () => (float16[N,8] t#, int64[2] s#) { t# = MatMul(v@, w)  s# = Add(n@, shape) },
        else_branch = b () => (float16[N,8] e#, int64[2] z#) <float16[1] own# = {16384}> {
            e# = Mul(v@, own#)  z# = Shape(x) }>"""
    before = "v0 = Abs(x)  shape = Shape(x)  n0 = Neg(shape)"
    after = "wide = Cast<to=1>(LAST)  y = Tile(wide, n3)"
    inputs = "float16[N,8] x, bool c1, bool c2, bool c3"
    model = repeated(step, 3, inputs, before, after, w=np.eye(8, k=1, dtype=np.float16))
    paths = itertools.product(map(np.array, (False, True)), repeat=3)
    assert_matches_cpu(model, [{"x": X.astype(np.float16), "c1": a, "c2": b, "c3": c} for a, b, c in paths])
