"""Results that must be exact: integers at their extremes, and whole numbers that the model rounds down."""

from dataclasses import replace

import numpy as np
import onnxruntime as ort
import pytest
from onnx.helper import make_node

from onnxruntime_ep_opencl.kernels_cl.ir.functions import FUNCTIONS
from support.helpers import assert_matches_cpu, assert_same, build_model, device_session, parse_model, random_array
from support.one_node import Weight, assert_node_matches_cpu, node_model, random_integers
from support.operator_cases import floats, ints


@pytest.fixture
def rough_driver(device, use_profile, monkeypatch):
    """A driver with no float64, whose division, root, logarithm and power fall an ulp short, as OpenCL allows."""
    info = device.profile.info
    use_profile(device.profile.name, info=replace(info, rounds_division=False, extensions=frozenset()))
    for name in ("divide", "sqrt", "log", "pow"):
        code = FUNCTIONS[name].code
        monkeypatch.setitem(code, "f", f"({code['f']}) * 0x1.fffffcp-1f")


def test_the_mean_of_a_large_image_of_integers():
    model, feeds = node_model("ReduceMean", np.full((2160, 3840, 3), 200, np.int32), keepdims=0)
    assert_same(device_session(model).run(None, feeds), [np.array(200, np.int32)])


@pytest.mark.parametrize("length", [3, 40])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_reductions_are_exact_and_saturate(rough_driver, dtype, length):
    limits, root = np.iinfo(dtype), int(np.iinfo(dtype).max ** 0.5)
    choices = [limits.min, limits.max, limits.min // 2, limits.max // 2 + 1, root, -root - 1, -7, -2, -1, 0, 1, 2, 3]
    random = np.random.default_rng(0)
    x = np.where(random.random((500, length)) < 3 / length, random.choice(choices, (500, length)), 1).astype(dtype)
    x[:50] = random_integers(dtype, 50, length)
    exact = x.astype(object)
    expected = {"Sum": exact.sum(1), "Prod": exact.prod(1), "L1": abs(exact).sum(1), "SumSquare": (exact**2).sum(1)}
    expected["Mean"] = abs(exact.sum(1)) // length * np.sign(exact.sum(1))
    nodes = [make_node(f"Reduce{name}", ["x", "axes"], [name], keepdims=0) for name in expected]
    model = build_model(nodes, {"x": x}, weights={"axes": ints(1)})
    wanted = [values.clip(limits.min, limits.max).astype(dtype) for values in expected.values()]
    assert_same(device_session(model).run(None, {"x": x}), wanted, names=list(expected))
    if dtype == np.int32:  # the CPU provider's float64 loses the last bits of an int64
        assert_matches_cpu(model, {"x": np.tile(x[250:], (2, 1))})


def test_einsum_sums_integers_like_a_reduction():
    assert_node_matches_cpu("Einsum", np.int32([[2**31 - 1, 5], [2, 3]]), equation="ij->i")


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_fractional_powers_of_integers(rough_driver, dtype):
    roots = np.arange(1, 200)
    bases = np.concatenate([[0, -4], roots**2, roots**2 - 1, roots**3, roots**4, roots**4 + 1]).astype(dtype)
    exponents = floats(0.5, 0.25, 0.75, 1.5, 1 / 3, 0.1, 1, 0, -0.5, 70.5, np.inf, -np.inf, np.nan)
    assert_node_matches_cpu("Pow", bases[:, None], exponents)


def test_roots_of_integers_that_float64_leaves_just_short(needs_float64):
    assert_node_matches_cpu("Pow", ints(8, 9, 27, 64, 125, 1000, 2**62, 10**15)[:, None], np.array([1 / 3, 0.5, 0.2]))


@pytest.mark.parametrize("exponent_type", [np.int64, np.float32])
def test_whole_powers_that_overflow(exponent_type):
    bases = np.int32([0, 1, -1, 2, -2, 3, -3, 46340, 46341, 2**31 - 1, -(2**31)])
    exponents = ints(0, 1, 2, 3, 19, 20, 30, 31, 32, 64, 65, 1001, 2**40, -1, -2, -(2**63)).astype(exponent_type)
    assert_node_matches_cpu("Pow", bases[:, None], exponents)
    for square in (exponent_type(2), Weight(np.array(2, exponent_type))):
        assert_node_matches_cpu("Pow", bases, square)


def test_whole_results_stay_whole_on_a_rough_driver(rough_driver):
    whole = np.arange(1, 65, dtype=np.float32).reshape(1, 64, 1)
    feeds = {"x": whole, "square": whole**2, "half": floats(0.5), "row": whole.repeat(9, axis=2)}
    nodes = [
        make_node("Sqrt", ["square"], ["root"]),
        make_node("Pow", ["square", "half"], ["power"]),
        make_node("Mean", ["x", "x", "x"], ["mean"]),
        *(make_node(op_type, ["row", "axes"], [op_type]) for op_type in ("ReduceMean", "ReduceL2")),
        *(make_node(op_type, ["row"], [op_type], kernel_shape=[9]) for op_type in ("AveragePool", "LpPool")),
        make_node("GlobalAveragePool", ["row"], ["global"]),
    ]
    floors = [make_node("Floor", node.output, [f"whole_{node.output[0]}"]) for node in nodes]
    model = build_model(nodes + floors, feeds, weights={"axes": ints(2)})
    results = device_session(model).run(None, feeds)
    assert_same(results, [whole * (3 if node.op_type in ("ReduceL2", "LpPool") else 1) for node in nodes], 0, 0)


def test_buckets_of_relative_positions_on_a_rough_driver(rough_driver):
    model = parse_model(
        """g (float[N] x) => (int64[N] y) {
            ratio = Div(x, eight)  ln = Log(ratio)  share = Div(ln, widest)  far = Mul(share, eight)
            y = Cast<to=7>(far) }""",
        {"eight": np.float32(8), "widest": np.float32(np.log(16))},
    )
    assert_matches_cpu(model, {"x": np.arange(8, 1032, dtype=np.float32)})


def test_samples_are_counted_and_placed_exactly_on_a_rough_driver(rough_driver):
    x = random_array(1, 1, 12, 12)
    assert_node_matches_cpu("Resize", x, None, None, Weight(ints(1, 1, 4, 36)), nearest_mode="ceil", dynamic=True)
    assert_node_matches_cpu("RoiAlign", x, floats([0, 0, 9, 6]), ints(0), output_height=3, output_width=3)


@pytest.mark.parametrize("operator", ["Div", "Mod"])
@pytest.mark.parametrize("divisor", [ints(2, 0), Weight(ints(2, 0))])
def test_an_integer_divided_by_zero_is_an_error(operator, divisor):
    model, feeds = node_model(operator, ints(4, 5), divisor)
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument, match="divided by zero"):
        device_session(model).run(None, feeds)
