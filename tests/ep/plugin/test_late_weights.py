"""Weights that the program supplies: through the session's options, or by feeding a default."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.plugin.defaults import Default
from onnxruntime_ep_opencl.runtime.executor import Executor
from support.helpers import assert_matches_cpu, assert_same, device_session, layer_model, parse_model, random_array

X, GIVEN = random_array(3, 8), random_array(8, 8, seed=1)
EXPECTED = [np.tanh(X @ GIVEN)]
LAYER = "a = MatMul(x, w)  p = Tanh(a)"
BODIES = {
    "If": f"""c = Constant<value = bool {{0}}>()  t = Or(c, go)
        y = If(t) <then_branch = b () => (float[N,8] p) {{ {LAYER} }},
                   else_branch = e () => (float[N,8] q) {{ q = Neg(x) }}>""",
    "Loop": f"""n = Constant<value = int64 {{2}}>()
        y = Loop(n, go, x) <body = b (int64 i, bool c, float[N,8] s) => (bool d, float[N,8] p) {{
            d = Identity(c)  {LAYER} }}>""",
}


def run_with(model, given=GIVEN, external=False, feeds=None, **options):
    """The results of two runs in a session that was given `w`, and their trace."""
    value, base = ort.OrtValue.ortvalue_from_numpy(given), ort.SessionOptions()
    base.add_external_initializers(["w"], [value]) if external else base.add_initializer("w", value)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = ort.InferenceSession(source, opencl.session_options(base, **{"on_error": "raise", **options}))
    first = session.run(None, feeds or {"x": X})
    with opencl.trace() as counters:
        assert_same(session.run(None, feeds or {"x": X}), first)
    return first, counters


def test_a_replaced_weight_is_used_and_stays_on_the_device():
    results, counters = run_with(layer_model())
    assert_same(results, EXPECTED)
    assert (counters.uploads, counters.fallbacks) == (1, 0) and counters.dispatches > 0


def test_a_weight_is_replaced_when_chosen_by_name_too():
    opencl.register()
    value, options = ort.OrtValue.ortvalue_from_numpy(GIVEN), ort.SessionOptions()
    options.add_initializer("w", value)
    session = ort.InferenceSession(layer_model().SerializeToString(), options, ["OpenCLExecutionProvider"])
    with opencl.trace() as counters:
        assert_same(session.run(None, {"x": X}), EXPECTED)
    assert counters.dispatches > 0


def test_a_weight_is_replaced_with_device_tensors():
    results, counters = run_with(layer_model(), device_tensors=True)
    assert_same(results, EXPECTED)
    assert counters.dispatches > 0


def test_a_replaced_weight_may_also_be_an_input():
    model = parse_model(f"g (float[N,8] x, float[8,8] w) => (float[N,8] p) {{ {LAYER} }}", {"w": random_array(8, 8)})
    assert_same(run_with(model)[0], EXPECTED)


def test_an_external_initializer_is_used(tmp_path):
    onnx.save(layer_model(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    results, counters = run_with(tmp_path / "m.onnx", external=True)
    assert_same(results, EXPECTED)
    assert counters.dispatches > 0


def nested_model(kind, is_inside):
    model = parse_model(f"g (float[N,8] x, bool go) => (float[N,8] y) {{ {BODIES[kind]} }}")
    graph = model.graph.node[-1].attribute[0].g if is_inside else model.graph
    graph.initializer.append(onnx.numpy_helper.from_array(random_array(8, 8), "w"))
    return model


@pytest.mark.parametrize("options", [{}, {"cpu_nodes": "If,Loop"}, {"device_tensors": True}], ids=str)
@pytest.mark.parametrize("is_inside", [False, True], ids=["captured", "inside"])
@pytest.mark.parametrize("kind", BODIES)
def test_a_weight_of_a_body_is_replaced(kind, is_inside, options):
    results, counters = run_with(nested_model(kind, is_inside), feeds={"x": X, "go": np.array(True)}, **options)
    assert_same(results, EXPECTED)
    assert counters.dispatches > 0


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", np.float32), ("fp16", np.float32), ("fp16", np.float16)])
def test_a_weight_of_a_converted_model_is_replaced(precision, dtype, tmp_path):
    onnx.save(layer_model(), tmp_path / "m.onnx")
    opencl.convert(tmp_path / "m.onnx", tmp_path / "c.onnx", precision=precision)
    results, counters = run_with(tmp_path / "c.onnx", GIVEN.astype(dtype), precision="fp32")
    assert_same(results, [np.tanh(X @ GIVEN.astype(dtype))])
    assert counters.dispatches > 0


@pytest.mark.parametrize(("is_inside", "device_tensors"), [(True, False), (False, True)])
def test_a_converted_weight_that_cannot_be_replaced_is_an_error(is_inside, device_tensors, tmp_path):
    onnx.save(nested_model("If", is_inside), tmp_path / "m.onnx")
    opencl.convert(tmp_path / "m.onnx", tmp_path / "c.onnx")
    with pytest.raises(Exception, match="add_initializer cannot replace the weight 'w'"):
        run_with(tmp_path / "c.onnx", device_tensors=device_tensors, on_error="fallback")


def test_a_replaced_weight_of_another_type_is_an_error():
    with pytest.raises(Exception, match="'w' must be of type FLOAT"):
        run_with(layer_model(), GIVEN.astype(np.int8))


def test_the_fallback_uses_the_replaced_weight(monkeypatch):
    monkeypatch.setattr(Executor, "run", lambda *arguments, **keywords: 1 / 0)
    with pytest.warns(opencl.FallbackWarning):
        results, counters = run_with(layer_model(), on_error="fallback")
    assert_same(results, EXPECTED)
    assert counters.fallbacks == 1


def model_with_defaults():
    text = """g (float[N,8] x, float[8,64] w, float[64] b) => (float[N,64] y) {
        a = MatMul(x, w)  t = Tanh(a)  y = Add(t, b)
    }"""
    return parse_model(text, {"w": random_array(8, 64), "b": random_array(64)})


@pytest.mark.parametrize("external", [False, True])
def test_defaults_are_uploaded_only_by_runs_that_feed_them(external, tmp_path):
    onnx.save(model_with_defaults(), tmp_path / "m.onnx", save_as_external_data=external, size_threshold=0)
    w, b = {"w": random_array(8, 64, seed=1)}, {"b": random_array(64, seed=1)}
    for fed, uploads in [([{}], 1), ([w], 2), ([w, b, {}], 1), ([{}, b, w, b], 3)]:
        runs = [{"x": X, **more} for more in [*fed, fed[-1]]]
        assert assert_matches_cpu(tmp_path / "m.onnx", runs).uploads == uploads


def test_a_default_is_recognised_without_being_read(monkeypatch):
    session, compared, equals = device_session(model_with_defaults()), [], Default.equals
    session.run(None, {"x": X})
    monkeypatch.setattr(Default, "equals", lambda self, value: compared.append(self.weight.name) or equals(self, value))
    session.run(None, {"x": X})
    assert not compared


def test_a_feed_that_starts_equal_to_the_default_may_change_in_place():
    session, w = device_session(model_with_defaults()), random_array(8, 64)
    for _ in range(3):
        assert_same(session.run(None, {"x": X, "w": w}), [np.tanh(X @ w) + random_array(64)])
        w[-1, -1] += 1


def test_threads_feed_different_defaults_and_the_session_gives_its_memory_back():
    assert_matches_cpu(model_with_defaults(), {"x": X})
    before, session = opencl.device_bytes(), device_session(model_with_defaults())

    def work(number):
        w, b = random_array(8, 64, seed=number & 1), random_array(64, seed=number & 2)
        assert_same(session.run(None, {"x": X, "w": w, "b": b}), [np.tanh(X @ w) + b])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(40)))
    session = None
    assert opencl.device_bytes() <= before
