"""Finds a decoder's key-value caches, and what tells which of their positions a run reads and writes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.partition.graph.extract import extract, nodes_behind

_QUERY, _LENGTHS = 0, slice(5, 7)
_MOST_LENGTH_NODES = 32


@dataclass(frozen=True)
class KVCaches:
    pasts: Mapping[int, int]
    """For each output that is a present, the input that is its past."""
    lengths: ir.Model
    """Gives each text's last position, and the total length."""
    length_inputs: Mapping[str, int]


def probe_kv_caches(model: ir.Model, in_place: Mapping[int, int]) -> KVCaches | None:
    """Given the outputs that may overwrite an input.

    If there are caches among them, the model gains an empty output, the probe, whose first size counts the tokens.
    """
    graph = model.graph
    nodes = {number: node for number in in_place if (node := _extender(graph.outputs[number]))}
    if not nodes:
        return None
    lengths = next(iter(nodes.values())).inputs[_LENGTHS]
    nodes = {number: node for number, node in nodes.items() if node.inputs[_LENGTHS] == lengths}
    behind = nodes_behind(filter(None, lengths))
    if len(behind) > _MOST_LENGTH_NODES or any(node.domain for node in behind):
        return None
    small = extract(model, [node for node in graph if node in behind], [])
    _pass_on(small, [value for value in lengths if value is not None])
    numbers = {value.name: number for number, value in enumerate(graph.inputs)}
    sources = {value.name or "": numbers[value.name] for value in small.graph.inputs}
    _add_probe(graph, list(dict.fromkeys(node.inputs[_QUERY] for node in nodes.values())))
    return KVCaches({number: in_place[number] for number in nodes}, small, sources)


def _extender(present: ir.Value) -> ir.Node | None:
    """Another reader of the present would see how much room it has."""
    node = present.producer()
    return node if node and node.op_type == "GroupQueryAttention" and not present.uses() else None


def _pass_on(model: ir.Model, values: list[ir.Value]) -> None:
    """Make the namesakes of `values` outputs. They become inputs or weights too if no node there computes them."""
    graph = model.graph
    graph.opset_imports.setdefault("", 21)
    known = ir.convenience.create_value_mapping(graph)
    for value in values:
        if (own := known.get(value.name or "")) is None:
            own = ir.Value(name=value.name, type=value.type, const_value=value.const_value)
            (graph.inputs.append if value.is_graph_input() else graph.register_initializer)(own)
        graph.append(copy := ir.node("Identity", [own]))
        copy.outputs[0].type = value.type
        graph.outputs.append(copy.outputs[0])


def _add_probe(graph: ir.Graph, queries: list[ir.Value | None]) -> None:
    def add(op_type: str, *inputs: ir.Value | None) -> ir.Value:
        graph.append(node := ir.node(op_type, inputs))
        return node.outputs[0]

    def vector(name: str, item: int) -> ir.Value:
        tensor = ir.tensor(np.array([item], np.int64), name=f"tokens probe/{name}")
        value = ir.Value(name=tensor.name, type=ir.TensorType(tensor.dtype), shape=ir.Shape([1]), const_value=tensor)
        graph.register_initializer(value)
        return value

    axis = vector("axis", 1)
    tokens = add("Max", *(add("Gather", add("Shape", query), axis) for query in queries))
    graph.append(joined := ir.node("Concat", [tokens, vector("nothing", 0)], {"axis": 0}))
    probe = add("ConstantOfShape", joined.outputs[0])
    probe.dtype = ir.DataType.FLOAT
    graph.opset_imports.setdefault("", 21)
    graph.outputs.append(probe)
