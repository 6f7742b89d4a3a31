"""The command on files as other tools write them."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.helpers import cpu_session, device_session, layer_model, parse_model, random_array

CLASSIFIER = """<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 1]>
g (float[N,8] x) => (int64[N] label, seq(map(int64, float)) scores) {
    a = MatMul(x, w)  p = Softmax(a)  label = ArgMax<axis = 1, keepdims = 0>(p)
    scores = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2]>(p)
}"""


@pytest.fixture
def classifier(command):
    model = parse_model(CLASSIFIER, {"w": random_array(8, 3)})
    model.graph.output[1].type.sequence_type.elem_type.map_type.value_type.tensor_type.ClearField("shape")
    onnx.save(model, "m.onnx")
    return model


@pytest.mark.parametrize("arguments", [["explain"], ["check"], ["bench", "--seconds", 0], ["profile"]], ids=str)
def test_a_model_with_a_map_output_is_taken(arguments, command, classifier):
    result = command(arguments[0], "m.onnx", *arguments[1:])
    assert (result.status, result.errors) == (0, "")


def test_a_search_for_a_fault_passes_a_map(command, classifier):
    result = command("check", "m.onnx", "--json", "--tolerance", 0, "--shape", "N=64")
    assert json.loads(result.output)["differences"]["scores"] < 1e-5, result.errors


@pytest.mark.parametrize("external", [False, True])
def test_a_map_output_survives_converting_and_restoring(external, command, classifier):
    onnx.save(classifier, "m.onnx", save_as_external_data=external, size_threshold=0)
    assert command("convert", "m.onnx", "c.onnx", "--warm").status == command("restore", "c.onnx", "r.onnx").status == 0
    assert onnx.load("c.onnx").graph.output[1] == onnx.load("r.onnx").graph.output[1] == classifier.graph.output[1]
    feeds = {"x": random_array(2, 8)}
    scores = device_session("c.onnx", whole=False).run(["scores"], feeds)[0]
    assert scores[1] == pytest.approx(cpu_session("m.onnx").run(["scores"], feeds)[0][1], rel=1e-4)


def test_converting_a_folder_copies_its_other_files(command):
    for name in ("config.json", "onnx/tokenizer.model", "1_Pooling/config.json", ".git/HEAD", "blob"):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_text(name)
    if os.name == "posix":  # as in Hugging Face's cache
        Path("in/blob").rename("blob")
        Path("in/blob").symlink_to("../blob")
    model = parse_model("g (float[N,8] x) => (float[N,64] y) { y = MatMul(x, w) }", {"w": random_array(8, 64)})
    onnx.save(model, "in/onnx/model.onnx", save_as_external_data=True, location="model.onnx_data")
    assert command("convert", "in", "out").status == 0
    written = {path.relative_to("out").as_posix() for path in Path("out").rglob("*") if path.is_file()}
    copies = {"config.json", "onnx/tokenizer.model", "1_Pooling/config.json", "blob"}
    assert written == {*copies, "onnx/model.onnx", "onnx/model.onnx.data"}
    assert all(Path("out", name).read_text() == name and not Path("out", name).is_symlink() for name in copies)
    assert np.isfinite(device_session("out/onnx/model.onnx").run(None, {"x": random_array(1, 8)})).all()


def test_converting_a_folder_replaces_no_other_file_unasked(command):
    for folder in ("in", "out"):
        Path(folder).mkdir()
        Path(folder, "config.json").write_text(folder)
    onnx.save(layer_model(), "in/m.onnx")
    assert "config.json' exists" in command("convert", "in", "out").errors
    assert os.listdir("out") == ["config.json"] and Path("out/config.json").read_text() == "out"
    assert command("convert", "in", "out", "--force").status == 0
    assert Path("out/config.json").read_text() == "in"
