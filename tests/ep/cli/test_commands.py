import json
import os
import subprocess
import sys
from importlib import metadata

import numpy as np
import onnx
import pytest

from support.helpers import cpu_session, parse_model, random_array

MIXED = ("--cpu-nodes", "Softsign")


def succeeded(result):
    assert result.status == 0, result.errors
    return result.output


def test_help_imports_nothing_heavy():
    arguments = [sys.executable, "-X", "importtime", "-m", "onnxruntime_ep_opencl.cli", "--help"]
    finished = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "explain" in finished.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "onnxruntime", "pyopencl"}


def test_version(command):
    assert succeeded(command("--version")).split() == ["ort-opencl", metadata.version("onnxruntime-ep-opencl")]


def test_devices_marks_the_default(command, device):
    assert device.info.name in succeeded(command("devices"))
    (default,) = [row for row in json.loads(succeeded(command("devices", "--json"))) if row["default"]]
    assert (default["name"], default["fault"]) == (device.info.name, None)


@pytest.mark.parametrize("counting", [[], ["--launches"]])
def test_explain_gives_steps_reasons_bytes_and_launches(command, mixed_model, counting):
    report = json.loads(succeeded(command("explain", mixed_model, *MIXED, "--shape", "batch=5", *counting, "--json")))
    assert [step["on_device"] for step in report["steps"]] == [True, False, True]
    assert (report["upload_bytes"], report["download_bytes"]) == (4 * 5 * (8 + 8), 4 * 5 * (8 + 4))
    assert [(row["op_type"], "cpu_nodes" in row["reason"]) for row in report["refusals"]] == [("Softsign", True)]
    assert [len(step["launches"]) for step in report["steps"][::2]] == [1, 1]


def test_explain_points_out_names_and_shapes_that_do_not_fit(command):
    onnx.save(parse_model("g (float[N] x, float[M] z) => (float[N] y) { y = Add(x, z) }"), "m.onnx")
    result = command("explain", "m.onnx", "--shape", "N=2", "--shape", "M=3", "--cpu-nodes", "Softmax")
    assert "These inputs do not suit the model" in succeeded(result)
    assert "cpu_nodes names 'Softmax'" in result.errors


def test_names_stay_text_in_the_terminal_and_on_the_page(command, mixed_model, tmp_path):
    output = succeeded(command("explain", mixed_model, *MIXED, "--html", "page.html"))
    assert r"<script>[red]\x1b[2J" in output
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert page.count('<rect class="device"') == 2


def test_a_name_that_the_output_cannot_encode_is_escaped(mixed_model):
    arguments = [sys.executable, "-m", "onnxruntime_ep_opencl.cli", "explain", mixed_model]
    output = subprocess.check_output(arguments, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert rb"mod\xe8le" in output


def test_bench_times_both_providers(command, mixed_model):
    assert "times the CPU provider's speed" in succeeded(command("bench", mixed_model, "--seconds", "0"))
    report = json.loads(succeeded(command("bench", mixed_model, "--seconds", "0", "--json")))
    assert report["opencl"]["dispatches"] > 0
    assert report["speedup"] == report["cpu"]["median_ms"] / report["opencl"]["median_ms"]
    assert report["difference"] < 1e-5


def test_profile_names_the_nodes_behind_each_kernel(command, mixed_model, tmp_path):
    assert "first" in succeeded(command("profile", mixed_model, *MIXED))
    report = json.loads(succeeded(command("profile", mixed_model, *MIXED, "--json", "--trace", "trace.json")))
    assert {node for kernel in report["kernels"] for node in kernel["nodes"]} == {"first", "last"}
    events = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if "dur" in event]
    assert len(events) == report["launches"]
    assert sum(event["dur"] for event in events) == pytest.approx(report["microseconds"])


def test_a_converted_model_works_with_every_command_and_is_restored(command, mixed_model):
    assert "2 nodes in 2 custom ops, 1 left" in succeeded(command("convert", mixed_model, "out.onnx", *MIXED))
    assert "2 of 3 nodes run on the device" in succeeded(command("explain", "out.onnx", *MIXED))
    assert "OK: the outputs match" in succeeded(command("check", "out.onnx", *MIXED))
    succeeded(command("restore", "out.onnx", "plain.onnx"))
    feeds = {"x": random_array(3, 8)}
    np.testing.assert_array_equal(cpu_session("plain.onnx").run(None, feeds), cpu_session(mixed_model).run(None, feeds))


def assert_one_clear_line(result, cause):
    assert (result.status, result.output, result.errors.count("\n")) == (2, "", 1)
    assert cause in result.errors


@pytest.mark.parametrize("name", ["explain", "check", "bench", "profile", "convert", "restore"])
def test_a_bad_model_gives_one_line_and_writes_nothing(command, mixed_model, tmp_path, name):
    contents = {
        "is empty": b"",
        "truncated": mixed_model.read_bytes()[:100],
        "not an ONNX model": b"name,age\n",
        "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    }
    target = ["out.onnx"] if name in ("convert", "restore") else []
    with pytest.raises(FileNotFoundError) as missing:  # each system has its own words
        os.stat("bad.onnx")
    assert_one_clear_line(command(name, "bad.onnx", *target), missing.value.strerror)
    for cause, content in contents.items():
        (tmp_path / "bad.onnx").write_bytes(content)
        assert_one_clear_line(command(name, "bad.onnx", *target), cause)
    onnx.save(onnx.load(mixed_model), "bad.onnx", save_as_external_data=True, location="gone", size_threshold=0)
    (tmp_path / "gone").unlink()
    assert_one_clear_line(command(name, "bad.onnx", *target), "is missing")
    assert {path.name for path in tmp_path.iterdir()} == {"bad.onnx", mixed_model.name}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["check", "--shape", "x=3x9"], "which [3, 9] does not fit"),
        (["check", "--shape", "x=8"], "does not fit"),
        (["check", "--shape", "z=1x8"], "the inputs are x"),
        (["explain", "--shape", "x=-1x8"], "must look like"),
        (["bench", "--shape", "batch=999999999999"], "elements"),
        (["bench", "--inputs", "none.npz"], "No such file"),
        (["bench", "--inputs", "text.npz"], "not an .npz"),
        (["bench", "--inputs", "doubles.npz"], "is float64, but the model takes float32"),
        (["bench", "--inputs", "unnamed.npz"], "holds 'arr_0'"),
        (["bench", "--precision", "fp8"], "fp32, tf32, fp16"),
        (["bench", "--device", "no such"], "no OpenCL device matches"),
        (["check", "--cpu-nodes", "Tanh,Softsign,MatMul"], "nothing in this model runs on the device"),
        (["explain", "--html", "no/folder/page.html"], "cannot write"),
        (["explain", "--html", "text.npz"], "--force"),
        (["profile", "--trace", "modèle à moi.onnx", "--force"], "part of the input"),
        (["convert", "no/folder/out.onnx"], "cannot write"),
    ],
)
def test_a_bad_argument_gives_one_line(command, mixed_model, tmp_path, arguments, cause):
    (tmp_path / "text.npz").write_text("1,2,3")
    np.savez("doubles.npz", x=np.zeros((1, 8)))
    np.savez("unnamed.npz", np.zeros((1, 8), np.float32))
    assert_one_clear_line(command(arguments[0], mixed_model, *arguments[1:]), cause)


@pytest.mark.slow
def test_the_demo_finds_the_similar_sentences(command):
    result = command("demo")
    if "cannot download" in result.errors or "needs two more packages" in result.errors:
        pytest.skip(result.errors)
    output = succeeded(result)
    assert "1.00    0.74" in output
    assert float(output.partition("CPU provider: ")[2].split()[0]) < 1e-4


@pytest.mark.parametrize("arguments", [["check", "--json"], ["convert", "out.onnx", "--warm"]], ids=str)
def test_a_terminal_is_shown_the_builds(arguments, command, mixed_model, monkeypatch):
    assert command(arguments[0], mixed_model, *arguments[1:]).errors == ""
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    result = command(arguments[0], mixed_model, *arguments[1:], *["--force"] * (arguments[0] == "convert"))
    assert result.status == 0
    assert "Building kernels" in result.errors and "Building" not in result.output
