"""Decoders in the form that ONNX Runtime GenAI's builder writes, with random weights."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import IOBinding, OrtValue

import onnxruntime_ep_opencl as opencl
from scripts.benchmark.decoder import Decoder, build
from support.helpers import cpu_session, device_session, relative_error

SMALL = Decoder(layers=2, heads=4, cache_heads=2, channels=16, inner=96, vocabulary=208)
PROMPT, TOKENS = list(range(3, 23)), 12


def decoder(sizes):
    model = build(sizes)
    for node in model.graph.node:  # at level 4 the CPU provider rounds activations, which moves its tokens
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    return model


def greedy_steps(session, place, keep):
    """The logits of each step. Each present, left where `keep` binds it, becomes the next past."""
    names = [output.name for output in session.get_outputs()[1:]]
    caches, new, length = [place(np.zeros((1, 2, 0, 16), np.float32)) for _ in names], PROMPT, len(PROMPT)
    while True:
        binding = session.io_binding()
        binding.bind_cpu_input("input_ids", np.array([new]))
        binding.bind_cpu_input("attention_mask", np.ones((1, length), np.int64))
        binding.bind_output("logits")
        for name, cache in zip(names, caches, strict=True):
            binding.bind_ortvalue_input(name.replace("present", "past_key_values"), cache)
            keep(binding, name)
        session.run_with_iobinding(binding)
        logits, *caches = binding.get_outputs()
        yield logits.numpy()[0, -1]
        new, length = [int(logits.numpy()[0, -1].argmax())], length + 1


def on_the_cpu(model):
    steps = greedy_steps(cpu_session(model), OrtValue.ortvalue_from_numpy, IOBinding.bind_output)
    return np.stack([next(steps) for _ in range(TOKENS)])


@pytest.mark.parametrize(
    ("int4", "launches_per_layer", "profile"),
    [(False, 8, None), (True, 5, None), pytest.param(True, 5, "gpu", marks=pytest.mark.slow)],
)
def test_greedy_decoding_gives_the_cpu_providers_tokens(int4, launches_per_layer, profile, use_profile):
    use_profile(profile)
    model = decoder(replace(SMALL, int4=int4))
    steps = greedy_steps(device_session(model, device_tensors=True), opencl.to_device, opencl.bind_output)
    logits = [next(steps)]
    with opencl.trace() as counters:
        logits += [next(steps) for _ in range(TOKENS - 1)]
    expected = on_the_cpu(model)
    np.testing.assert_array_equal(np.argmax(logits, axis=1), expected.argmax(axis=1))
    assert relative_error(logits, expected) < 1e-4
    assert (counters.compilations, counters.downloads) == (0, TOKENS - 1)
    assert 0 < counters.dispatches / (TOKENS - 1) <= launches_per_layer * SMALL.layers + 4


@pytest.mark.slow
@pytest.mark.parametrize(("int4", "more_launches"), [(False, 3), (True, 2)])
def test_a_mixture_of_experts_decodes_with_few_more_launches_than_a_dense_model(int4, more_launches):
    def last_step(model):
        steps = greedy_steps(device_session(model, device_tensors=True), opencl.to_device, opencl.bind_output)
        logits = [next(steps) for _ in range(TOKENS - 1)]
        with opencl.trace() as counters:
            logits.append(next(steps))
        assert relative_error(logits, on_the_cpu(model)) < 1e-4
        return counters.dispatches

    dense = replace(SMALL, int4=int4)
    mixture = replace(dense, experts=8, chosen=3)
    assert last_step(decoder(mixture)) <= last_step(decoder(dense)) + more_launches * SMALL.layers


def test_tied_four_bit_embeddings_are_on_the_device_once():
    model, before = build(replace(SMALL, vocabulary=65536)), opencl.device_bytes()
    session = device_session(model)
    feeds = {past.name: np.zeros((1, 2, 0, 16), np.float32) for past in session.get_inputs()[2:]}
    logits = session.run(None, feeds | {"input_ids": np.array([[5]]), "attention_mask": np.array([[1]])})[0]
    assert opencl.device_bytes() - before - logits.nbytes < 1.05 * model.ByteSize()


@pytest.mark.slow
def test_the_example(tmp_path):
    model = decoder(SMALL)
    onnx.save(model, tmp_path / "model.onnx")
    config = {"decoder": {"num_key_value_heads": 2, "head_size": 16}, "eos_token_id": [-1]}
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": config}))
    vocabulary = {f"w{number}": number for number in range(SMALL.vocabulary)}
    special = ["<|im_start|>user", "<|im_end|>", "<|im_start|>assistant"]
    replacements = [{"type": "Replace", "pattern": {"String": text}, "content": " "} for text in special]
    tokenizer = {
        "version": "1.0",
        "normalizer": {"type": "Sequence", "normalizers": replacements},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    example = Path(__file__).parent.parent / "examples" / "text_generation.py"
    command = [sys.executable, example, tmp_path, " ".join(f"w{token}" for token in PROMPT), "--tokens", str(TOKENS)]
    answer, summary = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert answer.split() == [f"w{token}" for token in on_the_cpu(model).argmax(axis=1)]
    assert int(summary.split()[0]) > 0 and f"{TOKENS} tensors came back" in summary


@pytest.mark.release
def test_the_decoding_benchmark_checks_the_logits():
    command = [sys.executable, "-m", "scripts.benchmark.decoding", "--layers=1", "--measures=long,batch", "--kernels"]
    output = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[1]).stdout
    assert output.count(" error ") == 2 and "(logits)" in output
