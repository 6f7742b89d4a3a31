import gc
import threading
from concurrent.futures import wait

import numpy as np
import onnx
import pytest

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.common import observers
from support.helpers import assert_same, parse_model, random_array, run_python

W, X, BIAS = random_array(8, 8), random_array(3, 8), random_array(3, 8, seed=1)
MODEL = """g (float[N,8] x, float[M,8] bias) => (float[N,8] logits) {
    product = MatMul(x, w)  features = Tanh(product)  summary = Neg(features)  logits = Mul(features, bias)
}"""


def make_stages(stages=(["summary"], ["logits"]), text=MODEL, **options):
    return opencl.compile_stages(parse_model(text, {"w": W}), stages, on_error="raise", **options)


def run_pass(stages, x=X, bias=BIAS):
    results = stages[0].run({"x": x}) + stages[1].run({"bias": bias})
    assert_same(results, [-np.tanh(x @ W), np.tanh(x @ W) * bias])


def test_the_encoder_runs_once_and_only_what_is_asked_for_comes_back():
    stages = make_stages()
    assert [stage.inputs for stage in stages] == [["x"], ["bias"]]
    run_pass(stages)
    before = opencl.device_bytes()
    with opencl.trace() as first:
        stages[0].run({"x": X})
    assert opencl.device_bytes() > before
    with opencl.trace() as second:
        stages[1].run({"bias": BIAS})
    assert (first.uploads, first.downloads) == (1, 1)
    assert (second.uploads, second.downloads, second.dispatches) == (1, 1, 1)
    assert opencl.device_bytes() == before
    run_pass(stages, random_array(5, 8), random_array(5, 8, seed=1))


def test_a_value_asked_for_twice_an_input_and_a_weight_cost_no_work():
    stages = make_stages([["summary"], ["summary", "x", "w"]])
    x = X.copy()
    (summary,) = stages[0].run({"x": x})
    x[:] = 0
    with opencl.trace() as counters:
        assert_same(stages[1].run(), [summary, X, W])
    assert counters.dispatches == 0


def test_an_input_is_read_by_the_first_stage_that_needs_it():
    stages, bias = make_stages(), BIAS.copy()
    stages[0].run({"x": X, "bias": bias})
    bias *= 2
    assert_same(stages[1].run({"x": X * 0}), [np.tanh(X @ W) * BIAS * 2])


def test_only_the_shape_is_kept_of_a_value_whose_data_is_not_needed_again():
    text = """g (float[N,8] x, float[K] flat) => (float[N,8] y, int64 size, int64[1] last) {
        product = MatMul(x, w)  features = Tanh(product)
        shape = Shape(features)  size = Size(x)  last = Shape<start = -1>(features)
        grid = Reshape(flat, shape)  y = Tanh(grid)
    }"""
    stages = make_stages([["features"], ["y", "size", "last"]], text)
    for _ in range(2):
        before = opencl.device_bytes()
        stages[0].run({"x": X})
        held = opencl.device_bytes() - before
        assert_same(stages[1].run({"flat": BIAS.ravel()}), [np.tanh(BIAS), np.array(24), np.array([8])])
    assert held == 0


def test_stage_0_abandons_a_pass_and_other_stages_must_be_due():
    stages = make_stages()
    run_pass(stages)
    before = opencl.device_bytes()
    with pytest.raises(opencl.StageOrderError, match="stage 0 is due"):
        stages[1].run({"bias": BIAS})
    stages[0].run({"x": X})
    with pytest.raises(ValueError, match="stage 1 needs the input 'bias'"):
        stages[1].run()
    run_pass(stages)
    assert opencl.device_bytes() == before


def test_dropping_the_stages_frees_an_unfinished_pass():
    run_pass(make_stages())
    gc.collect()
    before = opencl.device_bytes()
    stages = make_stages()
    stages[0].run({"x": X})
    del stages
    assert opencl.device_bytes() == before


def test_state_changes_only_when_its_stage_runs():
    text = """g (float[N,8] h, float[M,8] gain) => (float[N,8] seen, float[N,8] next) {
        seen = Neg(h)  next = Mul(h, gain)
    }"""
    look, update = make_stages([["seen"], ["next"]], text, state={"h": "next"})
    look.run({"h": X})
    assert_same(look.run(), [-X])
    update.run({"gain": BIAS})
    assert_same(look.run(), [-X * BIAS])
    gain = opencl.to_device(BIAS)
    with opencl.trace() as counters:
        update.run({"gain": gain})
    assert (counters.uploads, counters.downloads) == (0, 0)
    assert_same(look.run(), [-X * BIAS * BIAS])


@pytest.mark.parametrize("cpu_nodes", [None, "Tanh"])
def test_submit_returns_at_once_copies_its_inputs_and_keeps_the_order(cpu_nodes, monkeypatch):
    stages, gate = make_stages(cpu_nodes=cpu_nodes), threading.Event()
    monkeypatch.setattr(observers, "on_run", [lambda executor, inputs: gate.wait(60)])
    x, futures = X.copy(), []
    for _ in range(3):
        futures += [stages[0].submit({"x": x}), stages[1].submit({"bias": BIAS})]
        x *= 0.5
    assert not any(future.done() for future in futures)
    gate.set()
    for index, future in enumerate(futures[1::2]):
        assert_same(future.result(60), [np.tanh(X * 0.5**index @ W) * BIAS])


@pytest.mark.parametrize("looked", [True, False])
def test_an_error_comes_from_its_future_or_else_from_the_next_pass(looked):
    stages = make_stages()
    run_pass(stages)
    before = opencl.device_bytes()
    stages[0].submit({"x": X})
    future = stages[1].submit({"bias": random_array(2, 8)})
    wait([future])
    with pytest.raises(Exception, match="OpenCL provider"):
        future.result() if looked else stages[0].run({"x": X})
    assert opencl.device_bytes() <= before
    run_pass(stages)


def test_a_failed_stage_ends_its_pass():
    stages = make_stages()
    with pytest.raises(Exception, match="invalid dimensions"):
        stages[0].run({"x": random_array(3, 7)})
    with pytest.raises(opencl.StageOrderError, match="stage 0 is due"):
        stages[1].run({"bias": BIAS})


@pytest.mark.parametrize(
    ("stages", "message"), [([["nothing"]], "no value named 'nothing'"), (["logits"], "lists of value names")]
)
def test_wrong_stages_are_refused(stages, message):
    with pytest.raises(ValueError, match=message):
        make_stages(stages)


def test_no_temporary_copy_of_external_data_is_left_behind(tmp_path):
    model = parse_model("g (float[N,64] x) => (float[N,128] y) { y = MatMul(x, w) }", {"w": random_array(64, 128)})
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    (temporary := tmp_path / "temporary").mkdir()
    source = f"""
        import onnxruntime_ep_opencl as opencl
        opencl.compile_stages({str(tmp_path / "m.onnx")!r}, [["y"]], on_error="raise")
    """
    run_python(source, TMPDIR=str(temporary))
    assert not [*temporary.glob("ort-opencl-*")]
