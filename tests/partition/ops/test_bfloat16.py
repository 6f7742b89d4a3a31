"""bfloat16, for which the CPU provider has few operators: it runs the same model in float32."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16
from onnx import TensorProto, numpy_helper
from onnxruntime import OrtValue

import onnxruntime_ep_opencl as opencl
from scripts.benchmark.decoder import Decoder, build
from support.helpers import cpu_session, device_session, parse_model, random_array, relative_error

PROFILES = [None, *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpu", "tensor"))]


def run(session, feeds):
    def wrapped(array):
        return OrtValue.ortvalue_from_numpy_with_onnx_type(array, onnx.helper.np_dtype_to_tensor_dtype(array.dtype))

    with opencl.trace() as counters:
        results = session.run_with_ort_values(None, {name: wrapped(array) for name, array in feeds.items()})
    assert counters.dispatches > 0
    return [opencl.to_host(value) for value in results]


def assert_close_to_float32(model, runs, tolerance=6e-3):
    """`model` and `runs` are in float32. Both sides get weights and inputs that are rounded."""
    narrow, wide = (onnx.ModelProto.FromString(model.SerializeToString()) for _ in range(2))
    for own, other in zip(narrow.graph.initializer, wide.graph.initializer, strict=True):
        if own.data_type == TensorProto.FLOAT:
            array = numpy_helper.to_array(own).astype(bfloat16)
            own.CopyFrom(numpy_helper.from_array(array, own.name))
            other.CopyFrom(numpy_helper.from_array(array.astype(np.float32), own.name))
    for value in (*narrow.graph.input, *narrow.graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = TensorProto.BFLOAT16
    session, reference = device_session(narrow), cpu_session(wide)
    for feeds in runs:
        feeds = {name: x.astype(bfloat16) if x.dtype == np.float32 else x for name, x in feeds.items()}
        widened = {name: x.astype(np.float32) if x.dtype == bfloat16 else x for name, x in feeds.items()}
        for result, expected in zip(run(session, feeds), reference.run(None, widened), strict=True):
            assert result.dtype == (bfloat16 if expected.dtype == np.float32 else expected.dtype)
            assert result.shape == expected.shape and relative_error(result, expected) < tolerance


@pytest.mark.parametrize("columns", [1, 16])
def test_rounding_is_to_the_nearest_even(columns):
    upper = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    x = (upper | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32).reshape(-1, columns)
    text = f"""g (float[N,{columns}] x) => (bfloat16[N,{columns}] y, float[N,{columns}] z) {{
        y = Cast<to=16>(x)  n = Neg(y)  z = Cast<to=1>(n) }}"""
    y, z = run(device_session(parse_model(text), optimize=False), {"x": x})
    with np.errstate(invalid="ignore"):
        expected = x.astype(bfloat16).astype(np.float32)
    np.testing.assert_array_equal(y.astype(np.float32), expected)
    np.testing.assert_array_equal(z, -expected)


@pytest.mark.parametrize("profile", PROFILES)
def test_layers_keep_the_range_of_float32(profile, use_profile):
    use_profile(profile)
    text = """g (float[N,8,12,12] x, float limit) => (float[N,40] y, int64[N,1] best) {
        c = Conv<pads=[1,1,1,1]>(x, kernel)  r = Clip(c, limit)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
        f = Flatten(p)  y = Gemm<transB=1>(f, matrix, bias)  g = Flatten(x)  best = ArgMax<axis=1>(g) }"""
    weights = {"kernel": random_array(16, 8, 3, 3) * 1e10, "matrix": random_array(40, 576), "bias": random_array(40)}
    runs = [{"x": random_array(n, 8, 12, 12) * 1e10, "limit": np.array(-0.5e20, np.float32)} for n in (1, 33)]
    assert_close_to_float32(parse_model(text, weights, opset=22), runs)


@pytest.mark.slow
@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("int4", [False, True])
def test_a_decoder(profile, int4, use_profile):
    use_profile(profile)
    model = build(replace(Decoder(1, 4, 2, 32, 96, 208), int4=int4))
    for attribute in (item for node in model.graph.node for item in node.attribute if item.name == "accuracy_level"):
        attribute.i = 0

    def feeds(past, tokens):
        caches = {
            f"past_key_values.0.{name}": random_array(1, 2, past, 32, seed=len(name)) for name in ("key", "value")
        }
        return caches | {"input_ids": np.arange(tokens)[None], "attention_mask": np.ones((1, past + tokens), np.int64)}

    assert_close_to_float32(model, [feeds(0, 70), feeds(70, 1), feeds(5, 3)], 1e-2)


@pytest.mark.parametrize("rows", [3, 2**17])
def test_tensors_on_the_device_and_large_ones(rows):
    session = device_session(parse_model("g (bfloat16[N,16] x) => (bfloat16[N,16] y) { y = Neg(x) }"))
    x = random_array(rows, 16, dtype=bfloat16)
    (on_device,) = session.run_with_ort_values(None, {"x": opencl.to_device(x)})
    for result in (opencl.to_host(on_device), *run(session, {"x": x})):
        np.testing.assert_array_equal(result, -x)
