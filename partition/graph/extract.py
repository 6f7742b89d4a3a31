"""Copies some nodes of a graph into a model of their own."""

from collections.abc import Container, Iterable, Iterator, Sequence

import onnx_ir as ir


def bodies(node: ir.Node) -> list[ir.Graph]:
    return [attribute.value for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def nested_nodes(node: ir.Node) -> Iterator[ir.Node]:
    for body in bodies(node):
        yield from body.all_nodes()


def values_read(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and the values that its bodies take from outside."""
    values = [value for value in node.inputs if value is not None]
    for body in bodies(node):
        values += values_captured(body)
    return values


def values_captured(body: ir.Graph) -> list[ir.Value]:
    own = {*body.inputs, *body.initializers.values(), *(value for inner in body for value in inner.outputs)}
    read = (*(value for inner in body for value in values_read(inner)), *body.outputs)
    return [value for value in read if value not in own]


def boundary(nodes: Sequence[ir.Node]) -> tuple[list[ir.Value], list[ir.Value]]:
    """The values that `nodes` take from the rest of their graph, constants included, and those they give to it."""
    members = {part for node in nodes for part in (node, *nested_nodes(node))}
    taken = dict.fromkeys(value for node in nodes for value in values_read(node) if value.producer() not in members)
    given = [
        value
        for node in nodes
        for value in node.outputs
        if value.is_graph_output() or any(use.node not in members for use in value.uses())
    ]
    return list(taken), given


def nodes_behind(values: Iterable[ir.Value], known: Container[ir.Value] = ()) -> set[ir.Node]:
    """The nodes that it takes to compute `values`, when those in `known` are at hand."""
    needed: set[ir.Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        producer = value.producer()
        if producer is not None and producer not in needed and value not in known:
            needed.add(producer)
            pending += values_read(producer)
    return needed


def is_constant(value: ir.Value) -> bool:
    """An initializer that is also an input of its graph is only a default."""
    return value.const_value is not None and value.producer() is None and not value.is_graph_input()


def extract(model: ir.Model, nodes: Sequence[ir.Node], outputs: Iterable[ir.Value] | None = None) -> ir.Model:
    """A model of `nodes` that shares their weights. By default its outputs are the values that other nodes read."""
    taken, given = boundary(nodes)
    copies = {value: _blank_copy(value) for value in taken}
    initializers = [copies[value] for value in taken if is_constant(value)]
    inputs = [copies[value] for value in taken if not is_constant(value)]
    copied_nodes = [copy_node(node, copies) for node in nodes]
    domains = {"", *(part.domain for node in nodes for part in (node, *nested_nodes(node)))}
    graph = ir.Graph(
        inputs,
        [copies[value] for value in (given if outputs is None else outputs)],
        nodes=copied_nodes,
        initializers=initializers,
        opset_imports={domain: version for domain, version in model.opset_imports.items() if domain in domains},
        name="subgraph",
    )
    return ir.Model(graph, ir_version=max(model.ir_version, 4))  # before version 4, every weight had to be an input


def _blank_copy(value: ir.Value) -> ir.Value:
    shape = None if value.shape is None else value.shape.copy()
    weight = value.const_value if is_constant(value) else None
    return ir.Value(name=value.name, type=value.type, shape=shape, const_value=weight)


def copy_node(node: ir.Node, copies: dict[ir.Value, ir.Value]) -> ir.Node:
    """Copy a node so that it reads the `copies` of its inputs, and add the copies of its outputs to them."""
    attributes = [
        ir.AttrGraph(name, _copy_body(attribute.value, copies))
        if attribute.type == ir.AttributeType.GRAPH
        else attribute
        for name, attribute in node.attributes.items()
    ]
    inputs = [None if value is None else copies[value] for value in node.inputs]
    copies.update({value: _blank_copy(value) for value in node.outputs})
    outputs = [copies[value] for value in node.outputs]
    return ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=node.name)


def _copy_body(body: ir.Graph, copies: dict[ir.Value, ir.Value]) -> ir.Graph:
    copies.update({value: _blank_copy(value) for value in (*body.inputs, *body.initializers.values())})
    nodes = [copy_node(node, copies) for node in body]
    return ir.Graph(
        [copies[value] for value in body.inputs],
        [copies[value] for value in body.outputs],
        nodes=nodes,
        initializers=[copies[value] for value in body.initializers.values() if is_constant(value)],
        opset_imports=dict(body.opset_imports),
        name=body.name,
    )


def weights(model: ir.Model) -> list[ir.Value]:
    """The initializers of every graph in the model."""
    return [value for graph in model.graphs() for value in graph.initializers.values()]
