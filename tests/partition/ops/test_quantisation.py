import ml_dtypes
import numpy as np
import pytest

import onnxruntime_ep_opencl as opencl
from support.helpers import assert_matches_cpu, cpu_session, device_session, parse_model, random_array
from support.one_node import Weight, assert_node_matches_cpu, node_model, random_integers

U8, I8, F32 = np.uint8, np.int8, np.float32


def scales(*shape, size=0.05):
    return np.asarray(size * np.random.default_rng(shape).uniform(0.5, 1.5, shape), F32)


def triple(dtype, *shape, seed=0):
    """Integers, their scale and their zero point."""
    return random_integers(dtype, *shape, seed=seed), Weight(F32(0.02 + 0.01 * seed)), Weight(dtype(100 + seed))


def weights(*shape, channels):
    """Seven bits, which no processor's CPU provider saturates."""
    return Weight(random_integers(I8, *shape) // 2), Weight(scales(channels)), Weight(np.zeros(channels, I8))


def assert_within_a_step(model, feeds):
    """The CPU provider orders the float arithmetic of these in its own way, so a value near a tie may move."""
    with opencl.trace() as counters:
        (result,) = device_session(model).run(None, feeds)
    (expected,) = cpu_session(model).run(None, feeds)
    assert counters.dispatches > 0 and result.dtype == expected.dtype and len(np.unique(expected)) > 5
    np.testing.assert_allclose(result.astype(int), expected.astype(int), atol=1, strict=True)
    assert np.mean(result != expected) < 0.02
    return counters


@pytest.mark.parametrize("dtype", [U8, I8, np.uint16, np.int16])
def test_quantisation_rounds_ties_to_even_and_saturates(dtype):
    scale = F32(0.0123)
    ties = (np.arange(-300, 300, dtype=F32) + F32(0.5)) * scale
    x = np.concatenate([ties, np.nextafter(ties, F32(9)), np.nextafter(ties, F32(-9)), F32([1e30, -1e30, np.inf, 0])])
    model, feeds = node_model("QuantizeLinear", x, Weight(scale), Weight(dtype(7)))
    limits = np.iinfo(dtype)
    expected = np.clip(np.rint(x / scale) + 7, limits.min, limits.max).astype(dtype)
    np.testing.assert_array_equal(device_session(model).run(None, feeds)[0], expected, strict=True)


@pytest.mark.parametrize("profile", [None, "tensor"])
def test_every_float_next_to_a_tie_rounds_as_a_true_division_does(profile, use_profile):
    use_profile(profile)
    scale = np.exp2(np.random.default_rng(0).uniform(-40, 40, 512)).astype(F32)
    scale[:3] = np.nextafter(F32([1, 2, 0.5]), F32([0, 9, 0]))
    ties = (np.arange(-129, 128, dtype=F32) + F32(0.5))[:, None] * scale
    near = (ties.view(np.int32) + np.arange(-3, 4, dtype=np.int32)[:, None, None]).view(F32).reshape(-1, 512)
    x = np.concatenate([near, np.tile(F32([0, 3e38, -np.inf, 1e-44])[:, None], 512)])
    model, feeds = node_model("QuantizeLinear", x, Weight(scale), Weight(np.zeros(512, I8)), axis=1)
    with np.errstate(over="ignore"):
        expected = np.clip(np.rint(x / scale), -128, 127).astype(I8)
    np.testing.assert_array_equal(device_session(model).run(None, feeds)[0], expected, strict=True)


@pytest.mark.parametrize(("shape", "attributes"), [((10,), {"axis": -2}), ((2, 3, 4), {"axis": 1, "block_size": 4})])
def test_axes_and_blocks(shape, attributes):
    parameters = scales(*shape), random_integers(I8, *shape)
    assert_node_matches_cpu("QuantizeLinear", random_array(2, 10, 4), *parameters, **attributes)
    integers = random_integers(I8, 2, 10, 4)
    assert_node_matches_cpu("DequantizeLinear", integers, *parameters, rtol=0, atol=0, **attributes)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_four_bit_weights_stay_packed(dtype):
    graph = """g (float[3,256] x) => (float[3,255] y) {
        real = DequantizeLinear<axis=0, block_size=32>(w, scale, zero)  y = MatMul(x, real) }"""
    stored = {"w": random_integers(U8, 256, 255).astype(dtype), "zero": random_integers(U8, 8, 255).astype(dtype)}
    model = parse_model(graph, {**stored, "scale": scales(8, 255)})
    x, before = random_array(3, 256), opencl.device_bytes()
    session = device_session(model)
    (result,) = session.run(None, {"x": x})
    assert opencl.device_bytes() - before < 256 * 255
    real = (stored["w"].astype(F32) - stored["zero"].astype(F32).repeat(32, 0)) * scales(8, 255).repeat(32, 0)
    np.testing.assert_allclose(result, x @ real, rtol=1e-4, atol=1e-4)


@pytest.mark.oclgrind
@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_dynamic_quantisation_takes_two_launches_for_any_size(profile, use_profile):
    use_profile(profile)
    model, _ = node_model("DynamicQuantizeLinear", random_array(1, 1), outputs=3, dynamic=True)
    arrays = [random_array(3, 5), abs(random_array(7, 9)), np.zeros((2, 2), F32), -abs(random_array(130, 70))]
    counters = assert_matches_cpu(model, [{"in0": array} for array in arrays], rtol=0, atol=0)
    assert counters.dispatches == 2


OUTPUT = Weight(F32(0.07)), Weight(U8(90))
COARSE_OUTPUT = Weight(F32(0.9)), Weight(U8(120))
FINE_OUTPUT = Weight(F32(1 / 256)), Weight(U8(0))
QUANTISED_CASES = {
    "QLinearMatMul": ([*triple(U8, 2, 9, 40), *weights(40, 24, channels=24), *COARSE_OUTPUT], {}),
    "QLinearConv": (
        [*triple(U8, 2, 8, 9, 9), *weights(6, 4, 3, 3, channels=6), *COARSE_OUTPUT, Weight(np.int32(range(6)) * 999)],
        {"group": 2, "pads": [1, 0, 2, 1]},
    ),
    "com.microsoft.QGemm": (
        [*triple(U8, 9, 40), *weights(24, 40, channels=24), Weight(np.int32(range(24)) * 99), *COARSE_OUTPUT],
        {"transB": 1, "alpha": 0.5},
    ),
    "com.microsoft.QLinearAdd": ([*triple(U8, 20, 16), *triple(U8, 16, seed=1), *OUTPUT], {}),
    "com.microsoft.QLinearMul": ([*triple(U8, 20, 16), *triple(U8, 20, 1, seed=1), *OUTPUT], {}),
    "com.microsoft.QLinearSigmoid": ([*triple(U8, 20, 16), *FINE_OUTPUT], {}),
    "com.microsoft.QLinearLeakyRelu": ([*triple(U8, 20, 16), *OUTPUT], {"alpha": 0.3}),
    "com.microsoft.QLinearSoftmax": ([*triple(U8, 20, 16), *FINE_OUTPUT], {"axis": -1, "opset": 13}),
    "com.microsoft.QLinearGlobalAveragePool": ([*triple(U8, 4, 3, 3, 16), *OUTPUT], {"channels_last": 1}),
    "com.microsoft.QLinearAveragePool": ([*triple(U8, 2, 4, 9, 9), *OUTPUT], {"kernel_shape": [3, 3], "pads": [1] * 4}),
    "com.microsoft.QLinearConcat": ([*OUTPUT, *triple(U8, 9, 16), *triple(U8, 7, 16, seed=1)], {"axis": 0}),
    "com.microsoft.QLinearWhere": ([random_array(9, 1) > 0, *triple(U8, 9, 16), *triple(U8, 16, seed=1), *OUTPUT], {}),
}


@pytest.mark.parametrize("operator", QUANTISED_CASES)
def test_quantised_operators(operator):
    inputs, attributes = QUANTISED_CASES[operator]
    assert_within_a_step(*node_model(operator, *inputs, **attributes))


def test_products_with_a_float_result():
    (left, left_scale, left_zero), (right, scale, zero) = triple(U8, 2, 9, 40), weights(40, 24, channels=24)
    bias = Weight(random_array(24))
    assert_node_matches_cpu("com.microsoft.MatMulIntegerToFloat", left, right, left_scale, scale, left_zero, zero, bias)
    assert_node_matches_cpu("com.microsoft.DynamicQuantizeMatMul", random_array(2, 9, 40), right, scale, zero, bias)


def test_a_dynamically_quantised_convolution_to_one_channel():
    graph = """g (float[1,256,N] x) => (float[1,1,N] y) {
        q, scale, zero = DynamicQuantizeLinear(x)  sums = ConvInteger(q, w, zero, w_zero)
        both = Mul(scale, w_scale)  steps = Div(bias, both)  whole = Cast<to=6>(steps)  total = Add(sums, whole)
        real = Cast<to=1>(total)  y = Mul(real, both) }"""
    stored = {"w": random_integers(U8, 1, 256, 1), "w_zero": U8(62), "w_scale": F32(0.002), "bias": F32([0.24])}
    assert_matches_cpu(parse_model(graph, stored), {"x": random_array(1, 256, 80)}, rtol=0, atol=0)


@pytest.mark.oclgrind
@pytest.mark.parametrize("axis", range(4))
def test_a_qdq_convolution_with_a_scale_along_any_axis(axis):
    graph = f"""g (uint8[4,4,4,4] q) => (float[4,4,6,6] y) {{
        x = DequantizeLinear<axis={axis}>(q, scale)  real = DequantizeLinear<axis={axis % 2}>(w, scale)
        y = Conv<pads=[1,1,1,1]>(x, real) }}"""
    model = parse_model(graph, {"w": random_integers(I8, 4, 4, 1, 1), "scale": scales(4)})
    assert_matches_cpu(model, {"q": random_integers(U8, 4, 4, 4, 4)}, atol=1e-4)


def qdq_layers(count):
    nodes, stored = [], {}
    for layer in range(count):
        nodes += [
            f"x{layer} = DequantizeLinear(q{layer}, scale{layer}, zero{layer})",
            f"real{layer} = DequantizeLinear<axis=0>(w{layer}, w_scale{layer})",
            f"y{layer} = Conv<pads=[1,1,1,1]>(x{layer}, real{layer})",
            f"q{layer + 1} = QuantizeLinear(y{layer}, scale{layer + 1}, zero{layer + 1})",
        ]
        stored[f"w{layer}"] = random_integers(I8, 16, 16, 3, 3, seed=layer) // 2
        stored[f"w_scale{layer}"] = scales(16, size=0.002 + layer * 1e-4)
    for layer in range(count + 1):
        stored |= {f"scale{layer}": F32(0.0371 + layer * 0.003), f"zero{layer}": U8(120 + layer)}
    graph = f"g (uint8[1,16,9,9] q0) => (uint8[1,16,9,9] q{count}) {{ {' '.join(nodes)} }}"
    return parse_model(graph, stored), {"q0": random_integers(U8, 1, 16, 9, 9)}


def test_a_qdq_group_is_one_launch_and_layers_share_kernels(tmp_path, device):
    assert assert_within_a_step(*qdq_layers(1)).dispatches == 1
    model, feeds = qdq_layers(8)
    with opencl.trace() as counters:
        device_session(model, cache_dir=tmp_path).run(None, feeds)
    address_finders = int(device.profile.takes_addresses)
    assert counters.dispatches == 8 and counters.compilations <= 3 + address_finders


@pytest.mark.parametrize("profile", [None, "tensor"])
def test_a_qdq_product_sums_integers(profile, use_profile):
    """In float32, the first half of this sum would swallow the small terms."""
    use_profile(profile)
    graph = """g (uint8[2,4096] q) => (float[2,16] y) {
        x = DequantizeLinear(q, scale)  real = DequantizeLinear(w, scale)  y = Gemm<transB=1>(x, real) }"""
    w = np.tile(np.repeat(I8([127, 1, -127, 0]), 1024), (16, 1))
    q = np.tile(np.repeat(U8([255, 1, 255, 0]), 1024), (2, 1))
    (result,) = device_session(parse_model(graph, {"w": w, "scale": F32(0.1)})).run(None, {"q": q})
    np.testing.assert_array_equal(result, np.full((2, 16), F32(1024) * (F32(0.1) * F32(0.1))))


def test_nothing_quantised_is_computed_again_after_a_read_back():
    text = """g (float[N,8] x, float[8] flags) => (float[?,8] y) {
        a = MatMul(x, w)  q = QuantizeLinear(a, scale)  real = DequantizeLinear(q, scale)
        found = NonZero(flags)  count = Shape<start=1>(found)  repeats = Concat<axis=0>(count, one)
        y = Tile(real, repeats) }"""
    model = parse_model(text, {"w": np.eye(8, dtype=np.float32), "scale": np.float32(0.25), "one": np.array([1])})
    feeds = {"x": random_array(3, 8), "flags": np.float32([0, 1] * 4)}
    assert assert_matches_cpu(model, feeds).dispatches == 3  # the product, the count and the tiling
