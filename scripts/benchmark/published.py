"""Published models, fed a new input size on every call.

For a machine with no network, `python -m scripts.benchmark.published FOLDER` writes small skeletons of them: the
graphs with their large weights left out. `--skeletons FOLDER` refills those with random values of the same scale.
"""

import gzip
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from scripts.benchmark.cases import Feeds

_LARGEST_KEPT = 20_000


def _piper_feeds(random: np.random.Generator, call: int) -> Feeds:
    length = 120 + 7 * call
    return {
        "input": random.integers(3, 120, (1, length)),
        "input_lengths": np.array([length]),
        "scales": np.array([0, 1, 0], np.float32),  # no noise, so that outputs can be compared
    }


def _kokoro_feeds(random: np.random.Generator, call: int) -> Feeds:
    return {
        "input_ids": np.pad(random.integers(43, 120, (1, 40 + 2 * call)), [(0, 0), (1, 1)]),
        "style": random.normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }


def page(height: int, width: int) -> np.ndarray:
    """Lines of marks, which the detector takes for text."""
    noise = np.random.default_rng([height, width]).standard_normal((1, 1, height // 2, width // 2))
    marks = (noise > 0.3) & (np.arange(height // 2) % 16 < 7)[:, None]
    return np.where(marks, -1, 1).astype(np.float32).repeat(3, axis=1).repeat(2, axis=2).repeat(2, axis=3)


def _page_feeds(random: np.random.Generator, call: int) -> Feeds:
    return {"x": page(736 + 32 * (call % 5), 736 + 32 * (call // 5))}


def _line_feeds(random: np.random.Generator, call: int) -> Feeds:
    return {"x": random.uniform(-1, 1, (6, 3, 48, 320 + 16 * call)).astype(np.float32)}


def _sentence_feeds(random: np.random.Generator, call: int) -> Feeds:
    ids = random.integers(1000, 30000, (8, 64 + 5 * call))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


@dataclass(frozen=True)
class Published:
    source: str
    """A Hugging Face repository, or an installed package."""
    file: str
    feeds: Callable[[np.random.Generator, int], Feeds]
    tolerance: float = 0
    """Set where the CPU provider differs from itself by more than rounding."""
    checked_value: str = ""
    """Compared in place of the output, if that turns on the sign of rounding noise. The whole model is still timed."""
    sizes: int = 20
    """Timed, after one more to warm up. The session has seen none of them."""
    small: bool = False
    """Its skeleton keeps every weight, rounded."""
    refilled_feeds: Feeds = field(default_factory=dict)
    """Random weights predict other durations; these inputs bring the audio back to its real length."""
    refilled_weights: Feeds = field(default_factory=dict)
    """Random weights predict silence, whose normalisation only magnifies rounding; these give the voice a pitch."""

    def path(self) -> Path:
        if "/" not in self.source:
            return Path(str(metadata.distribution(self.source).locate_file(self.file)))
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.source, self.file))

    def calls(self, refilled: bool) -> list[Feeds]:
        random = np.random.default_rng(0)
        return [self.feeds(random, call) | (self.refilled_feeds if refilled else {}) for call in range(1 + self.sizes)]


_KOKORO, _MINILM = "onnx-community/Kokoro-82M-v1.0-ONNX", "Xenova/all-MiniLM-L6-v2"
MODELS = {
    "piper": Published(
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        _piper_feeds,
        refilled_feeds={"scales": np.array([0, 0.6, 0], np.float32)},
    ),
    "kokoro": Published(
        _KOKORO,
        "onnx/model.onnx",
        _kokoro_feeds,
        sizes=8,
        checked_value="/decoder/decoder/Concat_4_output_0",
        refilled_feeds={"speed": np.array([8], np.float32)},
        refilled_weights={"encoder.predictor.F0_proj.bias": np.array([150], np.float32)},
    ),
    "ocr_detector": Published("rapidocr", "rapidocr/models/PP-OCRv6_det_small.onnx", _page_feeds, small=True),
    "ocr_recogniser": Published("rapidocr", "rapidocr/models/PP-OCRv6_rec_small.onnx", _line_feeds, small=True),
    "minilm_published": Published(_MINILM, "onnx/model.onnx", _sentence_feeds),
    "minilm_int8": Published(_MINILM, "onnx/model_quantized.onnx", _sentence_feeds, tolerance=0.2),
}
MODELS["kokoro_int8"] = replace(
    MODELS["kokoro"],
    file="onnx/model_quantized.onnx",
    tolerance=0.2,
    sizes=3,
    refilled_feeds={"speed": np.array([7.45], np.float32)},  # no duration is then near a tie that noise could tip
)


def _typical_deviation(values: np.ndarray) -> float:
    """Smaller than the standard deviation, which in random weights makes a vocoder overflow."""
    return float(np.median(np.abs(values - values.mean())))


def write_skeleton(name: str, folder: Path) -> None:
    model = onnx.load(MODELS[name].path())
    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor)
        if values.size <= _LARGEST_KEPT or values.dtype not in (np.float32, np.int8, np.uint8):
            continue
        if MODELS[name].small:
            tensor.CopyFrom(
                numpy_helper.from_array((values.view(np.uint32) & 0xFFFF0000).view(np.float32), tensor.name)
            )
        else:
            spread = [float(measure(values)) for measure in (np.mean, _typical_deviation, np.min, np.max)]
            tensor.CopyFrom(onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type))
            tensor.doc_string = json.dumps({"spread": spread})
    (folder / f"{name}.onnx.gz").write_bytes(gzip.compress(model.SerializeToString()))


def refill(name: str, folder: Path) -> onnx.ModelProto:
    model = onnx.load_from_string(gzip.decompress((folder / f"{name}.onnx.gz").read_bytes()))
    random = np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if tensor.doc_string.startswith('{"spread"'):
            mean, deviation, lowest, highest = json.loads(tensor.doc_string)["spread"]
            values = (mean + deviation * random.standard_normal(tuple(tensor.dims), np.float32)).clip(lowest, highest)
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            tensor.raw_data = (values if dtype == np.float32 else values.round()).astype(dtype).tobytes()
        elif tensor.name in MODELS[name].refilled_weights:
            tensor.CopyFrom(numpy_helper.from_array(MODELS[name].refilled_weights[tensor.name], tensor.name))
    return model


def load(name: str, skeletons: Path | None) -> onnx.ModelProto:
    entry = MODELS[name]
    model = refill(name, skeletons) if skeletons else onnx.load(entry.path())
    if entry.checked_value:
        model.graph.output.insert(0, onnx.helper.make_empty_tensor_value_info(entry.checked_value))
    return model


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir(parents=True, exist_ok=True)
    for model_name in MODELS:
        write_skeleton(model_name, target)
