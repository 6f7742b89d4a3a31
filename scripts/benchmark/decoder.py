"""A Llama-style decoder with seeded random weights, in the form that ONNX Runtime GenAI's model builder writes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_BLOCK, _POSITIONS = 32, 8192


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


class _Graph:
    def __init__(self, int4: bool) -> None:
        self.int4 = int4
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.random = np.random.default_rng(0)

    def weight(self, array: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(array, f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def add(self, operator: str, *inputs: str, outputs: list[str] | None = None, **attributes: Any) -> str:
        """Returns the first output."""
        domain, _, op_type = operator.rpartition(".")
        outputs = outputs or [f"value{len(self.nodes)}"]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, domain=domain, **attributes))
        return outputs[0]

    def matrix(self, depth: int, columns: int) -> list[str]:
        if not self.int4:
            return [self.weight(self.random.standard_normal((depth, columns), np.float32) / depth**0.5)]
        low, high = self.random.integers(1, 16, (2, columns, depth // _BLOCK, _BLOCK // 2), np.uint8)
        scales = self.random.uniform(0.1, 0.3, (columns, depth // _BLOCK)) / depth**0.5
        return [self.weight(low | high << 4), self.weight(scales.astype(np.float32))]

    def project(self, x: str, depth: int, columns: int, matrix: list[str] | None = None, **naming: Any) -> str:
        matrix = matrix or self.matrix(depth, columns)
        if not self.int4:
            return self.add("MatMul", x, *matrix, **naming)
        form = {"K": depth, "N": columns, "bits": 4, "block_size": _BLOCK, "accuracy_level": 4}
        return self.add("com.microsoft.MatMulNBits", x, *matrix, **naming, **form)

    def embed(self, matrix: list[str], vocabulary: int) -> str:
        if not self.int4:
            return self.add("Gather", self.add("Transpose", *matrix), "input_ids")
        table = self.add("Reshape", matrix[0], self.weight(np.array([vocabulary, -1])))
        return self.add("com.microsoft.GatherBlockQuantized", table, "input_ids", matrix[1], block_size=_BLOCK)

    def normalise(self, stream: str, addend: str | None, width: int) -> tuple[str, str]:
        """The normalised sum, and the sum."""
        gain = self.weight(self.random.uniform(0.5, 1.5, width).astype(np.float32))
        if addend is None:
            return self.add("SimplifiedLayerNormalization", stream, gain, epsilon=1e-5), stream
        outputs = [f"normalised_{addend}", "", "", f"with_{addend}"]
        self.add("com.microsoft.SkipSimplifiedLayerNormalization", stream, addend, gain, outputs=outputs, epsilon=1e-5)
        return outputs[0], outputs[3]


def build(sizes: Decoder) -> onnx.ModelProto:
    graph, width = _Graph(sizes.int4), sizes.heads * sizes.channels
    one = graph.weight(np.array([1]))
    last = graph.add("Sub", graph.add("ReduceSum", "attention_mask", one, keepdims=0), one)
    total = graph.add("Gather", graph.add("Shape", "attention_mask"), graph.weight(np.array(1)))
    lengths = [graph.add("Cast", value, to=TensorProto.INT32) for value in (last, total)]
    angles = np.outer(np.arange(_POSITIONS), 1e5 ** -np.linspace(0, 1, sizes.channels // 2, endpoint=False))
    tables = [graph.weight(function(angles).astype(np.float32)) for function in (np.cos, np.sin)]
    words = graph.matrix(width, sizes.vocabulary)
    stream, addend = graph.embed(words, sizes.vocabulary), None
    caches = [[f"{layer}.key", f"{layer}.value"] for layer in range(sizes.layers)]
    for pair in caches:
        x, stream = graph.normalise(stream, addend, width)
        attended = graph.add(
            "com.microsoft.GroupQueryAttention",
            *(graph.project(x, width, width + 2 * sizes.cache_heads * sizes.channels), "", ""),
            *(f"past_key_values.{name}" for name in pair),
            *lengths,
            *tables,
            outputs=[f"attended_{x}", *(f"present.{name}" for name in pair)],
            num_heads=sizes.heads,
            kv_num_heads=sizes.cache_heads,
            do_rotary=1,
        )
        x, stream = graph.normalise(stream, graph.project(attended, width, width), width)
        gate, up = (graph.project(x, width, sizes.inner) for _ in range(2))
        gated = graph.add("Mul", graph.add("Mul", gate, graph.add("Sigmoid", gate)), up)
        addend = graph.project(gated, sizes.inner, width)
    graph.project(graph.normalise(stream, addend, width)[0], width, sizes.vocabulary, words, outputs=["logits"])

    def declare_caches(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
        shape: list[Any] = ["batch", sizes.cache_heads, length, "channels"]
        return [helper.make_tensor_value_info(prefix + name, TensorProto.FLOAT, shape) for p in caches for name in p]

    inputs = [
        helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "tokens"]),
        helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch", "total"]),
        *declare_caches("past_key_values.", "past"),
    ]
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", "tokens", sizes.vocabulary])
    whole = helper.make_graph(
        graph.nodes, "decoder", inputs, [logits, *declare_caches("present.", "room")], graph.weights
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(whole, opset_imports=opsets, ir_version=10)
