import numpy as np
import onnx
import pytest

from onnxruntime_ep_opencl.partition.graph.model_file import ModelFileError, load_model
from support.helpers import layer_model, random_array

WHOLE = layer_model().SerializeToString()


def assert_refused(path, message):
    with pytest.raises(ModelFileError, match=message) as caught:
        load_model(path)
    assert "\n" not in str(caught.value)


def save_with_data_at(location, path):
    model = layer_model()
    (weight,) = model.graph.initializer
    onnx.external_data_helper.set_external_data(weight, location)
    weight.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (WHOLE[: len(WHOLE) // 2], "truncated"),
        (b"<!DOCTYPE html><title>404</title>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    ],
    ids=["empty", "truncated", "html", "lfs"],
)
def test_a_file_that_is_no_model_gives_one_line(content, message, tmp_path):
    (tmp_path / "m é.onnx").write_bytes(content)
    assert_refused(tmp_path / "m é.onnx", message)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    assert_refused(tmp_path / "absent.onnx", "cannot read .*absent")
    assert_refused(tmp_path, "is a folder")


def test_external_data_must_be_whole_and_inside_the_folder(tmp_path):
    folder, outside = tmp_path / "model", tmp_path / "outside"
    folder.mkdir()
    outside.write_bytes(bytes(256))
    (folder / "short").write_bytes(bytes(255))
    (folder / "link").symlink_to(outside)
    cases = {"absent": "is missing", "short": "is truncated"}
    cases |= dict.fromkeys(["../outside", str(outside), "link"], "outside the model's folder")
    for location, message in cases.items():
        assert_refused(save_with_data_at(location, folder / "m.onnx"), message)


def test_a_model_and_its_data_may_both_be_links_into_one_store(tmp_path):
    store, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    store.mkdir()
    snapshot.mkdir()
    (store / "2").write_bytes(random_array(8, 8).tobytes())
    (snapshot / "m.onnx").symlink_to(save_with_data_at("m.data", store / "1"))
    (snapshot / "m.data").symlink_to(store / "2")
    weight = load_model(snapshot / "m.onnx").graph.initializers["w"]
    np.testing.assert_array_equal(weight.const_value.numpy(), random_array(8, 8))
