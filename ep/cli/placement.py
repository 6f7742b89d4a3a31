"""Where each node of a model runs, as plain data: a list of steps that alternate between the device and the CPU."""

import math
from collections import Counter
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxruntime_ep_opencl.partition.graph import ep_context
from onnxruntime_ep_opencl.partition.graph.extract import boundary, is_constant, values_read
from onnxruntime_ep_opencl.plugin.defaults import DEFAULT_KEY


@dataclass
class Crossing:
    """A tensor that is copied to or from the device on every run."""

    name: str
    dtype: str
    shape: list[int | str] | None
    element_bytes: float

    @property
    def nbytes(self) -> int | None:
        known = [dim for dim in self.shape or () if isinstance(dim, int)]
        return int(math.prod(known) * self.element_bytes) if known == self.shape else None


@dataclass
class PlacedNode:
    name: str
    op_type: str
    reason: str | None
    """Why it is not on the device."""


@dataclass
class Step:
    on_device: bool
    nodes: list[PlacedNode]
    uploads: list[Crossing] = field(default_factory=list)
    downloads: list[Crossing] = field(default_factory=list)
    input_error: str | None = None
    """Why the subgraph cannot run on the inputs at hand."""
    launches: list[str] | None = None
    """Kernel names in order, where they are known."""

    @property
    def operators(self) -> Counter[str]:
        return Counter(node.op_type for node in self.nodes)


def total_bytes(crossings: list[Crossing]) -> int | None:
    sizes = [crossing.nbytes for crossing in crossings if crossing.nbytes is not None]
    return sum(sizes) if len(sizes) == len(crossings) else None


def arrange(groups: list[list[ir.Node]], reasons: dict[ir.Node, str], sizes: dict[str, int]) -> list[Step]:
    """Each CPU node comes right after the last group that it needs. `sizes` gives values to named dimensions."""
    members = {node: index for index, group in enumerate(groups) for node in group}
    nodes = next((node.graph for node in (*members, *reasons) if node.graph is not None), ())
    groups_in_order = list(dict.fromkeys(members[node] for node in nodes if node in members))
    is_converted = any(ep_context.is_context_node(node) for node in members)
    order = groups_in_order if is_converted else list(range(len(groups)))
    place = {node: order.index(index) + 1 for node, index in members.items()}
    on_cpu: list[list[PlacedNode]] = [[] for _ in range(len(groups) + 1)]
    for node in nodes:
        if node not in members:
            place[node] = max((place.get(value.producer(), 0) for value in values_read(node)), default=0)  # type: ignore[arg-type]
            on_cpu[place[node]].append(_placed(node, reasons.get(node, "nothing reads its result")))
    steps = [Step(False, on_cpu[0])]
    for index, following in zip(order, on_cpu[1:], strict=True):
        steps += [_device_step(groups[index], sizes), Step(False, following)]
    return [step for step in steps if step.nodes]


def _placed(node: ir.Node, reason: str | None = None) -> PlacedNode:
    return PlacedNode(node.name or node.outputs[0].name or "", node.op_type, reason)


def _device_step(group: list[ir.Node], sizes: dict[str, int]) -> Step:
    taken, given = boundary(group)
    nodes = list(ep_context.read_subgraph(group[0])[0].graph) if ep_context.is_context_node(group[0]) else group
    uploads = [_crossing(value, sizes) for value in taken if not (is_constant(value) or DEFAULT_KEY in value.meta)]
    return Step(True, [_placed(node) for node in nodes], uploads, [_crossing(value, sizes) for value in given])


def _crossing(value: ir.Value, sizes: dict[str, int]) -> Crossing:
    shape: list[int | str] | None = None
    if value.shape is not None:
        shape = [dim if isinstance(dim, int) else sizes.get(str(dim), str(dim.value or "?")) for dim in value.shape]
    assert value.dtype is not None
    return Crossing(value.name or "", value.dtype.name.lower(), shape, value.dtype.itemsize)
