import math

import numpy as np
import pytest

import onnxruntime_ep_opencl as opencl
from support.helpers import device_session, parse_model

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
