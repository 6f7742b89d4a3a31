"""A case on disk: the model, the inputs of each call, and the CPU provider's outputs for them."""

import pickle
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from scripts.benchmark.quantised import FLOAT16, FORMATS, halve, quantise

type Feeds = dict[str, np.ndarray]
_ARCHITECTURES = """
    yolo-1x640 lraspp-1x512 segformer-1x512 esrgan-1x128 latent_decoder-1x32 denoiser-2x32 r2plus1d-1 whisper_encoder-1
    hifigan-1x200 deberta-2x256 resnext-4 densenet-4 swin-2 dinov2-1x518
""".split()  # noqa: SIM905
_HELD_OUT = """
    yolos-1x512 deeplab-1x384 swin2sr-1x64 videomae-1 wav2vec2-1x5 modernbert-1x1024 regnet-4 shufflenet-8
""".split()  # noqa: SIM905
"""Nothing is tuned to these, so that they show whether a gain carries over."""
GROUPS = {
    "architectures": _ARCHITECTURES,
    "held-out": _HELD_OUT,
    "architectures-float16": [name.replace("-", f"{FLOAT16}-") for name in _ARCHITECTURES],
    "held-out-float16": [name.replace("-", f"{FLOAT16}-") for name in _HELD_OUT],
    "main": ["resnet50-1", "resnet50-32", "mobilenet_v2-1", "minilm-1x128", "bert-8x128"],
    "carry-over": ["vit-3", "convnext-6", "efficientnet-12", "unet-2", "bert-5x384"],
    "kernels": ["product-4096", "vocoder-3x1", "vocoder-7x1", "vocoder-11x5"],
    "dynamic": [f"{name}-{size}" for size in ("1x16", "1x128", "32x256") for name in ("minilm", "minilm_dynamic")],
    "quantised": [f"resnet50{form}-{batch}" for batch in (1, 32) for form in ("", *FORMATS)],
    "published": [
        "piper",
        "kokoro",
        "kokoro_int8",
        "ocr_detector",
        "ocr_recogniser",
        "minilm_published",
        "minilm_int8",
    ],
}


@dataclass(frozen=True)
class Recording:
    calls: list[Feeds]
    expected: list[np.ndarray]
    tolerance: float = 0

    def error(self, call: int, output: np.ndarray) -> float:
        """Relative L2 distance from the CPU provider's output."""
        expected = self.expected[call]
        if output.shape != expected.shape:
            return float("inf")
        expected = expected.astype(np.float64)
        return float(np.sqrt(np.square(output - expected).sum() / np.square(expected).sum()))


@dataclass(frozen=True)
class Case:
    name: str
    folder: Path

    @property
    def model(self) -> Path:
        return self.folder / f"{self.name}.onnx"

    @property
    def is_published(self) -> bool:
        return self.name in GROUPS["published"]

    @property
    def quantisation(self) -> str:
        """The ending that asks for a quantised form of an architecture, as in `resnet50_qdq-32`."""
        return next((ending for ending in FORMATS if f"{ending}-" in self.name), "")

    @property
    def architecture(self) -> str:
        """Its name without an ending that asks for another form of the file."""
        return self.name.replace(self.quantisation, "").replace(FLOAT16, "")

    @property
    def recording(self) -> Path:
        return self.folder / f"{self.name}.pickle"

    def load(self) -> Recording:
        recording = pickle.loads(self.recording.read_bytes())
        # Copies lie in NumPy's own memory, as a caller's arrays do.
        return replace(recording, calls=[{name: a.copy() for name, a in call.items()} for call in recording.calls])

    def record(self, skeletons: Path | None, threads: int) -> None:
        import onnxruntime as ort

        tolerance = 0.0
        if self.is_published:
            from scripts.benchmark import published

            entry = published.MODELS[self.name]
            self.model.write_bytes(published.load(self.name, skeletons).SerializeToString())
            calls, tolerance = entry.calls(refilled=bool(skeletons)), entry.tolerance
        else:
            from scripts.benchmark import architectures

            inputs = architectures.export(self.architecture, self.model)
            calls = [{name: tensor.numpy() for name, tensor in inputs.items()}]
            if self.quantisation:
                quantise(self.model, self.model, self.quantisation, calls[0])
                tolerance = 0.1  # one value that rounds the other way changes many after it
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = ort.InferenceSession(self.model, options, providers=["CPUExecutionProvider"])
        expected = [session.run(None, feeds)[0] for feeds in calls]
        if FLOAT16 in self.name:  # every peer is judged by the float32 model's answers
            halve(self.model)
            tolerance = 2e-2
        partial = self.recording.with_suffix(".partial")
        partial.write_bytes(pickle.dumps(Recording(calls, expected, tolerance)))
        partial.replace(self.recording)
