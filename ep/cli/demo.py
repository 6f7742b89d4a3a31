"""`ort-opencl demo`: sentence embeddings with MiniLM."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from onnxruntime_ep_opencl.api.sample_inputs import Feeds
from onnxruntime_ep_opencl.cli.bench import time_runs
from onnxruntime_ep_opencl.cli.errors import CommandError
from onnxruntime_ep_opencl.cli.output import counted, say, show_table
from onnxruntime_ep_opencl.cli.workload import Workload, require_launches
from onnxruntime_ep_opencl.common import tracing
from onnxruntime_ep_opencl.common.compare import distance
from onnxruntime_ep_opencl.common.messages import one_line

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat is asleep on the sofa.",
    "A kitten naps on the couch.",
    "Shares fell after the bank raised interest rates.",
    "Higher borrowing costs pushed the stock market down.",
]
MAX_SENTENCES = 16


def _fetch(sentences: list[str]) -> tuple[Path, Feeds]:
    try:
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer
    except ImportError:
        raise CommandError("the demo needs two more packages: pip install huggingface_hub tokenizers") from None
    try:
        model, vocabulary = (hf_hub_download(REPOSITORY, name) for name in ("onnx/model.onnx", "tokenizer.json"))
    except Exception as error:
        raise CommandError(f"cannot download {REPOSITORY} from huggingface.co: {one_line(error)}") from None
    tokenizer: Any = Tokenizer.from_file(vocabulary)
    if hasattr(tokenizer, "compile"):  # from version 1, which transformers does not allow beside it
        tokenizer = tokenizer.compile()
    encodings = tokenizer.encode_batch([*sentences])
    longest = max(sum(encoding.attention_mask) for encoding in encodings)  # the file pads to 128
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feeds = {
        name: np.array([getattr(e, field)[:longest] for e in encodings], np.int64) for name, field in fields.items()
    }
    return Path(model), feeds


def _similarities(tokens: np.ndarray, mask: np.ndarray) -> np.ndarray:
    embeddings = (tokens * mask[..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    return embeddings @ embeddings.T


def run_demo(sentences: list[str] | None, **provider_options: str | None) -> None:
    sentences = sentences or SENTENCES
    if not 2 <= len(sentences) <= MAX_SENTENCES:
        raise CommandError(f"give 2 to {MAX_SENTENCES} sentences, each in quotes")
    path, feeds = _fetch(sentences)
    workload = Workload(path, [], None, provider_options)
    say(f"Embedding {len(sentences)} sentences with {REPOSITORY} on {workload.device.info.name}")

    options = workload.device_options()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    start = time.perf_counter()
    with tracing.trace() as first:
        session = ort.InferenceSession(path, options, enable_fallback=False)
        tokens = session.run(None, feeds)[0]
    first_seconds = time.perf_counter() - start
    require_launches(first.dispatches)
    device_ms = time_runs(partial(session.run, None, feeds), 0.5)["median_ms"]
    reference = workload.cpu_session()
    difference = distance(tokens, reference.run(None, feeds)[0])
    cpu_ms = time_runs(partial(reference.run, None, feeds), 0.5)["median_ms"]

    scores = _similarities(tokens, feeds["attention_mask"])
    rows = [[row + 1, text, *(f"{score:.2f}" for score in scores[row])] for row, text in enumerate(sentences)]
    show_table([">", "Similarity", *(f">{row + 1}" for row in range(len(sentences)))], rows)
    say(f"Difference from the CPU provider: {difference:.1e} (relative L2)")
    say(f"OpenCL provider: {device_ms:.2f} ms a run, with every node on the device")
    say(f"CPU provider:    {cpu_ms:.2f} ms a run")
    say(f"The first result took {first_seconds:.1f} s and {counted(first.compilations, 'build')}; builds are cached.")
