"""A sequence exists only while planning, so the nodes that make and read it must all be in one subgraph."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

_CHANGERS = ("SequenceInsert", "SequenceErase")
_MAKERS = frozenset((*_CHANGERS, "SequenceEmpty", "SequenceConstruct", "SplitToSequence"))
_READERS = frozenset((*_CHANGERS, "SequenceAt", "SequenceLength", "ConcatFromSequence"))


def is_inner_sequence(value: ir.Value) -> bool:
    """Whether it is a sequence that only sequence operators of one graph touch."""
    maker = value.producer()
    if maker is None or maker.op_type not in _MAKERS or value.is_graph_output():
        return False
    return all(reader.op_type in _READERS and reader.graph is maker.graph for reader in value.consumers())


def sequences_of(node: ir.Node) -> list[ir.Value]:
    taken, given = node.inputs[: node.op_type in _READERS], node.outputs[: node.op_type in _MAKERS]
    return [value for value in (*taken, *given) if value is not None]


def torn_apart(nodes: Iterable[ir.Node], home: Callable[[ir.Node], int | None]) -> set[ir.Node]:
    """Of `nodes`, those that are linked by sequences to a node with another `home`."""

    def partners(node: ir.Node) -> list[ir.Node]:
        return [other for value in sequences_of(node) for other in (value.producer(), *value.consumers()) if other]

    torn = [node for node in nodes if any(home(other) != home(node) for other in partners(node))]
    found = set(torn)
    for node in torn:
        fresh = set(partners(node)) - found
        found |= fresh
        torn += fresh
    return {node for node in found if home(node) is not None}
