"""onnx-ir has no map type, so a type that holds one travels as an opaque type whose name is its protobuf."""

from collections.abc import Iterator
from typing import Any

import onnx

_DOMAIN = "onnxruntime-ep-opencl.map"


def hide_maps(model: onnx.ModelProto) -> onnx.ModelProto:
    for kind in _innermost_types(model):
        if kind.HasField("map_type"):
            kind.opaque_type.name = kind.map_type.SerializeToString().hex()
            kind.opaque_type.domain = _DOMAIN
    return model


def restore_maps(model: onnx.ModelProto) -> onnx.ModelProto:
    for kind in _innermost_types(model):
        if kind.opaque_type.domain == _DOMAIN:
            kind.map_type.CopyFrom(onnx.TypeProto.Map.FromString(bytes.fromhex(kind.opaque_type.name)))
    return model


def _innermost_types(model: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    graphs: list[Any] = [model.graph, *model.functions]
    for graph in graphs:
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        graphs += [attribute.g for attribute in attributes if attribute.HasField("g")]
        ports = (*graph.input, *graph.output) if isinstance(graph, onnx.GraphProto) else ()
        for kind in (*(info.type for info in (*ports, *graph.value_info)), *(attribute.tp for attribute in attributes)):
            while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
                kind = getattr(kind, field).elem_type
            yield kind
