import gc
import os
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.plugin import weight_store
from onnxruntime_ep_opencl.runtime.executor import Executor
from support.helpers import assert_matches_cpu, assert_same, device_session, parse_model, random_array
from support.marks import changes_a_mapped_file

W = random_array(4, 300_000)
FEEDS = {"x": W[0]}
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")


@pytest.fixture
def temporary_files(monkeypatch):
    made, mapped = [], weight_store.MappedFile
    monkeypatch.setattr(weight_store, "MappedFile", lambda file: made.append(file) or mapped(file))
    return made


def large_model():
    return parse_model("g (float[300000] x) => (float[4,300000] y) { y = Mul(x, w) }", {"w": W})


@pytest.fixture
def external_model(tmp_path):
    onnx.save(large_model(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    return tmp_path / "m.onnx"


def fall_back(session, monkeypatch):
    monkeypatch.setattr(Executor, "run", lambda *arguments, **keywords: 1 / 0)
    with pytest.warns(opencl.FallbackWarning):
        return session.run(None, FEEDS)


def test_weights_that_are_spread_over_several_files_keep_their_places(monkeypatch, temporary_files):
    monkeypatch.setattr(weight_store, "_SMALLEST_MAPPED_BYTES", 1)
    monkeypatch.setattr(weight_store, "_SMALLEST_FILE_BYTES", 1)
    monkeypatch.setattr(weight_store, "_SMALLEST_SHARE_BYTES", 1)
    monkeypatch.setattr(weight_store, "_MOST_FILES", 3)
    sizes = (700, 3, 0, 300, 301, 1)
    blocks = [np.full(size, number, np.uint8) for number, size in enumerate(sizes)]
    assert [read().tolist() for read in weight_store._store(blocks)] == [block.tolist() for block in blocks]
    assert 1 < len(temporary_files) <= 3
    model = parse_model(
        "g (float[N,8] x) => (float[N,8] y) { a = MatMul(x, v)  b = Tanh(a)  c = MatMul(b, w)  y = Tanh(c) }",
        {"v": random_array(8, 8), "w": random_array(8, 8, seed=1)},
    )
    assert_matches_cpu(model, {"x": random_array(3, 8)})


def test_external_data_is_not_copied_to_a_file(external_model, temporary_files):
    assert_matches_cpu(external_model, FEEDS)
    assert not temporary_files
    assert_matches_cpu(large_model(), FEEDS)
    assert temporary_files


@changes_a_mapped_file
@pytest.mark.parametrize("change", ["overwritten before the first run", "deleted", "renamed over"])
def test_external_weights_outlive_their_file(change, external_model, monkeypatch):
    data, session = external_model.with_name("m.data"), device_session(external_model, on_error="fallback")
    if change.startswith("overwritten"):
        data.write_bytes(b"")
    assert_same(session.run(None, FEEDS), [W * W[0]])
    data.unlink()
    if change == "renamed over":
        data.write_bytes(bytes(W.nbytes))
    assert_same(fall_back(session, monkeypatch), [W * W[0]])


@changes_a_mapped_file
@pytest.mark.parametrize("size", [0, W.nbytes])
def test_weights_are_never_read_from_a_file_that_was_overwritten(size, external_model, monkeypatch):
    session = device_session(external_model, on_error="fallback")
    session.run(None, FEEDS)
    gc.collect()
    external_model.with_name("m.data").write_bytes(bytes(size))
    assert_same(session.run(None, FEEDS), [W * W[0]])
    with pytest.raises(Exception, match=r"m\.data' was overwritten while in use"):
        fall_back(session, monkeypatch)


@needs_proc
def test_sessions_hold_no_file_descriptors(external_model):
    assert_matches_cpu(large_model(), FEEDS)
    before = len(os.listdir("/proc/self/fd"))
    sessions = [device_session(model) for model in [large_model(), external_model] * 3]
    assert all(session.run(None, FEEDS) for session in sessions)
    assert len(os.listdir("/proc/self/fd")) <= before


@needs_proc
def test_a_weight_takes_memory_only_while_it_is_read_and_is_unmapped_with_its_tensor(external_model):
    path = str(external_model.with_name("m.data"))
    if not re.search(r"^Rss: +[1-9]", Path("/proc/self/smaps").read_text(), re.M):
        pytest.skip("an emulator's /proc shows no resident memory")

    def resident_kib():
        return [
            *map(int, re.findall(re.escape(path) + r"\n.*?Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.S))
        ]

    read = weight_store.ExternalFile.open(path).part(0, W.nbytes)
    view = read().view(np.float32).reshape(W.shape).T
    np.testing.assert_array_equal(view, W.T)
    assert resident_kib()[0] >= W.nbytes >> 10
    del view
    assert resident_kib() == [0]
    del read
    assert resident_kib() == []
