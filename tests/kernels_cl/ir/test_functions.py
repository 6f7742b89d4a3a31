import math

import numpy as np
import pytest
from onnx.helper import make_node

import onnxruntime_ep_opencl as opencl
from support.helpers import build_model, device_session, parse_model
from support.one_node import node_model

EXACT = {"e": np.exp, "f": np.vectorize(math.erf), "t": np.tanh}


@pytest.mark.parametrize("width", [1, 16])
def test_the_cpu_versions_of_exp_erf_and_tanh_are_within_2_ulp(use_profile, width):
    use_profile("cpu")
    tensor = f"float[N,{width}]"
    model = parse_model(
        f"g ({tensor} x) => ({tensor} e, {tensor} f, {tensor} t) {{ e = Exp(x)  f = Erf(x)  t = Tanh(x) }}"
    )
    sizes = np.concatenate([np.linspace(0, 5, 2**16), np.linspace(5, 110, 2**14), np.geomspace(1e-37, 3e38, 2**12)])
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan, -np.nan] * 4]).astype(np.float32)
    session = device_session(model)
    for first, count in [(0, len(x)), (len(x) - 16, 16)]:  # a short input takes the scalar code
        part = x[first : first + count].reshape(-1, width)
        with opencl.trace() as counters:
            results = session.run(list(EXACT), {"x": part})
        assert counters.dispatches > 0
        for result, exact in zip(results, EXACT.values(), strict=True):
            with np.errstate(all="ignore"):
                expected = exact(part.astype(np.float64))
                rounded = expected.astype(np.float32)
            finite = np.isfinite(rounded) & np.isfinite(part)
            np.testing.assert_array_equal(result[~finite], rounded[~finite])
            assert np.all(np.abs(result[finite] - expected[finite]) <= 2 * np.spacing(np.abs(rounded[finite])))


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_the_heart_of_gelu_is_within_the_rounding_of_its_sum(use_profile, profile):
    use_profile(profile)
    root = np.float32(2**0.5)
    model = parse_model(
        "g (float[N] x) => (float[N] y) { d = Div(x, root)  e = Erf(d)  y = Add(e, one) }",
        {"root": root, "one": np.float32(1)},
    )
    sizes = np.concatenate([np.linspace(0, 8, 2**16), np.geomspace(1e-37, 3e38, 2**12), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    with opencl.trace() as counters:
        (result,) = device_session(model).run(None, {"x": x})
    assert counters.dispatches == 1
    np.testing.assert_allclose(result, EXACT["f"](x.astype(np.float64) / root) + 1, rtol=0, atol=2**-22)
    assert not result[x < -20].any()  # or GELU would grow with its input


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_no_lane_of_a_vector_disturbs_another(use_profile, profile):
    use_profile(profile)
    exact = {name: getattr(np, name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Log", "Sqrt")}
    exact |= {f"A{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
    large = [*2.0 ** np.arange(-30, 128), -1e7, np.inf, np.nan]
    x = np.float32([[size, *np.geomspace(1e-6, 50, 14), -1e-4] for size in large])
    model = build_model([make_node(name, ["x"], [name]) for name in exact], {"x": x})
    for name, result in zip(exact, device_session(model).run(None, {"x": x}), strict=True):
        with np.errstate(all="ignore"):
            expected = exact[name](x.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(result, expected, rtol=1e-6, atol=0, err_msg=name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_power_is_within_one_ulp_and_exact_where_it_can_be(dtype):
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    session = device_session(node_model("Pow", np.ones(1, dtype), np.ones(1, dtype), dynamic=True)[0])

    def assert_within(ulps, x, y):
        x, y = (np.ravel(part).astype(dtype) for part in np.broadcast_arrays(x, y))
        (result,) = session.run(None, {"in0": x, "in1": y})
        with np.errstate(all="ignore"):
            expected = (x.astype(np.longdouble) ** y).astype(dtype)
        is_number = ~np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(result), ~is_number)
        np.testing.assert_array_equal(np.signbit(result[is_number]), np.signbit(expected[is_number]))
        np.testing.assert_array_max_ulp(result[is_number], expected[is_number], ulps)

    x = np.concatenate([np.exp(random.uniform(-80, 80, 2**14)), random.uniform(0.5, 2, 2**14)]).astype(dtype)
    assert_within(1, x, random.uniform(-1, 1, len(x)) * limits.maxexp * 0.98 / np.log2(x))
    special = np.array([0, 1, 0.5, 2, 3, 2.5, 2**31 + 256, np.inf, np.nan, limits.max])
    assert_within(1, *np.meshgrid(*[np.concatenate([special, -special])] * 2))
    roots = np.arange(1, 64)[:, None]
    assert_within(0, roots**4, np.arange(5) / 4)
    assert_within(0, np.arange(-10, 11)[:, None], np.arange(8))
    assert_within(0, 2, np.arange(limits.minexp, limits.maxexp))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_logarithm_is_all_but_correctly_rounded(dtype):
    limits = np.finfo(dtype)
    x = np.concatenate([np.geomspace(limits.tiny, limits.max / 2, 2**14), np.linspace(0.5, 2, 2**14)]).astype(dtype)
    model, feeds = node_model("Log", x)
    exact = np.log(x.astype(np.longdouble))
    error = np.abs(device_session(model).run(None, feeds)[0] - exact) / np.spacing(np.abs(exact).astype(dtype))
    assert error.max() < 0.51
