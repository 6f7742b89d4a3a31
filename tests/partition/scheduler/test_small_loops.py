"""One launch takes thousands of iterations of a small loop."""

import numpy as np
import pytest

from support.helpers import assert_matches_cpu, parse_model, random_array

both_profiles = pytest.mark.parametrize("profile", ["cpu", "gpu"])


@both_profiles
def test_ten_thousand_iterations_with_a_stacked_output(profile, use_profile):
    use_profile(profile)
    text = """g (int64 count, float[N,16] a0, float[N,16] b0) => (float[N,16] a, float[N,16] b, int64[?] squares) {
        a, b, squares = Loop(count, "", a0, b0) <body = f (int64 i, bool on, float[N,16] p, float[N,16] q)
                                                       => (bool more, float[N,16] r, float[N,16] s, int64 square) {
            more = Identity(on)  r = Identity(q)  s = Neg(p)  square = Mul(i, i) }> }"""
    starts = {"a0": random_array(3, 16), "b0": random_array(3, 16, seed=1)}
    runs = [{"count": np.array(count), **starts} for count in (1, 0, 4096, 10_001)]
    assert assert_matches_cpu(parse_model(text), runs).dispatches < 100


@both_profiles
def test_the_condition_ends_a_launch_early(profile, use_profile):
    use_profile(profile)
    text = """g (float[20] start, float limit) => (float[20] last, float[?] peaks) {
        last, peaks = Loop("", yes, start) <body = f (int64 i, bool on, float[20] x)
                                                   => (bool more, float[20] y, float p) {
            y = Add(x, one)  p = ReduceMax<keepdims=0>(y)  more = Less(p, limit) }> }"""
    model = parse_model(text, {"yes": np.array(True), "one": np.float32(1)})
    runs = [{"start": np.arange(20, dtype=np.float32), "limit": np.array(n, np.float32)} for n in (0, 19 + 4096, 9000)]
    assert assert_matches_cpu(model, runs).dispatches < 100


@both_profiles
def test_a_scan_with_products_and_a_softmax(profile, use_profile):
    """The last run has too many rows for one work-group."""
    use_profile(profile)
    text = """g (float[N,32] start, float[T,N,12] x) => (float[N,32] last, float[T,N,32] every) {
        last, every = Scan(start, x) <num_scan_inputs=1,
            body = f (float[N,32] state, float[N,12] row) => (float[N,32] next, float[N,32] shares) {
                given = Gemm<transB=1>(row, u, bias)  mixed = MatMul(state, w)  sum = Add(given, mixed)
                next = Tanh(sum)  shares = Softmax(next) }> }"""
    model = parse_model(text, {"u": random_array(32, 12), "w": random_array(32, 32) / 9, "bias": random_array(32)})
    runs = [
        {"start": random_array(rows, 32), "x": random_array(steps, rows, 12)} for steps, rows in [(900, 2), (3, 900)]
    ]
    assert assert_matches_cpu(model, runs[0]).dispatches < 20
    assert assert_matches_cpu(model, runs).dispatches > 9


def test_a_body_that_needs_its_counter_on_the_host_runs_one_by_one():
    text = """g (int64 count, float[9] x) => (float[1] total) {
        total = Loop(count, "", nothing) <body = f (int64 i, bool on, float[1] sum) => (bool more, float[1] next) {
            more = Identity(on)  end = Unsqueeze(i, zero)  part = Slice(x, zero, end)  own = ReduceSum(part)
            next = Add(sum, own) }> }"""
    model = parse_model(text, {"zero": np.array([0]), "nothing": np.float32([0])})
    assert assert_matches_cpu(model, {"count": np.array(9), "x": random_array(9)}).dispatches >= 9
