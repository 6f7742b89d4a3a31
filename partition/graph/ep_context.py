"""The converted-model format: a carved subgraph stored in one EPContext node.

The node's inputs are the subgraph's inputs and then its weights, which stay ordinary initializers of the model.
`ep_cache_context` is the subgraph as a base64 ONNX model, and `notes` is JSON with the format and the precision.
"""

import base64
import json
from collections.abc import Iterable
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxruntime_ep_opencl.partition.graph.extract import is_constant, values_read, weights
from onnxruntime_ep_opencl.partition.graph.model_file import ModelFileError, stored_tensors

FORMAT_VERSION = 1
DOMAIN, OP_TYPE, SOURCE = "com.microsoft", "EPContext", "OpenCLExecutionProvider"
PRECISIONS = ("fp32", "tf32", "fp16")


@dataclass
class Part:
    """A subgraph as a model of its own, with the names that its inputs and outputs have in the graph around it."""

    model: ir.Model
    input_names: list[str]
    output_names: list[str]
    precision: str | None = None
    """What the subgraph was converted for."""
    rounded_weights: int = 0
    """How many of its weights were stored as float16 in place of float32."""
    outer_names: dict[ir.Value, str] = field(default_factory=dict)
    """The name that each initializer of the model's main graph has in the graph around it."""

    @classmethod
    def of(cls, model: ir.Model) -> "Part":
        outer_names = {value: name for name, value in model.graph.initializers.items()}
        return cls(model, names(model.graph.inputs), names(model.graph.outputs), outer_names=outer_names)

    def make_input(self, weight: ir.Value) -> None:
        del self.model.graph.initializers[weight.name or ""]
        weight.const_value = None
        self.model.graph.inputs.append(weight)
        self.input_names.append(self.outer_names.pop(weight))


def names(values: Iterable[ir.Value | None]) -> list[str]:
    return [(value.name or "") if value is not None else "" for value in values]


def is_context_node(node: ir.Node) -> bool:
    """Other providers write EPContext nodes too."""
    return (node.domain, node.op_type) == (DOMAIN, OP_TYPE) and _text(node, "source") == SOURCE


def pack(model: ir.Model, precision: str) -> tuple[list[str], dict[str, str | int]]:
    """The input names and the attributes of the node that stands for `model`."""
    stored = model.clone()
    for value in list(stored.graph.initializers.values()):
        del stored.graph.initializers[value.name or ""]
        value.const_value = None
        stored.graph.inputs.append(value)
    for value in weights(stored):  # those inside an If or a Loop cannot be the node's inputs
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = ir.external_data.convert_tensors_from_external([value.const_value])[0]
    attributes: dict[str, str | int] = {
        "source": SOURCE,
        "embed_mode": 1,
        "main_context": 1,
        "notes": json.dumps({"format": FORMAT_VERSION, "precision": precision}),
        "ep_cache_context": base64.b64encode(ir.to_proto(stored).SerializeToString()).decode(),
    }
    return names(stored.graph.inputs), attributes


def read_subgraph(node: ir.Node) -> tuple[ir.Model, str]:
    """The stored subgraph, with an input for each of the node's, and its precision."""
    try:
        notes = json.loads(_text(node, "notes"))
        version, precision = notes["format"], notes.get("precision")
        if version > FORMAT_VERSION:
            raise ModelFileError(
                f"the model was converted to format {version}, and this release reads up to {FORMAT_VERSION}; "
                "upgrade onnxruntime-ep-opencl"
            )
        proto = onnx.ModelProto.FromString(base64.b64decode(_text(node, "ep_cache_context"), validate=True))
        model = ir.from_proto(proto)
    except ModelFileError:
        raise
    except (ValueError, TypeError, KeyError, DecodeError, ir.serde.SerdeError) as error:
        raise _damaged(node, "it cannot be decoded") from error
    if precision not in PRECISIONS:
        raise _damaged(node, "its precision is unknown")
    if any(isinstance(tensor, ir.ExternalTensor) for tensor in stored_tensors(model)):
        raise _damaged(node, "it refers to a file")
    _check_signature(node, model.graph)
    return model, precision


def unpack(node: ir.Node) -> Part:
    """The stored subgraph, with the node's constant inputs as its initializers."""
    model, precision = read_subgraph(node)
    if any(value is None or value.dtype is None for value in (*node.inputs, *node.outputs)):
        raise _damaged(node, "one of its values is not a tensor")
    part = Part(model, [], names(node.outputs), precision)
    inner_inputs = list(model.graph.inputs)
    model.graph.inputs.clear()
    for inner, outer in zip(inner_inputs, node.inputs, strict=True):
        if outer is not None and outer.const_value is not None and is_constant(outer):
            part.rounded_weights += is_rounded(inner, outer)
            inner.const_value = Widened(outer.const_value) if is_rounded(inner, outer) else outer.const_value
            inner.shape = ir.Shape(inner.const_value.shape.numpy())
            model.graph.initializers[inner.name or ""] = inner
            part.outer_names[inner] = outer.name or ""
        else:
            model.graph.inputs.append(inner)
            part.input_names += names([outer])
    return part


def is_rounded(inner: ir.Value, outer: ir.Value) -> bool:
    return is_constant(outer) and (inner.dtype, outer.dtype) == (ir.DataType.FLOAT, ir.DataType.FLOAT16)


class Widened(ir.LazyTensor):
    """A float16 tensor, read as float32."""

    def __init__(self, narrow: ir.TensorProtocol) -> None:
        shape = ir.Shape(narrow.shape.numpy())
        super().__init__(
            lambda: ir.Tensor(narrow.numpy().astype("float32")), ir.DataType.FLOAT, shape, name=narrow.name
        )
        self.narrow = narrow


def _check_signature(node: ir.Node, graph: ir.Graph) -> None:
    """The inner types decide how many bytes are read and written in the node's tensors, so they must agree."""
    if (len(graph.inputs), len(graph.outputs)) != (len(node.inputs), len(node.outputs)):
        raise _damaged(node, "its inputs and outputs are not those of its subgraph")
    for inner, outer in zip((*graph.inputs, *graph.outputs), (*node.inputs, *node.outputs), strict=True):
        if outer is None or inner.dtype is None or not (outer.dtype in (inner.dtype, None) or is_rounded(inner, outer)):
            raise _damaged(node, f"the type of {inner.name!r} is not the one in its subgraph")
    known = {*graph.inputs, *graph.initializers.values()}
    for inner_node in graph:
        if not known.issuperset(values_read(inner_node)):
            raise _damaged(node, "its subgraph reads a value that nothing has computed")
        known.update(inner_node.outputs)
    if not known.issuperset(graph.outputs):
        raise _damaged(node, "its subgraph does not compute all its outputs")


def _text(node: ir.Node, name: str) -> str:
    attribute = node.attributes.get(name)
    return attribute.value if attribute is not None and isinstance(attribute.value, str) else ""


def _damaged(node: ir.Node, cause: str) -> ModelFileError:
    return ModelFileError(f"the converted node {node.name!r} is damaged: {cause}; convert the original model again")
