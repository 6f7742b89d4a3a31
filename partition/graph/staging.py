"""Splits one graph into ordered stages, each a model of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.partition.graph.ep_context import names
from onnxruntime_ep_opencl.partition.graph.extract import bodies, extract, is_constant, nodes_behind, values_read

_SHAPE_READERS = {"Shape", "Size"}
_RANDOM = {
    "Bernoulli",
    "Dropout",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_TO_THE_END = 2**62


@dataclass
class StagePlan:
    asked: list[str]
    model: ir.Model | None = None
    """None if everything that is asked for is at hand already."""
    first_reads: list[str] = field(default_factory=list)
    """The graph inputs that no earlier stage needs."""
    shape_inputs: dict[str, str] = field(default_factory=dict)
    """Inputs of `model` that stand for the shape of a value: each is empty, with a 0 in front of that shape."""
    keeps: set[str] = field(default_factory=set)
    """The values that later stages read."""
    keeps_shapes: set[str] = field(default_factory=set)
    """The values whose shapes they read."""


def plan_stages(model: ir.Model, stages: Sequence[Sequence[str]]) -> list[StagePlan]:
    """The model must be sorted, and its values typed. Nodes that read only a shape are rewritten in it."""
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    for name in (name for stage in stages for name in stage):
        if name not in values:
            raise ValueError(f"the model has no value named {name!r}")
    repeatable = _constant_nodes(model.graph)
    plans = [StagePlan(list(stage)) for stage in stages]
    known: set[ir.Value] = set()
    work: list[tuple[list[ir.Node], set[ir.Value]]] = []
    for plan in plans:
        needed = nodes_behind([values[name] for name in plan.asked], known)
        ordered = [node for node in model.graph if node in needed]
        nodes = [part for node in ordered for part in _detach(node, known, plan, values, model)]
        reads = {*(values[name] for name in plan.asked), *(value for node in nodes for value in values_read(node))}
        plan.first_reads = names(value for value in model.graph.inputs if value in reads and value not in known)
        known.update(values[name] for name in plan.first_reads)
        known.update(value for node in nodes if node not in repeatable for value in node.outputs if value.name)
        work.append((nodes, reads))

    read_later: set[str] = set()
    shapes_read_later: set[str] = set()
    for plan, (nodes, reads) in zip(reversed(plans), reversed(work), strict=True):
        plan.keeps, plan.keeps_shapes = set(read_later), set(shapes_read_later)
        wanted = {*plan.asked, *read_later, *shapes_read_later}
        if nodes:
            outputs = [value for node in nodes for value in node.outputs if value.name in wanted]
            plan.model = extract(model, nodes, outputs)
            for value in plan.model.graph.inputs:
                if not isinstance(value.type, ir.TensorType):
                    raise ValueError(f"{value.name!r} cannot pass between stages: it is not a tensor of a known type")
        read_later.update(names(value for value in reads if value in known))
        shapes_read_later.update(plan.shape_inputs.values())
    return plans


def _constant_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Nodes that each stage repeats, so that their results stay constants there and are folded when it loads."""
    constant: set[ir.Node] = set()
    for node in graph:
        is_fixed = all(is_constant(value) or value.producer() in constant for value in values_read(node))
        if is_fixed and node.op_type not in _RANDOM and not bodies(node):
            constant.add(node)
    return constant


def _detach(
    node: ir.Node, known: set[ir.Value], plan: StagePlan, values: dict[str, ir.Value], model: ir.Model
) -> list[ir.Node]:
    """The node, or nodes that give its result without the data, if it reads just the shape of an earlier value."""
    source = node.inputs[0] if node.domain == "" and node.op_type in _SHAPE_READERS else None
    if source is None or source not in known:
        return [node]

    def fresh(**description: object) -> ir.Value:
        name = f"{source.name}/shape"
        while name in values:
            name += f"_{len(values)}"
        values[name] = ir.Value(name=name, **description)  # type: ignore[arg-type]
        return values[name]

    def sliced(whole: ir.Value, start: int, end: int, result: ir.Value) -> ir.Node:
        if model.opset_imports[""] < 10:
            return ir.node("Slice", [whole], {"starts": [start], "ends": [end]}, outputs=[result])
        tensors = [ir.tensor(np.array([bound], np.int64)) for bound in (start, end)]
        bounds = [fresh(const_value=tensor, type=ir.TensorType(tensor.dtype), shape=tensor.shape) for tensor in tensors]
        return ir.node("Slice", [whole, *bounds], outputs=[result])

    shape = None if source.shape is None else ir.Shape([0, *source.shape])
    stand_in, padded, sizes = fresh(type=ir.TensorType(ir.DataType.FLOAT), shape=shape), fresh(), fresh()
    plan.shape_inputs[stand_in.name or ""] = source.name or ""
    old = node.outputs[0]
    result = values[old.name or ""] = ir.Value(name=old.name, type=old.type, shape=old.shape)
    if node.op_type == "Size":
        last = ir.node("ReduceProd", [sizes], {"keepdims": 0}, outputs=[result])
    else:
        last = sliced(sizes, node.attributes.get_int("start", 0), node.attributes.get_int("end", _TO_THE_END), result)
    nodes = [ir.node("Shape", [stand_in], outputs=[padded]), sliced(padded, 1, _TO_THE_END, sizes), last]
    ir.convenience.replace_nodes_and_values(model.graph, node, [node], nodes, [old], [result])
    return nodes
