"""Tokens a second of a decoder, with its key-value cache extended in place in each provider's own memory.

Every peer is fed the same tokens, and its logits are compared with the CPU provider's.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from scripts.benchmark.decoder import Decoder, build

_TOLERANCES = {True: 0.1, False: 1e-4}  # by int4, for which the CPU provider rounds activations to 8 bits
_ROUNDS = 3


def _open(peer: str, model: Path) -> tuple[Any, Callable[[np.ndarray], Any]]:
    """A session, and what copies an array into its provider's memory."""
    import onnxruntime as ort

    if peer == "cpu":
        return ort.InferenceSession(model, providers=["CPUExecutionProvider"]), ort.OrtValue.ortvalue_from_numpy
    if peer == "webgpu":
        from scripts.benchmark.peers import webgpu_session

        session, device = webgpu_session(model)
        memory = device.memory_info(ort.OrtDeviceMemoryType.DEFAULT)

        def upload(array: np.ndarray) -> ort.OrtValue:
            value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype, memory_info=memory)
            ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(array)], [value])
            return value

        return session, upload
    import onnxruntime_ep_opencl as opencl

    options = opencl.session_options(device_tensors=True, on_error="raise")
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return ort.InferenceSession(model, options), opencl.to_device


def _measure(peer: str, model: Path, sizes: Decoder, prompt: int, tokens: int) -> dict[str, Any]:
    import onnxruntime_ep_opencl as opencl

    start = time.perf_counter()
    session, upload = _open(peer, model)
    binding = session.io_binding()
    binding.bind_output("logits")
    caches = {}
    for present in (output.name for output in session.get_outputs()[1:]):
        caches[present] = upload(np.zeros((1, sizes.cache_heads, prompt + tokens, sizes.channels), np.float32))
        binding.bind_ortvalue_input(present.replace("present", "past_key_values"), caches[present])
        binding.bind_ortvalue_output(present, caches[present])
    text = np.random.default_rng(0).integers(sizes.vocabulary, size=(1, prompt + tokens))

    def step(first: int, end: int) -> tuple[np.ndarray, float]:
        before = time.perf_counter()
        binding.bind_cpu_input("input_ids", text[:, first:end])
        binding.bind_cpu_input("attention_mask", np.ones((1, end), np.int64))
        binding.bind_output("logits")
        session.run_with_iobinding(binding)
        logits = binding.get_outputs_as_ortvaluevector()[0].numpy()[0, -1].copy()
        return logits, time.perf_counter() - before

    step(0, prompt)
    first_result, prompts = time.perf_counter() - start, []
    for _ in range(_ROUNDS):  # the last round counts
        prompts.append(step(0, prompt)[1])
        with opencl.trace() as counters:
            steps = [step(position, position + 1) for position in range(prompt, prompt + tokens)]
    result = {
        "tokens_per_s": tokens / sum(seconds for _, seconds in steps),
        "token_ms": 1000 * statistics.median(seconds for _, seconds in steps),
        "prompt_ms": 1000 * statistics.median(prompts),
        "first_result_s": first_result,
        "logits": np.stack([logits for logits, _ in steps]),
    }
    if peer == "opencl":
        assert counters.dispatches > 0 and counters.downloads == tokens and not counters.fallbacks
        result |= {"launches_per_token": counters.dispatches / tokens, "device_bytes": counters.peak_device_bytes}
    return result


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.benchmark.decoding", description=__doc__)
    parser.add_argument("--peers", default="opencl", help="opencl and webgpu; the CPU provider always runs")
    parser.add_argument("--float32", action="store_true", help="weights of float32, not of 4 bits")
    parser.add_argument("--prompt", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    sizes, logits, succeeded = Decoder(int4=not arguments.float32), {}, True
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "decoder.onnx")
        onnx.save(build(sizes), model)
        print(json.dumps({"file_bytes": model.stat().st_size, "cores": os.cpu_count()}))
        for peer in dict.fromkeys(["cpu", *arguments.peers.split(",")]):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                outcome = process.submit(_measure, peer, model, sizes, arguments.prompt, arguments.tokens)
            if outcome.exception():
                result = {"failure": str(outcome.exception())[-400:]}
            else:
                result = outcome.result()
                logits[peer] = result.pop("logits")
                error = float(np.linalg.norm(logits[peer] - logits["cpu"]) / np.linalg.norm(logits["cpu"]))
                result |= {"error": error, "correct": error <= _TOLERANCES[sizes.int4]}
            print(json.dumps({"peer": peer, **result}), flush=True)
            succeeded &= peer != "opencl" or bool(result.get("correct"))
    raise SystemExit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
