"""Puts carved subgraphs into a model as EPContext nodes, and takes them out again."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnxruntime_ep_opencl.partition.graph import ep_context
from onnxruntime_ep_opencl.partition.graph.extract import copy_node, is_constant, nodes_behind, values_read

# Other constants, such as scales, masks and position tables, are small or need every bit.
_READERS_OF_ROUNDED_WEIGHTS = {"Conv", "ConvTranspose", "Einsum", "Gather", "Gemm", "GRU", "LSTM", "MatMul", "RNN"}


def make_plain(model: ir.Model) -> tuple[int, int]:
    """Inline converted nodes and local functions. Returns how many nodes were converted, and weights rounded."""
    counts = inline_subgraphs(model)
    if model.functions:
        passes.InlinePass()(model)
    if model.ir_version < 4:  # until then, weights had to be listed as inputs but could not be fed
        for graph in model.graphs():
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
        model.ir_version = 4
    return counts


def inline_subgraphs(model: ir.Model) -> tuple[int, int]:
    """Replace each converted node by its subgraph. Returns how many there were, and how many weights were rounded."""
    nodes = [node for node in model.graph.all_nodes() if ep_context.is_context_node(node)]
    rounded: set[ir.Value] = set()
    for node in nodes:
        inner, _ = ep_context.read_subgraph(node)
        copies = {value: outer for value, outer in zip(inner.graph.inputs, node.inputs, strict=True) if outer}
        for value, outer in copies.items():
            if ep_context.is_rounded(value, outer) and outer.const_value is not None:
                outer.const_value, outer.dtype = ep_context.Widened(outer.const_value), ir.DataType.FLOAT
                rounded.add(outer)
        new_nodes = [copy_node(inner_node, copies) for inner_node in inner.graph]
        results = [copies[value] for value in inner.graph.outputs]
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], new_nodes, node.outputs, results)
        for domain, version in inner.opset_imports.items():
            model.opset_imports.setdefault(domain, version)
    if nodes:
        passes.NameFixPass()(model)
        passes.RemoveUnusedOpsetsPass()(model)
    return len(nodes), len(rounded)


class SubgraphWriter:
    """Replaces the nodes of a plain model by converted nodes, and leaves the rest as they are.

    The subgraphs come from another view of the same model, so they are tied to it by the names of their values.
    """

    def __init__(self, model: ir.Model, view: ir.Graph, precision: str) -> None:
        self.rounded_weights: set[ir.Value] = set()
        self._model, self._graph, self._precision = model, model.graph, precision
        self._values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        self._view = view
        self._view_values = ir.convenience.create_value_mapping(view, include_subgraphs=False)
        self._names = {*ir.convenience.create_value_mapping(model.graph), *self._view_values}
        self._node_names = {node.name or "" for node in model.graph}
        self._stored: dict[str, list[ir.Value]] = {name: [value] for name, value in model.graph.initializers.items()}

    def write(self, subgraphs: Sequence[ir.Model]) -> None:
        """`subgraphs` are in an order in which they can run."""
        for subgraph in subgraphs:
            self._add(subgraph)
        if subgraphs:
            self._model.opset_imports.setdefault(ep_context.DOMAIN, 1)
            self._follow_renamed_inputs()
            self._remove_unused()
            self._restore_names()
            self._graph.sort()

    def _add(self, subgraph: ir.Model) -> None:
        inputs = [self._value_named(name) for name in ep_context.names(subgraph.graph.inputs)]
        inputs += [self._store(weight) for weight in subgraph.graph.initializers.values()]
        outputs = [ir.Value(name=value.name, type=value.type, shape=value.shape) for value in subgraph.graph.outputs]
        attributes = ep_context.pack(subgraph, self._precision)[1]
        name = _unused("opencl_subgraph", self._node_names)
        self._graph.append(
            ir.node(ep_context.OP_TYPE, inputs, attributes, domain=ep_context.DOMAIN, outputs=outputs, name=name)
        )
        for new in outputs:
            if old := self._values.get(new.name or ""):
                if old.is_graph_output():
                    new.shape, new.doc_string = old.shape, old.doc_string
                    new.metadata_props.update(old.metadata_props)
                old.replace_all_uses_with(new, replace_graph_outputs=True)
                old.name = _unused(f"{old.name}_replaced", self._names)
            self._values[new.name or ""] = new

    def _value_named(self, name: str) -> ir.Value:
        """ONNX Runtime repeats some nodes under new names; one that stays on the CPU is copied from the view."""
        if name not in self._values:
            seen = self._view_values[name]
            producer = seen.producer()
            if producer is None:
                return self._store(seen)
            copy = copy_node(producer, {value: self._value_named(value.name or "") for value in values_read(producer)})
            self._graph.append(copy)
            self._values.update(zip(ep_context.names(copy.outputs), copy.outputs, strict=True))
        return self._values[name]

    def _store(self, weight: ir.Value) -> ir.Value:
        """The model's initializer with this weight's name and contents, which is added if there is none."""
        assert weight.const_value is not None
        rounded = _rounded(weight) if self._precision == "fp16" else None
        tensor = rounded or weight.const_value
        namesakes = self._stored.setdefault(weight.name or "", [])
        value = next((value for value in namesakes if is_constant(value) and _equal(value.const_value, tensor)), None)
        if value is None:
            name = _unused(weight.name or "weight", self._names)
            value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=weight.shape, const_value=tensor)
            self._graph.register_initializer(value)
            namesakes.append(value)
        if rounded:
            self.rounded_weights.add(value)
        return value

    def _follow_renamed_inputs(self) -> None:
        """A CPU node may read a repeated node's result, and would otherwise keep all that came before it on the CPU."""
        for seen in self._view:
            value = self._values.get(seen.outputs[0].name or "")
            node = value.producer() if value is not None else None
            if node is None or node.op_type != seen.op_type:
                continue
            for place, name in enumerate(ep_context.names(seen.inputs)):
                source = self._values.get(name)
                if source is not None and source.producer() is not None:
                    node.replace_input_with(place, source)

    def _remove_unused(self) -> None:
        needed = nodes_behind(self._graph.outputs)
        self._graph.remove([node for node in self._graph if node not in needed])
        read = {value for node in self._graph for value in values_read(node)}
        for name, value in list(self._graph.initializers.items()):
            if is_constant(value) and value not in read and not value.is_graph_output():
                del self._graph.initializers[name]

    def _restore_names(self) -> None:
        """A rounded weight takes the name of the one that it has replaced, by which `add_initializer` finds it."""
        taken = set(ir.convenience.create_value_mapping(self._graph))
        for name, namesakes in self._stored.items():
            kept = [value for value in namesakes if value.is_initializer()]
            if name and name not in taken and len(kept) == 1:
                kept[0].name = name


def _unused(wanted: str, taken: set[str]) -> str:
    name, number = wanted, len(taken)
    while name in taken:
        name, number = f"{wanted}_{number}", number + 1
    taken.add(name)
    return name


def _equal(first: ir.TensorProtocol | None, second: ir.TensorProtocol) -> bool:
    if first is None or (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return first.tobytes() == second.tobytes()


def _rounded(weight: ir.Value) -> ir.Tensor | None:
    """The weight as float16, unless it is not a layer's matrix, or would overflow or fade into subnormal numbers."""
    tensor = weight.const_value
    if tensor is None or tensor.dtype != ir.DataType.FLOAT or len(tensor.shape) < 2 or not tensor.size:
        return None
    if any(use.node.op_type not in _READERS_OF_ROUNDED_WEIGHTS for use in weight.uses()):
        return None
    array, limits = tensor.numpy(), np.finfo(np.float16)
    largest = np.maximum(array.max(), -array.min())
    return ir.Tensor(array.astype(np.float16)) if limits.smallest_normal <= largest <= limits.max else None
