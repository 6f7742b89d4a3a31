"""Kinds of fault that GPU back ends are prone to. Each expected value is also the CPU provider's."""

import numpy as np
import pytest

from support.helpers import assert_matches_cpu, assert_same, device_session, parse_model, random_array
from support.one_node import node_model
from support.operator_cases import floats, ints

LOWEST, NAN, INF = np.finfo(np.float32).min, np.nan, np.inf


def assert_gives(expected, operator, *inputs, **arguments):
    model, feeds = node_model(operator, *inputs, **arguments)
    (result,) = device_session(model).run(None, feeds)
    assert_same([result], [expected], rtol=1e-5, atol=0)
    return result


@pytest.mark.parametrize("copies", [1, 160])
def test_masked_softmax_rows(copies):
    rows = np.tile(floats([LOWEST, LOWEST], [-INF, 0], [-INF, -INF]), copies)
    assert_gives(np.tile(floats([0.5, 0.5], [0, 1], [NAN, NAN]), copies) / copies, "Softmax", rows)


def test_nothing_overflows_inside_a_function():
    assert_gives(floats(-1, 1), "Tanh", floats(-1000, 50))
    assert np.signbit(assert_gives(floats(-0.0, 21), "Gelu", floats(-14, 21), approximate="tanh")[0])
    assert_gives(floats(0, 1000), "Softplus", floats(-1000, 1000))


def test_powers_of_negative_numbers():
    assert_gives(floats(4e6, -8, NAN, 1), "Pow", floats(-2000, -2, -4, 0), floats(2, 3, 1.5, 0))


def test_float16_intermediates_do_not_overflow():
    model = parse_model(
        """g (float16[1,4] x) => (float16[1,4] y) {
            mean = ReduceMean<axes=[-1]>(x)  centred = Sub(x, mean)  squares = Pow(centred, two)
            variance = ReduceMean<axes=[-1]>(squares)  safe = Add(variance, epsilon)  deviation = Sqrt(safe)
            y = Div(centred, deviation) }""",
        {"two": np.float16(2), "epsilon": np.float16(1e-5)},
        opset=13,
    )
    results = device_session(model).run(None, {"x": np.float16([[800, -800, 0, 0]])})
    assert_same(results, [np.float16([[1.414, -1.414, 0, 0]])], rtol=0, atol=0)


def test_int64_keeps_all_its_bits():
    assert_gives(ints(2**32, 2**53 + 1), "Sub", ints(2**32 + 5, 2**53 + 2), ints(5, 1))


@pytest.mark.parametrize("operator", ["Max", "Min"])
def test_extremes_pass_nan_on(operator):
    assert_gives(floats(NAN, NAN), operator, floats(0, NAN), floats(NAN, 0))


def test_ties_in_nearest_resizing():
    assert_gives(
        floats(0, 0, 0, 1, 1, 1, 1), "Resize", floats(0, 1), None, None, ints(7), nearest_mode="round_prefer_ceil"
    )


def test_empty_tensors():
    assert_gives(np.zeros((3, 0), np.float32), "Add", random_array(3, 0), random_array(3, 1))
    assert_gives(random_array(2, 2), "Concat", random_array(2, 0), random_array(2, 2), axis=1)


def test_no_buffer_is_reused_too_early():
    model = parse_model(
        """g (float[8,8] x) => (float[16,8] y) {
            a = MatMul(x, v)  b = MatMul(a, w)  c = MatMul(b, v)  d = MatMul(x, w)  e = MatMul(d, v)  f = MatMul(e, w)
            y = Concat<axis=0>(c, f) }""",
        {"v": random_array(8, 8), "w": random_array(8, 8, seed=1)},
    )
    assert_matches_cpu(model, {"x": random_array(8, 8, seed=2)}, atol=1e-4)


def test_every_row_length_is_reduced_whole():
    row = np.repeat(floats(0, 3), [512, 256])
    assert_gives(row / np.float32(3**0.5), "RMSNormalization", row, np.ones_like(row), version=23)
    model, _ = node_model("ReduceSum", row[None], axes=[1], version=11, dynamic=True)
    lengths = [*range(1, 70), *(edge + offset for edge in (128, 256, 768, 1024, 8192) for offset in (-1, 0, 1))]
    assert_matches_cpu(model, [{"in0": random_array(3, length).round()} for length in lengths], rtol=0, atol=0)
