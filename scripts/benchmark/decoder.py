"""A Llama-style decoder with seeded random weights, in the form that ONNX Runtime GenAI's model builder writes."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

BLOCK, EPSILON = 32, 1e-5
_POSITIONS = 8192
_PERIOD, _SHIFT = 1_048_573, 64 * 1237  # a prime, so that no two rows or weights are alike


@dataclass(frozen=True)
class Decoder:
    """The defaults are the sizes of SmolLM2-135M."""

    layers: int = 30
    heads: int = 9
    cache_heads: int = 3
    channels: int = 64
    inner: int = 1536
    vocabulary: int = 49152
    int4: bool = True
    half: bool = False
    """Whether activations, caches and unquantised weights are float16."""
    tied: bool = True
    last_logits: bool = False
    experts: int = 0
    chosen: int = 0
    """So many of the `experts` share the `inner` width for a token, so a dense model of these sizes reads as much."""

    @property
    def width(self) -> int:
        return self.heads * self.channels

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float16 if self.half else np.float32)


_LLAMA_1B = Decoder(16, 32, 8, 64, 8192, 128256, half=True, last_logits=True)
_LLAMA_8B = replace(_LLAMA_1B, layers=32, channels=128, inner=14336, tied=False)
MODELS = {
    "135m-4": Decoder(last_logits=True),
    "135m-32": Decoder(int4=False, last_logits=True),
    "1b-4": _LLAMA_1B,
    "1b-16": replace(_LLAMA_1B, int4=False),
    "8b-4": _LLAMA_8B,
    "8b-16": replace(_LLAMA_8B, int4=False),
    "moe-4": replace(_LLAMA_1B, experts=32, chosen=4),
    "moe-16": replace(_LLAMA_1B, int4=False, experts=32, chosen=4),
}


class _Graph:
    """Each large weight is a different window of a periodic random sequence, so gigabytes are written in a second."""

    def __init__(self, sizes: Decoder, is_external: bool) -> None:
        self.sizes, self.is_external = sizes, is_external
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.random = np.random.default_rng(0)
        low, high = self.random.integers(1, 16, (2, _PERIOD), np.uint8)
        self.periods = {
            "dense": (self.random.standard_normal(_PERIOD) / sizes.width**0.5).astype(sizes.dtype),
            "packed": low | high << 4,
            "scales": (self.random.uniform(0.1, 0.3, _PERIOD) / sizes.width**0.5).astype(sizes.dtype),
        }
        self.ends = dict.fromkeys(self.periods, 0)

    def weight(self, array: np.ndarray, name: str = "") -> str:
        self.weights.append(numpy_helper.from_array(array, name or f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def window(self, name: str, kind: str, *shape: int) -> str:
        period, start, name = self.periods[kind], len(self.weights) * _SHIFT, f"{name}.{kind}"
        if not self.is_external:
            return self.weight(np.resize(np.roll(period, -start), shape), name)
        self.ends[kind] = max(self.ends[kind], start + math.prod(shape))
        data_type = helper.np_dtype_to_tensor_dtype(period.dtype)
        tensor = TensorProto(name=name, dims=shape, data_type=data_type, data_location=TensorProto.EXTERNAL)
        place = {"location": kind, "offset": start * period.itemsize, "length": math.prod(shape) * period.itemsize}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self.weights.append(tensor)
        return name

    def add(self, operator: str, *inputs: str, outputs: list[str] | None = None, **attributes: Any) -> str:
        """Returns the first output."""
        domain, _, op_type = operator.rpartition(".")
        outputs = outputs or [f"value{len(self.nodes)}"]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, outputs[0], domain=domain, **attributes))
        return outputs[0]

    def matrix(self, name: str, depth: int, columns: int) -> list[str]:
        if not self.sizes.int4:
            return [self.window(name, "dense", depth, columns)]
        blocks = columns, depth // BLOCK
        return [self.window(name, "packed", *blocks, BLOCK // 2), self.window(name, "scales", *blocks)]

    def project(self, name: str, x: str, depth: int, columns: int, matrix: list[str] | None = None) -> str:
        matrix = matrix or self.matrix(name, depth, columns)
        if not self.sizes.int4:
            return self.add("MatMul", x, *matrix, outputs=[name])
        form = {"K": depth, "N": columns, "bits": 4, "block_size": BLOCK, "accuracy_level": 0 if self.sizes.half else 4}
        return self.add("com.microsoft.MatMulNBits", x, *matrix, outputs=[name], **form)

    def embed(self, matrix: list[str]) -> str:
        vocabulary = self.sizes.vocabulary
        if not self.sizes.tied:
            return self.add("Gather", self.window("embedding", "dense", vocabulary, self.sizes.width), "input_ids")
        if not self.sizes.int4:
            return self.add("Gather", self.add("Transpose", *matrix), "input_ids")
        table = self.add("Reshape", matrix[0], self.weight(np.array([vocabulary, -1])))
        return self.add("com.microsoft.GatherBlockQuantized", table, "input_ids", matrix[1], block_size=BLOCK)

    def normalise(self, name: str, stream: str, addend: str | None) -> tuple[str, str]:
        """The normalised sum, and the sum."""
        gain = self.weight(self.random.uniform(0.5, 1.5, self.sizes.width).astype(self.sizes.dtype), f"{name}.gain")
        if addend is None:
            return self.add("SimplifiedLayerNormalization", stream, gain, epsilon=EPSILON), stream
        operator, outputs = "com.microsoft.SkipSimplifiedLayerNormalization", [f"{name}.normed", "", "", f"{name}.sum"]
        return self.add(operator, stream, addend, gain, outputs=outputs, epsilon=EPSILON), outputs[3]

    def mixture(self, layer: int, x: str) -> str:
        sizes, inputs = self.sizes, []
        width, inner = sizes.width, sizes.inner // sizes.chosen
        scores = self.project(f"{layer}.router", x, width, sizes.experts)
        scores = self.add("Reshape", scores, self.weight(np.array([-1, sizes.experts])))
        for name, (rows, depth) in {
            f"{layer}.experts_up": (2 * inner, width),
            f"{layer}.experts_down": (width, inner),
        }.items():
            tables = {"packed": depth // 2, "scales": depth // BLOCK} if sizes.int4 else {"dense": depth}
            inputs += [*(self.window(name, kind, sizes.experts, rows, length) for kind, length in tables.items()), ""]
        form = {"k": sizes.chosen, "activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
        operator, quantisation = ("QMoE", {"block_size": BLOCK}) if sizes.int4 else ("MoE", {})
        outputs = [f"{layer}.experts"]
        return self.add(f"com.microsoft.{operator}", x, scores, *inputs, outputs=outputs, **form, **quantisation)

    def feed_forward(self, layer: int, x: str) -> str:
        width, inner = self.sizes.width, self.sizes.inner
        gate, up = (self.project(f"{layer}.{name}", x, width, inner) for name in ("gate", "up"))
        gated = self.add("Mul", self.add("Mul", gate, self.add("Sigmoid", gate)), up)
        return self.project(f"{layer}.down", gated, inner, width)


def build(sizes: Decoder) -> onnx.ModelProto:
    """With its weights inside."""
    return _model(_Graph(sizes, is_external=False))


def save(sizes: Decoder, folder: Path) -> Path:
    graph = _Graph(sizes, is_external=True)
    folder.mkdir()
    (folder / "model.onnx").write_bytes(_model(graph).SerializeToString())
    for kind, period in graph.periods.items():
        with (folder / kind).open("wb") as file:
            file.writelines(period.data for _ in range(0, graph.ends[kind], _PERIOD))
    return folder / "model.onnx"


def _model(graph: _Graph) -> onnx.ModelProto:
    sizes, width = graph.sizes, graph.sizes.width
    one = graph.weight(np.array([1]))
    last = graph.add("Sub", graph.add("ReduceSum", "attention_mask", one, keepdims=0), one)
    total = graph.add("Gather", graph.add("Shape", "attention_mask"), graph.weight(np.array(1)))
    lengths = [graph.add("Cast", value, to=TensorProto.INT32) for value in (last, total)]
    angles = np.outer(np.arange(_POSITIONS), 1e5 ** -np.linspace(0, 1, sizes.channels // 2, endpoint=False))
    tables = [graph.weight(function(angles).astype(sizes.dtype), function.__name__) for function in (np.cos, np.sin)]
    words = graph.matrix("logits", width, sizes.vocabulary)
    stream, addend = graph.embed(words), None
    caches = [[f"{layer}.key", f"{layer}.value"] for layer in range(sizes.layers)]
    for layer, pair in enumerate(caches):
        x, stream = graph.normalise(f"{layer}.qkv", stream, addend)
        attended = graph.add(
            "com.microsoft.GroupQueryAttention",
            *(graph.project(f"{layer}.qkv", x, width, width + 2 * sizes.cache_heads * sizes.channels), "", ""),
            *(f"past_key_values.{name}" for name in pair),
            *lengths,
            *tables,
            outputs=[f"{layer}.attended", *(f"present.{name}" for name in pair)],
            num_heads=sizes.heads,
            kv_num_heads=sizes.cache_heads,
            do_rotary=1,
        )
        x, stream = graph.normalise(f"{layer}.up", stream, graph.project(f"{layer}.out", attended, width, width))
        addend = graph.mixture(layer, x) if sizes.experts else graph.feed_forward(layer, x)
    x = graph.normalise("logits", stream, addend)[0]
    if sizes.last_logits:
        x = graph.add("Unsqueeze", graph.add("Gather", x, graph.weight(np.array(-1)), axis=1), one)
    graph.project("logits", x, width, sizes.vocabulary, words)
    element = helper.np_dtype_to_tensor_dtype(sizes.dtype)

    def declare_caches(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
        shape: list[Any] = ["batch", sizes.cache_heads, length, "channels"]
        return [helper.make_tensor_value_info(prefix + name, element, shape) for pair in caches for name in pair]

    inputs = [
        helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "tokens"]),
        helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch", "total"]),
        *declare_caches("past_key_values.", "past"),
    ]
    positions = 1 if sizes.last_logits else "tokens"
    logits = helper.make_tensor_value_info("logits", element, ["batch", positions, sizes.vocabulary])
    whole = helper.make_graph(
        graph.nodes, "decoder", inputs, [logits, *declare_caches("present.", "room")], graph.weights
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(whole, opset_imports=opsets, ir_version=10)
