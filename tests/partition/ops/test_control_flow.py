import numpy as np
import pytest

from helpers import assert_matches_cpu, cpu_session, device_session, parse_model, random_array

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


@pytest.mark.slow
def test_scan_follows_its_axes_and_directions():
    model = parse_model("""g (float[6] start, float[6,8] x) => (float[6] last, float[6,8] every) {
        last, every = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
                                      scan_output_axes=[-1], scan_output_directions=[1],
            body = b (float[6] state, float[6] column) => (float[6] next, float[6] shown) {
                sum = Add(state, column)  next = Tanh(sum)  shown = Mul(next, column) }> }""")
    assert_matches_cpu(model, {"start": random_array(6), "x": X})


def test_a_very_long_loop_stays_on_the_cpu():
    model = parse_model("""g (float[8] x) => (float[8] y) { count = Constant<value=int64{5000}>()
        y = Loop(count, "", x) <body = b (int64 turn, bool going, float[8] a) => (bool again, float[8] b) {
            again = Identity(going)  b = Neg(a) }> }""")
    with pytest.raises(Exception, match="fallback to CPU EP has been explicitly disabled"):
        device_session(model)
    np.testing.assert_array_equal(
        device_session(model, whole=False).run(None, {"x": X[0]}), cpu_session(model).run(None, {"x": X[0]})
    )
