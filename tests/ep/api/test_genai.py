"""ONNX Runtime GenAI, on a small decoder with random weights and a tokenizer of single bytes."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxruntime_ep_opencl as opencl
from scripts.benchmark.decoder import Decoder, build
from support.helpers import device_session

og = pytest.importorskip("onnxruntime_genai")
SIZES = Decoder(layers=2, heads=4, cache_heads=2, channels=16, inner=96, vocabulary=96, int4=False)
EXAMPLE = Path(__file__).parents[3] / "examples" / "chat.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("genai")
    onnx.save(build(SIZES), folder / "model.onnx")
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_size": 16, "hidden_size": 64}
    decoder = {"filename": "model.onnx", "num_hidden_layers": 2, "session_options": {"provider_options": []}, **heads}
    tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 95)
    model = {"type": "llama", "context_length": 8192, "vocab_size": 96, "decoder": decoder, **tokens}
    letters = [*map(chr, range(33, 127)), "Ġ", "<end>"]
    template = "{% for m in messages %}{{ m['role'] }}:{{ m['content'] }};{% endfor %}assistant:"
    files = {
        "genai_config": {"model": model, "search": {"past_present_share_buffer": True, "max_length": 8192}},
        "tokenizer": {"model": {"type": "BPE", "vocab": {text: n for n, text in enumerate(letters)}, "merges": []}},
        "tokenizer_config": {"tokenizer_class": "GPT2Tokenizer", "chat_template": template}
        | dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<end>"),
    }
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return folder


def generator_of(model, prompts, **search):
    parameters = og.GeneratorParams(model)
    parameters.set_search_options(batch_size=len(prompts), **search)
    generator = og.Generator(model, parameters)
    generator.append_tokens(np.array(prompts, np.int32))
    return generator


def conversations(model):
    """Three generators take turns, and one is rewound."""
    generators = [
        generator_of(model, [range(3, 20)]),
        generator_of(model, [range(30, 35)], max_length=64),
        generator_of(model, [[7, 8, 9, 10], [11, 12, 95, 95]]),
    ]
    for step in range(12):
        if step == 6:
            generators[0].rewind_to(10)
            generators[0].append_tokens([50, 51, 52])
        for generator in generators:
            generator.generate_next_token()
    return [list(generator.get_sequence(0)) for generator in generators] + [list(generators[2].get_sequence(1))]


@pytest.mark.slow
def test_the_text_is_the_cpu_providers(folder):
    model, before = og.Model(opencl.genai_config(folder, on_error="raise")), opencl.device_bytes()
    with opencl.trace() as counters:
        assert conversations(model) == conversations(og.Model(str(folder)))
    assert counters.dispatches > 0
    assert counters.peak_device_bytes - before < 3 << 20  # of which the rotary tables are 0.5; one whole cache is 4


def test_sessions_work_beside_genais_copy_of_onnx_runtime(folder):
    session = device_session(build(SIZES), device_tensors=True)
    generator = generator_of(og.Model(opencl.genai_config(og.Config(str(folder)))), [[3, 4]])
    feeds = {past.name: opencl.to_device(np.zeros((1, 2, 2, 16), np.float32)) for past in session.get_inputs()[2:]}
    feeds |= {"input_ids": np.array([[3, 4]]), "attention_mask": np.array([[1, 1]])}
    np.testing.assert_allclose(session.run(["logits"], feeds)[0], generator.get_output("logits"), atol=1e-5)


def test_a_wrong_option_is_named(folder):
    with pytest.raises(ValueError, match="precison"):
        opencl.genai_config(folder, precison="fp16")


@pytest.mark.slow
def test_the_example_and_an_unchanged_program_under_the_command(folder, tmp_path):
    def chat(*command):
        command = [sys.executable, *command, folder, "--tokens=8"]
        return subprocess.run(command, input="Hello\nWhy?\n", capture_output=True, text=True, check=True)

    plain = tmp_path / "plain.py"
    plain.write_text(EXAMPLE.read_text().replace("opencl.genai_config(arguments.folder)", "arguments.folder"))
    expected, moved = chat(plain).stdout, chat("-m", "onnxruntime_ep_opencl.cli", "run", plain)
    assert len(expected) > 10 and chat(EXAMPLE).stdout == moved.stdout == expected
    assert " nodes on " in moved.stderr
