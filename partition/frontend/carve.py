"""Decides which nodes go to the device, and gathers them into the fewest convex groups."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.partition.frontend.support import only_moves_data, why_unsupported
from onnxruntime_ep_opencl.partition.graph.extract import is_constant, nested_nodes, values_read
from onnxruntime_ep_opencl.partition.graph.sequences import sequences_of, torn_apart

type Edges = Mapping[ir.Node, list[ir.Node]]


@dataclass
class Carving:
    groups: list[list[ir.Node]]
    """Each group is one custom op. Groups, and the nodes inside them, are in an order in which they can run."""
    reasons: dict[ir.Node, str]
    """Why each of the other nodes stays on the CPU provider."""


def carve(
    graph: ir.Graph,
    profile: Profile,
    cpu_nodes: Collection[str] = (),
    refused: Mapping[ir.Node, str] | None = None,
    is_body: bool = False,
) -> Carving:
    """Carve a topologically sorted graph in linear time. `refused` has nodes that the caller keeps off the device."""
    reasons = {}
    for node in graph:
        if reason := why_on_cpu(node, profile, cpu_nodes, refused or {}):
            reasons[node] = reason
    producers = {node: list(_producers(node)) for node in graph}
    consumers: dict[ir.Node, list[ir.Node]] = {node: [] for node in graph}
    for node, sources in producers.items():
        for source in sources:
            consumers[source].append(node)

    def home(node: ir.Node) -> int | None:
        return None if node in reasons else levels.get(node)

    while True:
        levels = _earliest_levels(producers, reasons)
        if reasons or is_body:  # a body is carved only when the node around it is on the CPU
            _move_constant_nodes_to_their_readers(levels, consumers, reasons)
            for island in _islands(levels, producers, consumers, reasons):
                if all(only_moves_data(node) for node in island):
                    reasons.update(dict.fromkeys(island, "it only moves data between nodes on the CPU"))
        if not (torn := torn_apart(graph, home)):
            break
        reasons.update(dict.fromkeys(torn, "its sequence would have to leave the device"))
    groups = defaultdict(list)
    for node in graph:
        if node not in reasons:
            groups[levels[node]].append(node)
    return Carving([groups[level] for level in sorted(groups)], reasons)


def why_on_cpu(
    node: ir.Node, profile: Profile, cpu_nodes: Collection[str], refused: Mapping[ir.Node, str]
) -> str | None:
    for part in (node, *nested_nodes(node)):
        if part in refused:
            return refused[part]
        if part.name in cpu_nodes or part.op_type in cpu_nodes:
            return "the option cpu_nodes names it" if part is node else "the option cpu_nodes names a node inside it"
    for value in (*values_read(node), *node.outputs):
        may_cross = value.name and not is_constant(value) and value not in sequences_of(node)
        if may_cross and (reason := _why_not_passable(value)):
            return reason
    return why_unsupported(node, profile)


def _why_not_passable(value: ir.Value) -> str | None:
    """Any computed value may end up on a group's boundary, where it travels as a NumPy array."""
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.UNDEFINED:
        return "one of its values is not a tensor of a known type"
    if value.type.dtype == ir.DataType.STRING or value.type.dtype.bitwidth < 8:
        return f"it computes with {value.type.dtype.name.lower()} tensors"
    return None


def _producers(node: ir.Node) -> Iterator[ir.Node]:
    for value in values_read(node):
        producer = value.producer()
        if producer is not None and producer.graph is node.graph:
            yield producer


def _earliest_levels(producers: Edges, on_cpu: Collection[ir.Node]) -> dict[ir.Node, int]:
    """The most times that any path to a node leaves the device. Device nodes of one level form a convex group."""
    levels: dict[ir.Node, int] = {}
    for node, sources in producers.items():
        steps = (levels[source] + (node in on_cpu and source not in on_cpu) for source in sources)
        levels[node] = max(steps, default=0)
    return levels


def _move_constant_nodes_to_their_readers(
    levels: dict[ir.Node, int], consumers: Edges, reasons: dict[ir.Node, str]
) -> None:
    """Without this, a weight's DequantizeLinear joins the first group and its result crosses the host on every run."""
    constant: dict[ir.Node, None] = {}
    for node in levels:
        reads_constants = all(is_constant(value) or value.producer() in constant for value in values_read(node))
        if node not in reasons and reads_constants:
            constant[node] = None
    for node in reversed(constant):
        readers = consumers[node]
        if readers and all(reader in reasons for reader in readers):
            reasons[node] = "it prepares a constant for nodes on the CPU"
        elif readers and not any(reader in reasons for reader in readers):
            levels[node] = min(levels[reader] for reader in readers)


def _islands(
    levels: Mapping[ir.Node, int], producers: Edges, consumers: Edges, on_cpu: Collection[ir.Node]
) -> list[list[ir.Node]]:
    """The connected parts of every group."""
    seen = set(on_cpu)
    islands = []
    for start, level in levels.items():
        if start in seen:
            continue
        seen.add(start)
        island = [start]
        for node in island:
            for neighbour in (*producers[node], *consumers[node]):
                if neighbour not in seen and levels[neighbour] == level:
                    seen.add(neighbour)
                    island.append(neighbour)
        islands.append(island)
    return islands
