"""onnx-ir has no map type, so a value that holds a map travels untyped, with its type in its metadata."""

from collections.abc import Iterator
from typing import Any

import onnx

_KEY = "onnxruntime-ep-opencl.type"


def hide_maps(model: onnx.ModelProto) -> onnx.ModelProto:
    for value in _values(model):
        if _holds_a_map(value.type):
            value.metadata_props.add(key=_KEY, value=value.type.SerializeToString().hex())
            value.ClearField("type")
    return model


def restore_maps(model: onnx.ModelProto) -> onnx.ModelProto:
    for value in _values(model):
        for entry in [entry for entry in value.metadata_props if entry.key == _KEY]:
            value.type.ParseFromString(bytes.fromhex(entry.value))
            value.metadata_props.remove(entry)
    return model


def _holds_a_map(kind: onnx.TypeProto) -> bool:
    while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, field).elem_type
    return field == "map_type"


def _values(model: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    graphs: list[Any] = [model.graph, *model.functions]
    for graph in graphs:
        graphs += [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
        yield from graph.value_info
        if isinstance(graph, onnx.GraphProto):
            yield from (*graph.input, *graph.output)
