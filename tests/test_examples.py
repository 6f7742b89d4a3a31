"""The examples, and other people's libraries under `ort-opencl run`. They need the `examples` extra."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
import wave
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.helpers import parse_model, random_array, relative_error

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parent.parent / "examples"


def python(*arguments, **environment):
    environment = os.environ | {"ORT_OPENCL_ON_ERROR": "raise"} | environment
    finished = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=900
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished


def run_example(name, *arguments, **environment):
    output = python(EXAMPLES / name, *arguments, **environment).stdout
    assert re.search(r"^[1-9]\d* kernels ran on the device", output, re.MULTILINE), output
    return output


def with_and_without_the_device(folder, source):
    """`source` sets `result`. Returns it under `ort-opencl run`, then plain, then the command's summary."""
    script = folder / "app.py"
    body = textwrap.indent(textwrap.dedent(source) + "np.save(sys.argv[1], result)\n", "    ")
    script.write_text(f"import sys\nimport numpy as np\nif __name__ == '__main__':\n{body}")
    summary = python("-m", "onnxruntime_ep_opencl.cli", "run", script, folder / "device.npy").stderr
    python(script, folder / "cpu.npy")
    return np.load(folder / "device.npy"), np.load(folder / "cpu.npy"), summary


def assert_ran_wholly_on_the_device(summary, name):
    assert re.search(rf"{name}[^:]*: ([\d,]+) of \1 nodes on .*, [1-9][\d,]* launches", summary), summary


def test_sentence_embeddings():
    assert "houseplant? Water the fern" in run_example("sentence_embeddings.py")


def test_text_to_speech(tmp_path):
    run_example("text_to_speech.py", "Hello from an OpenCL device.", tmp_path / "hello.wav")
    with wave.open(str(tmp_path / "hello.wav")) as audio:
        assert 1 < audio.getnframes() / audio.getframerate() < 5
        assert np.frombuffer(audio.readframes(audio.getnframes()), np.int16).std() > 1000


def test_tensor_function():
    assert "100000 of 100000 points" in run_example("tensor_function.py")


def test_ray_batch_inference(tmp_path):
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
