"""The programs of docs/recipes.md, taken from the page itself."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from support.helpers import layer_model, random_array, relative_error
from support.installs import ROOT, assert_ran_wholly_on_the_device, fresh_python, run, uv
from support.marks import needs_fork

pytestmark = pytest.mark.slow
SAVE = "import numpy; numpy.save('result.npy', result)\n"


@pytest.fixture
def recipe(wheel, tmp_path, monkeypatch):
    """Installs what a section names, and gives its other commands and its programs."""
    monkeypatch.chdir(tmp_path)

    def install(heading):
        text = (ROOT / "docs/recipes.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
        monkeypatch.setenv("PATH", str(fresh_python(tmp_path, wheel, text).parent), prepend=os.pathsep)
        shell, *programs = re.findall(r"```\w+\n(.*?)```", text, re.DOTALL)
        return SimpleNamespace(commands=[shlex.split(line) for line in shell.splitlines()[1:]], programs=programs)

    return install


def result_of(source, *launcher):
    Path("app.py").write_text(source + SAVE)
    errors = run(*launcher or ["python"], "app.py").stderr
    return np.load("result.npy"), errors


def on_the_device_and_on_the_cpu(source, name):
    """`ort-opencl run` does what the program's `adopt` does, and also tells where the nodes ran."""
    result, summary = result_of(source, "ort-opencl", "run")
    assert_ran_wholly_on_the_device(summary, name)
    return result, result_of(source.replace("opencl.adopt()", ""))[0]


@pytest.mark.release
def test_sentence_transformers(recipe):
    (program,) = recipe("sentence-transformers").programs
    assert relative_error(*on_the_device_and_on_the_cpu(program, "model.onnx")) < 1e-4


@pytest.mark.release
def test_optimum(recipe):
    section = recipe("Optimum")
    run(*section.commands[0])
    adopted, by_hand = section.programs
    result, expected = on_the_device_and_on_the_cpu(adopted, "model.onnx")
    np.testing.assert_array_equal(result, expected)

    run("ort-opencl", "convert", "exported", "converted")
    np.testing.assert_array_equal(result_of(adopted.replace('"exported"', '"converted"'))[0], expected)

    counted = f"""import onnxruntime_ep_opencl as opencl
with opencl.trace() as counters: exec({by_hand!r})
assert counters.dispatches > 0 and counters.downloads == 8, counters
"""
    np.testing.assert_array_equal(result_of(counted)[0], expected)


@pytest.mark.release
def test_ultralytics(recipe, monkeypatch, tmp_path):
    """With random weights, whose batch statistics are fitted to the picture so that it decides the boxes."""
    for name, value in {"OFFLINE": "true", "AUTOINSTALL": "false", "CONFIG_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(f"YOLO_{name}", value)
    (program,) = recipe("Ultralytics").programs
    weights = """
import numpy, torch
from PIL import Image
from ultralytics import ASSETS, YOLO
torch.manual_seed(0)
yolo = YOLO("yolo11n.yaml")
for layer in yolo.model.modules():
    if isinstance(layer, torch.nn.BatchNorm2d):
        layer.momentum = 1
        torch.nn.init.constant_(layer.weight, 0.25)
pixels = torch.tensor(numpy.array(Image.open(ASSETS / "bus.jpg").resize((640, 640)))).permute(2, 0, 1)[None] / 255
yolo.model.train()(pixels)
for branch in yolo.model.model[-1].cv3:
    torch.nn.init.normal_(branch[-1].weight, std=0.3)
    torch.nn.init.constant_(branch[-1].bias, -4)
yolo.save("yolo11n.pt")
"""
    run("python", "-c", weights)
    result, expected = on_the_device_and_on_the_cpu(program, "yolo11n.onnx")
    assert len(expected) >= 5 and relative_error(result[:5], expected[:5]) < 1e-4

    picture = next(tmp_path.glob("venv/**/ultralytics/assets/bus.jpg"))
    drawn = run("python", ROOT / "examples/object_detection.py", "yolo11n.onnx", picture, "boxes.png").stdout
    assert re.fullmatch(r"(\d+ [01]\.\d\d at( -?\d+){4}\n)+[1-9]\d* kernels ran on the device\n", drawn), drawn


@needs_fork
def test_a_server_that_forks_its_workers(recipe):
    section, x = recipe("Web servers"), random_array(3, 8)
    onnx.save(layer_model(), "model.onnx")
    counting = """
tracing = opencl.trace()
counters = tracing.__enter__()

@app.after_request
def tell(response):
    import os
    response.headers.update(worker=os.getpid(), launches=counters.dispatches, fallbacks=counters.fallbacks)
    return response
"""
    Path("app.py").write_text(section.programs[0] + counting)
    workers = set()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # Each worker ends after one request, so every request meets a new fork.
        command = [*section.commands[0], f"--bind=fd://{listener.fileno()}", "--max-requests=1", "--timeout=300"]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
            try:
                for _ in range(3):
                    with closing(HTTPConnection(*listener.getsockname(), timeout=300)) as connection:
                        connection.request("POST", "/", json.dumps(x.tolist()), {"Content-Type": "application/json"})
                        response = connection.getresponse()
                        assert relative_error(json.load(response), np.tanh(x @ random_array(8, 8))) < 1e-5
                    assert int(response.headers["launches"]) > 0 == int(response.headers["fallbacks"])
                    workers.add(response.headers["worker"])
            finally:
                server.terminate()
    assert len(workers) == 3


@pytest.mark.release
def test_a_frozen_application(recipe, tmp_path):
    section, x = recipe("Frozen applications"), random_array(3, 8)
    onnx.save(layer_model(), "model.onnx")
    np.save("x.npy", x)
    Path("app.py").write_text("""
import numpy as np
import onnxruntime as ort
import onnxruntime_ep_opencl as opencl

with opencl.trace() as counters:
    np.save("y.npy", ort.InferenceSession("model.onnx", opencl.session_options()).run(None, {"x": np.load("x.npy")})[0])
assert counters.dispatches > 0 and counters.compilations > 0 == counters.peak_compile_workers, counters
""")
    run(*section.commands[0])
    run(tmp_path / "dist/app/app", ORT_OPENCL_CACHE_DIR=str(tmp_path / "cache"))
    assert relative_error(np.load("y.npy"), np.tanh(x @ random_array(8, 8))) < 1e-5


@pytest.mark.release
def test_free_threaded_python_installs_from_source(tmp_path):
    python = tmp_path / "python/bin/python"
    create = ["micromamba", "create", "--yes", "--channel", "conda-forge", "--prefix", python.parents[1]]
    run(*create, "python-freethreading=3.14")
    uv("build", "--sdist", ROOT, "--python", sys.executable, "--out-dir", tmp_path)
    uv("pip", "install", "--python", python, "pytest", *tmp_path.glob("*.tar.gz"))
    source = "from support.helpers import *; assert_matches_cpu(layer_model(), {'x': random_array(3, 8)})"
    assert run(python, "-c", f"{source}; print(sys.abiflags)", PYTHONPATH=str(ROOT / "tests")).stdout == "t\n"
