"""Reads ONNX Runtime's graph into onnx-ir. Weights are views of its memory, valid until the callback returns."""

import os
from collections import ChainMap
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.plugin.abi import (
    EP_NAME,
    OrtError,
    api,
    decode,
    decode_path,
    fetch,
    fetch_list,
    fetch_text,
    ffi,
)
from onnxruntime_ep_opencl.plugin.defaults import DEFAULT_KEY, read_default
from onnxruntime_ep_opencl.plugin.values import view_tensor, view_weight

_TENSOR_TYPE = 1
_INT, _INTS, _FLOAT, _FLOATS, _STRING, _STRINGS, _GRAPH, _TENSOR = range(1, 9)
_CARVED_INSIDE = "some nodes inside it stay on the CPU; the others run on the device as subgraphs of their own"
type Scope = ChainMap[str, ir.Value]


class GraphReader:
    """Reads one graph with its nested ones. What it takes from enclosing graphs becomes inputs and initializers."""

    def __init__(self, graph: int, only_node: int | None = None) -> None:
        """With `only_node`, the model has just that node, and `graph` gives the versions of its operators."""
        self.handles: dict[ir.Node, int] = {}
        self.refused: dict[ir.Node, str] = {}
        """Nodes that this provider must leave alone, whatever their operator."""
        path = decode_path(fetch(api.Graph_GetModelPath, graph))
        self._folder = path and os.path.dirname(os.path.abspath(path))
        self._opsets = _read_opsets(graph)
        self._outer: dict[str, ir.Value] = {}
        if only_node is None:
            root = self._read_graph(graph, ChainMap(self._outer))
        else:
            node = self._read_node(only_node, ChainMap({}, self._outer))
            root = ir.Graph([], [], nodes=[node], opset_imports=dict(self._opsets))
        for value in self._outer.values():
            if value.const_value is None:
                root.inputs.append(value)
            else:
                root.register_initializer(value)
        self.model = ir.Model(root, ir_version=fetch(api.Graph_GetOnnxIRVersion, graph, c_type="int64_t *"))

    def _read_graph(self, graph: int, enclosing: Scope) -> ir.Graph:
        scope = enclosing.new_child()
        inputs = [self._define(info, scope) for info in fetch_list(api.Graph_GetNumInputs, api.Graph_GetInputs, graph)]
        for info in fetch_list(api.Graph_GetNumInitializers, api.Graph_GetInitializers, graph):
            if _name_of(info) not in scope.maps[0]:
                self._define(info, scope)
        initializers = [value for value in scope.maps[0].values() if value.const_value is not None]
        inputs = [value for value in inputs if value.const_value is None]  # old models list their weights as inputs
        nodes = [self._read_node(node, scope) for node in fetch_list(api.Graph_GetNumNodes, api.Graph_GetNodes, graph)]
        outputs = []
        for info in fetch_list(api.Graph_GetNumOutputs, api.Graph_GetOutputs, graph):
            value = self._look_up(info, scope)
            if _name_of(info) not in scope.maps[0] and enclosing.maps[0] is not self._outer:
                nodes.append(ir.node("Identity", [value]))  # a value can be the output of its own graph only
                copy = nodes[-1].outputs[0]
                copy.name, copy.type, copy.shape = f"{value.name}/{graph:x}/{len(nodes)}", value.type, value.shape
                value = copy
            outputs.append(value)
        return ir.Graph(
            inputs, outputs, nodes=nodes, initializers=initializers, opset_imports=dict(self._opsets), name="graph"
        )

    def _define(self, info: int, scope: Scope) -> ir.Value:
        value = scope[_name_of(info)] = _read_value(info, self._folder)
        return value

    def _look_up(self, info: int, scope: Scope) -> ir.Value:
        name = _name_of(info)
        if name not in scope:
            self._outer[name] = _read_value(info, self._folder)
        return scope[name]

    def _read_node(self, handle: int, scope: Scope) -> ir.Node:
        input_infos = fetch_list(api.Node_GetNumInputs, api.Node_GetInputs, handle)
        inputs = [self._look_up(info, scope) if info else None for info in input_infos]
        attributes = [ir.AttrGraph(name, self._read_graph(body, scope)) for name, body in _subgraphs(handle)]
        refusal = None
        if provider := fetch_text(api.Node_GetEpName, handle):
            refusal = _CARVED_INSIDE if provider == EP_NAME else f"it is already assigned to {provider}"
        try:
            attributes += _read_attributes(handle)
        except OrtError as error:
            refusal = f"an attribute cannot be read: {error}"
        output_infos = fetch_list(api.Node_GetNumOutputs, api.Node_GetOutputs, handle)
        node = ir.Node(
            fetch_text(api.Node_GetDomain, handle),
            fetch_text(api.Node_GetOperatorType, handle),
            inputs,
            attributes,
            outputs=[self._define(info, scope) if info else ir.Value(name="") for info in output_infos],
            name=fetch_text(api.Node_GetName, handle),
        )
        self.handles[node] = handle
        if refusal:
            self.refused[node] = refusal
        return node


def input_names(node: int) -> list[str]:
    return [_name_of(info) for info in fetch_list(api.Node_GetNumInputs, api.Node_GetInputs, node)]


def output_names(node: int) -> list[str]:
    return [_name_of(info) for info in fetch_list(api.Node_GetNumOutputs, api.Node_GetOutputs, node)]


def _name_of(info: int) -> str:
    return fetch_text(api.GetValueInfoName, info) if info else ""


def _read_opsets(graph: int) -> dict[str, int]:
    count = fetch(api.Graph_GetNumOperatorSets, graph)
    domains, versions = ffi.new("char *[]", count), ffi.new("int64_t[]", count)
    api.Graph_GetOperatorSets(graph, domains, versions, count)
    return {decode(domain): version for domain, version in zip(domains, versions, strict=True)}


def _subgraphs(node: int) -> list[tuple[str, int]]:
    count = fetch(api.Node_GetNumSubgraphs, node)
    if not count:
        return []
    graphs, names = ffi.new("uintptr_t[]", count), ffi.new("char *[]", count)
    api.Node_GetSubgraphs(node, graphs, count, names)
    return sorted((decode(name), graph) for name, graph in zip(names, graphs, strict=True))


def _read_value(info: int, folder: str) -> ir.Value:
    """Anything but a tensor is left without a type, which keeps its nodes on the CPU."""
    value = ir.Value(name=_name_of(info))
    if fetch(api.ValueInfo_IsConstantInitializer, info, c_type="_Bool *"):
        tensor = view_weight(info, folder)
        if tensor is not None:
            tensor.name = value.name
            value.const_value, value.dtype, value.shape = tensor, tensor.dtype, tensor.shape
        return value
    try:
        type_info = fetch(api.GetValueInfoTypeInfo, info)
    except OrtError:  # ONNX Runtime could not infer a type
        return value
    if type_info and fetch(api.GetOnnxTypeFromTypeInfo, type_info, c_type="int *") == _TENSOR_TYPE:
        tensor_info = fetch(api.CastTypeInfoToTensorInfo, type_info)
        value.dtype = ir.DataType(fetch(api.GetTensorElementType, tensor_info, c_type="int *"))
        value.shape = _read_shape(tensor_info)
        if default := read_default(info, value.name, folder):
            value.meta[DEFAULT_KEY] = default
    return value


def _read_shape(tensor_info: int) -> ir.Shape | None:
    if not api.TensorTypeAndShape_HasShape(tensor_info):
        return None
    sizes = fetch_list(api.GetDimensionsCount, api.GetDimensions, tensor_info, "int64_t[]")
    if all(size >= 0 for size in sizes):
        return ir.Shape(sizes)
    names = fetch_list(api.GetDimensionsCount, api.GetSymbolicDimensions, tensor_info, "char *[]")
    return ir.Shape([size if size >= 0 else decode(name) or None for size, name in zip(sizes, names, strict=True)])


def _read_attributes(node: int) -> list[ir.Attr]:
    attributes = []
    for handle in fetch_list(api.Node_GetNumAttributes, api.Node_GetAttributes, node):
        kind = fetch(api.OpAttr_GetType, handle, c_type="int *")
        if kind != _GRAPH:
            attributes.append(_read_attribute(handle, fetch_text(api.OpAttr_GetName, handle), kind))
    return sorted(attributes, key=lambda attribute: attribute.name)


def _read_attribute(handle: int, name: str, kind: int) -> ir.Attr:
    if kind == _TENSOR:
        value = fetch(api.OpAttr_GetTensorAttributeAsOrtValue, handle)
        tensor = view_tensor(value, copy=True)
        api.ReleaseValue(value)
        if tensor is None:
            raise OrtError(f"{name} holds strings")
        return ir.AttrTensor(name, tensor)
    data = _attribute_bytes(handle, kind)
    if kind in (_INT, _INTS):
        integers = np.frombuffer(data, np.int64).tolist()
        return ir.AttrInt64(name, integers[0]) if kind == _INT else ir.AttrInt64s(name, integers)
    if kind in (_FLOAT, _FLOATS):
        floats = np.frombuffer(data, np.float32).tolist()
        return ir.AttrFloat32(name, floats[0]) if kind == _FLOAT else ir.AttrFloat32s(name, floats)
    if kind == _STRING:
        return ir.Attr(name, ir.AttributeType.STRING, _text_or_bytes(data))
    return ir.Attr(name, ir.AttributeType.STRINGS, [_text_or_bytes(item) for item in data.split(b"\0")[:-1]])


def _attribute_bytes(handle: int, kind: int) -> bytes:
    size = ffi.new("size_t *")
    if status := api.unchecked["ReadOpAttr"](handle, kind, ffi.NULL, 0, size):  # fails, and tells the size
        api.ReleaseStatus(status)
    data = ffi.new("char[]", size[0])
    api.ReadOpAttr(handle, kind, data, size[0], size)
    return ffi.unpack(data, size[0])


def _text_or_bytes(data: bytes) -> Any:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
