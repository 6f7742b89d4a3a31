import numpy as np
import pytest

from onnxruntime_ep_opencl.kernels_cl.dispatch import memo
from support.helpers import assert_matches_cpu, parse_model, random_array


def layers(*endings):
    """Products of one size, each with its own weights, and each followed by `ending(a, b)` and a norm."""
    lines = [
        f"a{n} = MatMul(x{n}, w{n})  e{n} = {ending.format(a=f'a{n}', x=f'x{n}')}  "
        f"x{n + 1} = LayerNormalization(e{n}, gain)"
        for n, ending in enumerate(endings)
    ]
    weights = {f"w{n}": random_array(24, 24, seed=n) / 5 for n in range(len(endings))}
    weights |= {"low": np.float32(-2), "high": np.float32(-1), "gain": random_array(24)}
    return parse_model(f"g (float[N,24] x0) => (float[N,24] x{len(endings)}) {{ {' '.join(lines)} }}", weights)


@pytest.fixture
def generated(monkeypatch):
    products, generate = [], memo.kernels_with_reduction
    monkeypatch.setattr(memo, "kernels_with_reduction", lambda *given: products.append(given) or generate(*given))
    return products


def test_equal_layers_are_generated_once_and_keep_their_own_weights(generated):
    assert_matches_cpu(layers(*["Max({a}, low)"] * 4), {"x0": random_array(5, 24)}, optimize=False)
    assert len(generated) == 1


@pytest.mark.parametrize(
    "endings",
    [("Max({a}, low)", "Max({a}, high)"), ("Sub({a}, {x})", "Sub({x}, {a})"), ("Sub({a}, {x})", "Sub({a}, x0)")],
)
def test_layers_that_differ_in_a_constant_an_order_or_a_shared_buffer_are_not_confused(generated, endings):
    assert_matches_cpu(layers(*endings), {"x0": random_array(5, 24)}, optimize=False)
    assert len(generated) == 2
