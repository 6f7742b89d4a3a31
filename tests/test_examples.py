"""The examples, and other people's libraries under `ort-opencl run`, which need the `examples` extra."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.helpers import parse_model, random_array, relative_error
from support.installs import ROOT, assert_ran_wholly_on_the_device, fresh_python, run

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(wheel, tmp_path):
    """The command for an example, in an environment that its own install line has made."""
    return lambda name: [fresh_python(tmp_path, wheel, (EXAMPLES / name).read_text()), EXAMPLES / name]


@pytest.fixture
def run_example(example):
    def run_on_the_device(name, *arguments, **environment):
        output = run(*example(name), *arguments, **environment).stdout
        assert re.search(r"^[1-9]\d* kernels ran on the device", output, re.MULTILINE), output
        return output

    return run_on_the_device


def with_and_without_the_device(folder, source):
    """`source` sets `result`. Returns it under `ort-opencl run`, then plain, then the command's summary."""
    script = folder / "app.py"
    body = textwrap.indent(textwrap.dedent(source) + "np.save(sys.argv[1], result)\n", "    ")
    script.write_text(f"import sys\nimport numpy as np\nif __name__ == '__main__':\n{body}")
    summary = run(sys.executable, "-m", "onnxruntime_ep_opencl.cli", "run", script, folder / "device.npy").stderr
    run(sys.executable, script, folder / "cpu.npy")
    return np.load(folder / "device.npy"), np.load(folder / "cpu.npy"), summary


def test_sentence_embeddings(run_example):
    assert "houseplant? Water the fern" in run_example("sentence_embeddings.py")


def test_text_to_speech(run_example, tmp_path):
    run_example("text_to_speech.py", "Hello from an OpenCL device.", tmp_path / "hello.wav")
    with wave.open(str(tmp_path / "hello.wav")) as audio:
        assert 1 < audio.getnframes() / audio.getframerate() < 5
        assert np.frombuffer(audio.readframes(audio.getnframes()), np.int16).std() > 1000


@pytest.mark.release
@pytest.mark.parametrize("name", ["text_generation.py", "chat.py"])
def test_a_language_model_from_its_builder(name, example, tmp_path):
    python, script = example(name)
    builder = re.search(r"^python (-m .*)", script.read_text().replace("\\\n", ""), re.MULTILINE)[1]
    run(python, *builder.split(), cwd=tmp_path)
    question = "What is the capital of France?"
    asked = [question] if name == "text_generation.py" else []
    finished = run(python, script, tmp_path / "smollm2", *asked, "--tokens", "12", input=question)
    assert "Paris" in finished.stdout
    assert not asked or re.search(r"^[1-9]\d* kernels ran on the device", finished.stdout, re.MULTILINE)


def test_tensor_function(run_example):
    assert "100000 of 100000 points" in run_example("tensor_function.py")


def test_object_detection(run_example, tmp_path):
    from PIL import Image

    rows = [[20, 16, 16, 8, 0.9, 0], [21, 16, 16, 8, 0.8, 0], [20, 16, 16, 8, 0, 0.7], [50, 9, 4, 4, 0.1, 0]]
    text = """g (float[1,3,64,64] x) => (float[1,6,4] y) {
        brightest = ReduceMax<keepdims = 0>(x)  y = Mul(brightest, rows)
    }"""
    model = parse_model(text, {"rows": np.float32(rows).T[None]})
    onnx.helper.set_model_props(model, {"names": "{0: 'cat', 1: 'dog'}"})
    onnx.save(model, tmp_path / "m.onnx")
    Image.new("RGB", (128, 64), "white").save(tmp_path / "in.png")
    output = run_example("object_detection.py", *(tmp_path / name for name in ("m.onnx", "in.png", "out.png")))
    assert output.splitlines()[:-1] == ["cat 0.90 at 24 24 56 40", "dog 0.70 at 24 24 56 40"]
    assert Image.open(tmp_path / "out.png").getpixel((24, 30)) == (255, 0, 0)


@pytest.mark.skipif(os.name == "nt", reason="ends the service with SIGINT")
def test_web_service(example, tmp_path):
    weights = random_array(8, 8)
    functions = {"tanh": np.tanh, "neg": np.negative}
    for name in functions:
        text = f"g (float[N,8] x) => (float[N,8] y) {{ a = MatMul(x, w)  y = {name.title()}(a) }}"
        onnx.save(parse_model(text, {"w": weights}), tmp_path / f"{name}.onnx")
    command = [*example("web_service.py"), *tmp_path.glob("*.onnx"), "--port", "0"]

    def ask(path, content=None):
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("GET" if content is None else "POST", path, content and json.dumps(content))
            response = connection.getresponse()
            return response.status, json.load(response)

    def check(number):
        name, x = [*functions][number % 2], random_array(1 + number % 5, 8, seed=number)
        assert relative_error(ask(f"/{name}", {"x": x.tolist()})[1]["y"], functions[name](x @ weights)) < 1e-5

    heeds_interrupts = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=heeds_interrupts) as service:
        try:
            port = int(service.stdout.readline().rpartition(":")[2])
            with ThreadPoolExecutor(4) as clients:
                for _ in range(2):
                    list(clients.map(check, range(40)))
                    while ask("/")[1]["building"]:
                        time.sleep(0.1)
            assert all(ask("/")[1]["devices"].values())
            assert [ask("/tanh", {"x": [[1]]})[0], ask("/tanh", {"z": 1})[0], ask("/cos", {"x": 1})[0]] == [
                400,
                400,
                404,
            ]
            service.send_signal(signal.SIGINT)
            launches, interim_runs = map(int, re.findall(r"\d+", service.communicate(timeout=60)[0]))
        finally:
            service.kill()
    assert launches >= 40 and 2 <= interim_runs <= 40


@pytest.mark.release
def test_ray_batch_inference(run_example, tmp_path):
    weights, rows = random_array(8, 4), random_array(200, 8)
    model = parse_model("g (float[N,8] x) => (float[N,4] y) { p = MatMul(x, w) y = Tanh(p) }", {"w": weights})
    onnx.save(model, tmp_path / "model.onnx")
    np.save(tmp_path / "rows.npy", rows)
    # Keeps Ray on loopback. Without a cluster file it asks cloud metadata services where it is running.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    offline = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    files = [tmp_path / name for name in ("model.onnx", "rows.npy", "results.npy")]
    run_example("ray_batch_inference.py", *files, **offline)
    assert relative_error(np.load(files[2]), np.tanh(rows @ weights)) < 1e-5


@pytest.mark.parametrize("parallel", [None, 2])
def test_fastembed(tmp_path, parallel):
    from huggingface_hub import hf_hub_download

    for name in ("onnx/model.onnx", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), tmp_path / Path(name).name)
    source = f"""
        from fastembed import TextEmbedding
        model = TextEmbedding(
            "sentence-transformers/all-MiniLM-L6-v2", specific_model_path={str(tmp_path)!r}, local_files_only=True
        )
        texts = ["A sentence that is " + "very " * count + "long." for count in range(16)]
        result = np.stack(list(model.embed(texts, batch_size=4, parallel={parallel})))
    """
    result, expected, summary = with_and_without_the_device(tmp_path, source)
    assert relative_error(result, expected) < 1e-4
    assert_ran_wholly_on_the_device(summary, "model.onnx")
    assert ("3 processes" in summary) == bool(parallel)


def test_rapidocr(tmp_path):
    source = """
        from PIL import Image, ImageDraw
        from rapidocr import RapidOCR
        page = Image.new("RGB", (760, 740), "white")
        for row, line in enumerate(["Invoice 20417", "Total due on delivery"]):
            ImageDraw.Draw(page).text((40, 60 + 120 * row), line, fill="black", font_size=48)
        result = np.array(RapidOCR()(np.array(page)).txts)
    """
    result, expected, summary = with_and_without_the_device(tmp_path, source)
    assert list(result) == list(expected) == ["Invoice 20417", "Total due on delivery"]
    assert_ran_wholly_on_the_device(summary, "_det_")
    assert_ran_wholly_on_the_device(summary, "_rec_")


def test_piper(tmp_path):
    source = """
        from huggingface_hub import hf_hub_download
        from piper import PiperVoice, SynthesisConfig
        name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
        voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", file) for file in (name, name + ".json")))
        chunks = voice.synthesize("Good morning.", SynthesisConfig(noise_scale=0, noise_w_scale=0))
        result = np.concatenate([chunk.audio_float_array for chunk in chunks])
    """
    result, expected, summary = with_and_without_the_device(tmp_path, source)
    assert relative_error(result, expected) < 1e-4
    assert_ran_wholly_on_the_device(summary, "ljspeech-medium.onnx")
