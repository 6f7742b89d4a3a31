import base64
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxruntime_ep_opencl as opencl
from support.helpers import (
    assert_same,
    cpu_session,
    device_session,
    layer_model,
    parse_model,
    random_array,
    relative_error,
    run_python,
)

X = {"x": random_array(8, 8)}
MIXED = """g (float[N,8] x) => (float[N,8] y, float[N,8] early) {
    a = MatMul(x, w)  early = Tanh(a)  shifted = Mul(early, w)  scale = Det(shifted)
    b = MatMul(early, w)  y = Mul(b, scale)
}"""


def mixed_model():
    model = parse_model(MIXED, {"w": random_array(8, 8)})
    model.doc_string = "about"
    onnx.helper.set_model_props(model, {"alphabet": "aé"})
    return model


def save(model, path, **arguments):
    onnx.save(model, path, **arguments)
    return path


def assert_runs_like(path, model, feeds=X, whole=True):
    with opencl.trace() as counters:
        results = device_session(path, whole=whole).run(None, feeds)
    assert counters.dispatches > 0
    assert_same(results, cpu_session(model).run(None, feeds))


def assert_restores_to(path, model, feeds=X):
    restored = path.with_name("restored.onnx")
    assert opencl.restore(path, restored).rounded_weights == 0
    onnx.checker.check_model(restored, full_check=True)
    assert_same(cpu_session(restored).run(None, feeds), cpu_session(model).run(None, feeds))


def test_subgraphs_become_custom_ops_and_everything_else_is_kept(tmp_path):
    model, target = mixed_model(), tmp_path / "modèle converti.onnx"
    (conversion,) = opencl.convert(save(model, tmp_path / "modèle 1.onnx"), target, cpu_nodes="Det")
    assert (conversion.subgraphs, conversion.device_nodes, conversion.cpu_nodes) == (2, 5, 1)
    onnx.checker.check_model(target)
    converted = onnx.load(target)
    assert [node.op_type for node in converted.graph.node] == ["EPContext", "Det", "EPContext"]
    assert (converted.graph.node[1].input, converted.graph.node[1].output) == (["shifted"], ["scale"])
    assert (converted.graph.input, converted.graph.output) == (model.graph.input, model.graph.output)
    assert (converted.metadata_props, converted.doc_string) == (model.metadata_props, "about")
    assert len(converted.graph.initializer) == 1
    assert_runs_like(target, model, whole=False)
    assert_restores_to(target, model)


def test_a_branch_and_constant_nodes_are_converted(tmp_path):
    model = parse_model("""g (float[N,8] x, bool c) => (float[N,8] y) {
        k = Constant<value = float[1] {3}>()  twice = Add(k, k)
        y = If(c) <then_branch = t () => (float[N,8] p) { p = Mul(x, twice) },
                   else_branch = e () => (float[N,8] q) <float[1] j = {2}> { q = Mul(x, j) }>
    }""")
    opencl.convert(save(model, tmp_path / "m.onnx"), tmp_path / "out.onnx")
    for taken in (True, False):
        assert_runs_like(tmp_path / "out.onnx", model, {**X, "c": np.array(taken)})
    assert_restores_to(tmp_path / "out.onnx", model, {**X, "c": np.array(False)})


def test_a_dequantize_with_readers_on_both_sides_pulls_nothing_onto_the_cpu(tmp_path):
    text = """g (float[N,8] x) => (float[N,8] y, float[N,8] z) {
        a = Abs(x)  q = QuantizeLinear(a, s)  d = DequantizeLinear(q, s)  y = Tanh(d)  z = Neg(d)
    }"""
    model = parse_model(text, {"s": np.float32(0.125)})
    for on_cpu in ("Tanh", "Neg"):
        opencl.convert(save(model, tmp_path / "m.onnx"), tmp_path / "out.onnx", force=True, cpu_nodes=on_cpu)
        assert [node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node] == ["EPContext", on_cpu]
    assert_restores_to(tmp_path / "out.onnx", model)


def test_external_data_stays_external(tmp_path):
    def model():
        return parse_model("g (float[N,8] x) => (float[N,64] y) { y = MatMul(x, w) }", {"w": random_array(8, 64)})

    source = save(model(), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    opencl.convert(source, tmp_path / "out.onnx")
    (tmp_path / "weights").unlink()
    assert (tmp_path / "out.onnx.data").stat().st_size == 8 * 64 * 4
    assert_runs_like(tmp_path / "out.onnx", model())
    assert_restores_to(tmp_path / "out.onnx", model())
    (tmp_path / "out.onnx.data").unlink()


def test_fp16_rounds_only_the_weights_that_fit_and_restore_says_so(tmp_path):
    weights = {"w": random_array(8, 8), "huge": random_array(8, 8) * 1e6, "tiny": random_array(8, 8) * 1e-7}
    text = "g (float[N,8] x) => (float[N,8] y) { a = MatMul(x, w)  b = MatMul(a, huge)  y = MatMul(b, tiny) }"
    model, target = parse_model(text, weights), tmp_path / "out.onnx"
    assert opencl.convert(save(model, tmp_path / "m.onnx"), target, precision="fp16")[0].rounded_weights == 1
    types = sorted(tensor.data_type for tensor in onnx.load(target).graph.initializer)
    assert types == [onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16]
    assert opencl.restore(target, tmp_path / "back.onnx").rounded_weights == 1
    (restored,) = cpu_session(tmp_path / "back.onnx").run(None, X)
    assert 0 < relative_error(restored, cpu_session(model).run(None, X)[0]) < 1e-3
    assert_same(device_session(target, precision="fp32").run(None, X), [restored])


@pytest.mark.parametrize("way", ["ModelCompiler", "ep.context_enable"])
def test_onnx_runtime_writes_the_same_format(way, tmp_path):
    model, target, options = mixed_model(), tmp_path / "out.onnx", opencl.session_options(cpu_nodes="Det")
    source = save(model, tmp_path / "m.onnx")
    if way == "ModelCompiler":
        ort.ModelCompiler(options, source).compile_to_file(str(target))
    else:
        options.add_session_config_entry("ep.context_enable", "1")
        options.add_session_config_entry("ep.context_file_path", str(target))
        ort.InferenceSession(source, options)
    assert sorted(node.op_type for node in onnx.load(target).graph.node) == ["Det", "EPContext", "EPContext"]
    assert_runs_like(target, model, whole=False)
    assert_restores_to(target, model)


def test_a_folder_is_converted_with_progress(tmp_path):
    (tmp_path / "in" / "sub").mkdir(parents=True)
    sources = [save(layer_model(), tmp_path / "in" / name) for name in ("a.onnx", "sub/b.onnx")]
    steps = []
    opencl.convert(tmp_path / "in", tmp_path / "out", progress=lambda *step: steps.append(step))
    assert steps == [(0, 2, sources[0]), (1, 2, sources[1]), (2, 2, sources[1])]
    assert_runs_like(tmp_path / "out" / "sub" / "b.onnx", layer_model())


def test_a_bad_model_does_not_stop_the_rest_of_its_folder(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.onnx").touch()
    save(layer_model(), tmp_path / "in" / "b.onnx")
    with pytest.raises(opencl.ModelFileError, match=r"1 of 2 models were written: .*a\.onnx' is empty"):
        opencl.convert(tmp_path / "in", tmp_path / "out")
    assert_runs_like(tmp_path / "out" / "b.onnx", layer_model())


def test_after_warming_another_process_builds_nothing(tmp_path):
    cache, target = tmp_path / "cache", tmp_path / "out.onnx"
    model = parse_model("g (float[N,8] x) => (float[N,8] y) { y = Tanh(x) }")
    with opencl.trace() as counters:
        opencl.convert(save(model, tmp_path / "m.onnx"), target, warm=True, cache_dir=cache)
    assert counters.compilations > 0
    run_python(f"""
        from support.helpers import *
        with opencl.trace() as counters:
            device_session({str(target)!r}, cache_dir={str(cache)!r}).run(None, {{"x": random_array(5, 8)}})
        assert counters.dispatches > 0 and counters.compilations == 0, counters
    """)


def test_nothing_is_overwritten_by_accident_or_left_half_written(tmp_path):
    source, other = save(layer_model(), tmp_path / "m.onnx"), tmp_path / "other.onnx"
    other.write_text("precious")
    for target, force, message in [
        (source, True, "is part of the input"),
        (other, False, "use --force"),
        (tmp_path / "absent" / "out.onnx", False, "cannot write"),
    ]:
        with pytest.raises(opencl.ModelFileError, match=message):
            opencl.convert(source, target, force=force)
    assert other.read_text() == "precious"
    opencl.convert(source, other, force=True)
    assert sorted(tmp_path.iterdir()) == [source, other]
    with pytest.raises(opencl.ModelFileError, match="not a converted model"):
        opencl.restore(source, tmp_path / "back.onnx")


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("converted/format-*.onnx")), ids=lambda p: p.stem)
def test_every_format_version_still_runs_and_restores_without_a_device(path, tmp_path):
    """Each file is a conversion of `Tanh(MatMul(x, w))`, made when its format was introduced."""
    (weight,) = onnx.load(path).graph.initializer
    expected = [np.tanh(X["x"] @ onnx.numpy_helper.to_array(weight))]
    assert_same(device_session(path).run(None, X), expected)
    script = f"import onnxruntime_ep_opencl as opencl; opencl.restore({str(path)!r}, {str(tmp_path / 'plain.onnx')!r})"
    run_python(script, ORT_OPENCL_DEVICE="no such device")
    assert_same(cpu_session(tmp_path / "plain.onnx").run(None, X), expected)


def refer_to_a_file(inner):
    tensor = inner.graph.initializer.add(name="stolen", data_type=onnx.TensorProto.UINT8, dims=[1])
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="m.onnx")


def widen_the_input(inner):
    inner.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.DOUBLE


@pytest.mark.parametrize(
    ("notes", "edit", "message"),
    [
        ({"format": 2}, None, "format 2, and this release reads up to 1; upgrade"),
        ({"format": "x"}, None, "cannot be decoded"),
        ({"precision": "-cl-fast-relaxed-math"}, None, "precision is unknown"),
        ({}, refer_to_a_file, "refers to a file"),
        ({}, widen_the_input, "the type of 'x'"),
    ],
)
def test_a_newer_or_damaged_node_is_refused(notes, edit, message, tmp_path):
    opencl.convert(save(layer_model(), tmp_path / "m.onnx"), tmp_path / "out.onnx")
    model = onnx.load(tmp_path / "out.onnx")
    attributes = {attribute.name: attribute for attribute in model.graph.node[0].attribute}
    attributes["notes"].s = json.dumps({**json.loads(attributes["notes"].s), **notes}).encode()
    if edit:
        inner = onnx.load_from_string(base64.b64decode(attributes["ep_cache_context"].s))
        edit(inner)
        attributes["ep_cache_context"].s = base64.b64encode(inner.SerializeToString())
    with pytest.raises(Exception, match=message):
        device_session(model, on_error="fallback")
    with pytest.raises(opencl.ModelFileError, match=message):
        opencl.restore(save(model, tmp_path / "bad.onnx"), tmp_path / "back.onnx")
