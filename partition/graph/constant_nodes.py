"""Finds the arithmetic on float16 weights that ONNX Runtime does not fold, for want of float16 kernels."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.partition.graph.extract import bodies, extract, is_constant, nodes_behind, weights

_FREE = {
    "Cast",
    "Expand",
    "Flatten",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
}
"""Kernels read through these, so folding them would only copy weights."""
_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
_MOST_READ_BYTES, _MOST_RESULT_BYTES = 256 << 20, 64 << 20
_HALF = ir.DataType.FLOAT16


def _is_quantised(value: ir.Value) -> bool:
    """Such weights stay as small as they are in the file."""
    return value.dtype is None or (value.dtype != ir.DataType.BOOL and value.dtype.bitwidth <= 8)


def _foldable_nodes(graph: ir.Graph) -> set[ir.Node]:
    constant: set[ir.Node] = set()
    worthwhile: set[ir.Node] = set()
    after_halves: set[ir.Node] = set()
    for node in graph:
        inputs = [value for value in node.inputs if value is not None]
        if not all(value.producer() in constant or is_constant(value) for value in inputs):
            continue
        is_plain = not (node.domain or bodies(node) or node.op_type.startswith(_RANDOM))
        is_numeric = all(isinstance(value.type, ir.TensorType) for value in (*inputs, *node.outputs))
        if is_plain and is_numeric and not any(map(_is_quantised, inputs)):
            constant.add(node)
            if any(value.dtype == _HALF or value.producer() in after_halves for value in inputs):
                after_halves.add(node)
                if node.op_type not in _FREE and not any(value.is_graph_output() for value in node.outputs):
                    worthwhile.add(node)
    return nodes_behind(value for node in worthwhile for value in node.outputs)


def constant_part(model: ir.Model) -> tuple[ir.Model, list[ir.Value]] | None:
    """A model without inputs, and the values of `model` that its outputs are. It gives halves unrounded, as floats."""
    nodes = _foldable_nodes(model.graph)
    ordered = [node for node in model.graph if node in nodes]
    values = [value for node in ordered for value in node.outputs if not nodes.issuperset(value.consumers())]
    if not values:
        return None
    part = extract(model, ordered, values)
    if sum(value.const_value.nbytes for value in weights(part) if value.const_value is not None) > _MOST_READ_BYTES:
        return None
    for number, value in enumerate(part.graph.outputs):
        if value.dtype == _HALF:
            part.graph.append(cast := ir.node("Cast", [value], {"to": ir.DataType.FLOAT}))
            cast.outputs[0].name, cast.outputs[0].dtype = f"{value.name}/unrounded", ir.DataType.FLOAT
            part.graph.outputs[number] = cast.outputs[0]
    return part, values


def replace_with_weights(graph: ir.Graph, values: Sequence[ir.Value], arrays: Sequence[np.ndarray]) -> None:
    for value, array in zip(values, arrays, strict=True):
        if array.nbytes <= _MOST_RESULT_BYTES and not value.is_graph_output():
            name = f"{value.name}/folded"
            weight = ir.Value(name=name, type=value.type, shape=ir.Shape(array.shape), const_value=ir.tensor(array))
            graph.initializers[name] = weight
            ir.convenience.replace_all_uses_with(value, weight)
    needed = nodes_behind(graph.outputs)
    graph.remove([node for node in graph if node not in needed], safe=True)
