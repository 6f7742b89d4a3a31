"""Arithmetic on float16 weights alone, which ONNX Runtime leaves unfolded."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx.shape_inference import infer_shapes

from onnxruntime_ep_opencl.runtime.constant_folding import folded
from support.helpers import assert_matches_cpu, parse_model, random_array

X = {"x": random_array(8, 16).astype(np.float16)}


def halves(*shape, seed=0):
    return (random_array(*shape, seed=seed) / 4).astype(np.float16)


def model_of(body, **weights):
    return parse_model(f"g (float16[8,16] x) => (float16[8,16] y) {{ {body} }}", weights)


def remaining(model):
    return [node.op_type for node in folded(ir.from_proto(infer_shapes(model))).graph]


def test_it_is_done_once_and_not_in_every_run():
    body = "t = Transpose(a)  p = MatMul(t, b)  s = Softmax(p)  u = Transpose(s)  y = MatMul(x, u)"
    model = model_of(body, a=halves(32, 16), b=halves(32, 16, seed=1))
    assert remaining(model) == ["Transpose", "MatMul"]
    assert assert_matches_cpu(model, X, rtol=2e-3, atol=2e-3).dispatches == 1


def test_a_result_beyond_float16_is_kept_as_the_cpu_provider_keeps_it():
    model = model_of("square = Mul(a, a)  q = Div(x, square)  y = Mul(q, a)", a=np.full((8, 16), 300, np.float16))
    assert remaining(model) == ["Div", "Mul"]
    assert_matches_cpu(model, X, rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize(
    "body",
    [
        "wide = Cast<to=10>(bytes)  w = Mul(wide, a)  y = MatMul(x, w)",
        "w = Transpose(a)  y = MatMul(x, w)",
        "w = RandomNormalLike(a)  y = MatMul(x, w)",
    ],
    ids=["quantised weights", "a view", "random numbers"],
)
def test_what_is_left_to_the_device(body):
    model = model_of(body, a=halves(16, 16), bytes=np.ones((16, 16), np.int8))
    assert remaining(model) == [node.op_type for node in model.graph.node]
