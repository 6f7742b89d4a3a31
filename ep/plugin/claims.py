"""The nodes that one session's provider takes: it carves them into groups, and turns each into a custom op."""

from __future__ import annotations

import operator
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

import onnx_ir as ir

from onnxruntime_ep_opencl.common import observers
from onnxruntime_ep_opencl.common.fallback_warning import warn_of_fallback
from onnxruntime_ep_opencl.common.options import Options, is_given
from onnxruntime_ep_opencl.common.threads import map_on_threads
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.partition.frontend.carve import Carving, carve, why_on_cpu
from onnxruntime_ep_opencl.partition.graph import ep_context
from onnxruntime_ep_opencl.partition.graph.ep_context import Part
from onnxruntime_ep_opencl.partition.graph.extract import bodies, boundary, extract, values_read, weights
from onnxruntime_ep_opencl.partition.graph.model_file import ModelFileError
from onnxruntime_ep_opencl.plugin.abi import api, encode, fetch, fetch_text, ffi
from onnxruntime_ep_opencl.plugin.defaults import DEFAULT_KEY, Default
from onnxruntime_ep_opencl.plugin.graph_reader import GraphReader, input_names, output_names
from onnxruntime_ep_opencl.plugin.late_weights import LateWeightsOp
from onnxruntime_ep_opencl.plugin.mirrors import CpuPorts, MirroredOp
from onnxruntime_ep_opencl.plugin.termination import Runs
from onnxruntime_ep_opencl.plugin.weight_store import detach_weights
from onnxruntime_ep_opencl.plugin.wrapping_op import WrappingOp

if TYPE_CHECKING:
    from onnxruntime_ep_opencl.plugin.compute import CustomOp

_INT_ATTRIBUTE, _STRING_ATTRIBUTE = 1, 5


class _Claim(NamedTuple):
    part: Part
    replaced: list[str]
    """The weights that `add_initializer` has replaced, which are now among the part's inputs."""
    defaults: dict[str, Default]


class Claims:
    def __init__(
        self,
        given: Mapping[str, str],
        device: Device | None,
        replaced: Container[str | None],
        device_tensors: bool,
        writes_context_model: bool,
    ) -> None:
        self._given, self._device, self._replaced = given, device, replaced
        self._device_tensors, self._writes_context_model = device_tensors, writes_context_model
        self._options = Options.resolve(given)
        self._claimed: dict[str, _Claim] = {}
        self._custom_ops: list[CustomOp | WrappingOp] = []
        self.cpu_ports = CpuPorts()
        self.has_loops, self.runs = False, Runs()

    @property
    def has_subgraphs(self) -> bool:
        return bool(self._custom_ops)

    def release(self) -> None:
        while self._custom_ops:
            self._custom_ops.pop().release()

    def groups_in(self, graph: int) -> list[tuple[list[int], bool]]:
        """The nodes of each group, and whether ONNX Runtime must keep its weights and pass them to each run."""
        parent = fetch(api.Graph_GetParentNode, graph)
        reader, groups = None, []
        try:
            if parent and self._runs_whole(parent, graph):
                return []  # bodies are offered first, and their If or Loop can be claimed only if they are left alone
            reader = GraphReader(graph)
            groups = self._choose_groups(reader, bool(parent))
        except Exception as error:
            if self._options.on_error == "raise" or isinstance(error, ModelFileError):
                raise
            warn_of_fallback("the model could not be carved", f"{type(error).__name__}: {error}")
        if reader is None:
            return []
        if not (parent or self._device_tensors):
            self.cpu_ports = CpuPorts.of(reader.model.graph, {node for nodes, _ in groups for node in nodes})
        return [([reader.handles[node] for node in nodes], keeps_weights) for nodes, keeps_weights in groups]

    def _choose_groups(self, reader: GraphReader, is_body: bool) -> list[tuple[list[ir.Node], bool]]:
        model, refused = reader.model, self._refused(reader)
        converted = [node for node in model.graph if ep_context.is_context_node(node) and node not in reader.refused]
        carving = Carving([], dict.fromkeys(model.graph, "no OpenCL device works"))
        if self._device is not None:
            carving = carve(model.graph, self._device.profile, self._options.cpu_nodes, refused, is_body)
        groups = [group for group in carving.groups if boundary(group)[1]]
        parts = [Part.of(extract(model, group)) for group in groups] + [self._unpack(node) for node in converted]
        groups += [[node] for node in converted]
        if not is_body:
            reasons = {node: why for node, why in carving.reasons.items() if node not in converted}
            for observer in observers.on_carved.copy():
                observer(model, groups, reasons)
        self.has_loops |= any(
            node.op_type in ("Loop", "Scan") for part in parts for node in part.model.graph.all_nodes()
        )
        claims = [self._claim(part, model.graph) for part in parts]
        defaults = [default.weight for claim in claims for default in claim.defaults.values()]
        kept = [*defaults, *(weight for part in parts for weight in weights(part.model))]
        if parts:  # writing weights to files leaves Python's lock free
            map_on_threads(operator.call, [partial(detach_weights, kept), partial(import_runtime, self._device)], 2)
        self._claimed = {name: claim for claim in claims for name in claim.part.output_names}
        # An EPContext node refers to its weights by name, so ONNX Runtime must keep them when it writes one.
        return [
            (group, self._writes_context_model or bool(claim.replaced))
            for group, claim in zip(groups, claims, strict=True)
        ]

    def _runs_whole(self, parent: int, body: int) -> bool:
        if self._device is None:
            return False
        reader = GraphReader(body, only_node=parent)
        node, refused = reader.model.graph[0], self._refused(reader)
        return not why_on_cpu(node, self._device.profile, self._options.cpu_nodes, refused)

    def _refused(self, reader: GraphReader) -> dict[ir.Node, str]:
        """With the nodes whose custom op ONNX Runtime would not pass a replaced weight."""
        refused = dict(reader.refused)
        for node in reader.model.graph.all_nodes():
            if any(name in self._replaced for body in bodies(node) for name in body.initializers):
                refused.setdefault(node, "add_initializer has replaced a weight inside it")
            elif self._device_tensors and any(
                v.is_initializer() and v.name in self._replaced for v in values_read(node)
            ):
                refused.setdefault(node, "with device tensors, only the CPU is given a weight from add_initializer")
        return refused

    def _unpack(self, node: ir.Node) -> Part:
        part = ep_context.unpack(node)
        for weight in weights(part.model):
            outer_name = part.outer_names.get(weight)
            is_passed = outer_name in self._replaced
            if self._device_tensors if is_passed else weight.name in self._replaced:
                cause = "with device_tensors=True" if is_passed else "that it stores by itself"
                raise ModelFileError(
                    f"add_initializer cannot replace the weight {weight.name!r} of a converted subgraph {cause}; "
                    "load the plain model, which `ort-opencl restore` gives back"
                )
        return part

    def _claim(self, part: Part, graph: ir.Graph) -> _Claim:
        taken = set() if self._device_tensors else set(part.input_names)  # there, ONNX Runtime keeps them resident
        defaults = {
            value.name or "": value.meta[DEFAULT_KEY]
            for value in graph.inputs
            if DEFAULT_KEY in value.meta and value.name in taken and value.name not in self._replaced
        }
        replaced = {weight: name for weight, name in part.outer_names.items() if name in self._replaced}
        for weight in replaced:
            part.make_input(weight)
        return _Claim(part, list(replaced.values()), defaults)

    def compile(self, fused_node: int) -> tuple[int, int]:
        """The custom op's table, and its EPContext node if the session writes a converted model."""
        inputs, outputs = input_names(fused_node), output_names(fused_node)
        part, replaced, defaults = self._claimed[outputs[0]]
        for name in part.output_names:
            del self._claimed[name]
        _keep_outputs(part, outputs)
        options = self._options
        if part.precision is not None and not is_given("precision", self._given):
            options = replace(options, precision=part.precision)  # type: ignore[arg-type]
        slot_of = {name: slot for slot, name in enumerate(inputs)}
        slots, make_op = (
            [slot_of[name] for name in part.input_names],
            partial(_make_op, self._device, options, self.runs),
        )
        op: CustomOp | WrappingOp
        if replaced or defaults:
            by_slot = {slot_of[name]: default for name, default in defaults.items()}
            op = LateWeightsOp(part.model, slots, {slot_of[name]: name for name in replaced}, by_slot, make_op)
        else:
            op = make_op(part.model, slots)
        if self.cpu_ports.shares_outputs:
            op = MirroredOp(op)
        self._custom_ops.append(op)
        if not self._writes_context_model:
            return op.table.address, 0
        return op.table.address, _create_context_node(fetch_text(api.Node_GetName, fused_node), part, options)


def import_runtime(device: Device | None) -> None:
    """The modules that carving does without."""
    import_module("onnxruntime_ep_opencl.plugin.compute")
    import_module("onnxruntime_ep_opencl.runtime.background")
    if device is not None:
        import_module("onnxruntime_ep_opencl.kernels_cl.backends.protocol").backend_of(device.profile)


def _make_op(device: Device | None, options: Options, runs: Runs, model: ir.Model, slots: Sequence[int]) -> CustomOp:
    from onnxruntime_ep_opencl.plugin.compute import CustomOp
    from onnxruntime_ep_opencl.runtime.background import BackgroundSubgraph
    from onnxruntime_ep_opencl.runtime.subgraph import Subgraph

    kind = BackgroundSubgraph if options.background_builds else Subgraph
    return CustomOp(kind(model, device, options), slots, runs.is_terminated)


def _keep_outputs(part: Part, names: list[str]) -> None:
    """Give the part exactly the fused node's outputs, in its order."""
    graph = part.model.graph
    by_name = dict(zip(part.output_names, graph.outputs, strict=True))
    graph.outputs.clear()
    graph.outputs.extend(by_name[name] for name in names)
    part.output_names = names


def _create_context_node(name: str, part: Part, options: Options) -> int:
    inputs, attributes = ep_context.pack(part.model, options.precision)
    handles = [_create_attribute(key, value) for key, value in attributes.items()]
    texts = [[ffi.new("char[]", encode(text)) for text in names] for names in (inputs, part.output_names)]
    arrays = (ffi.new("char *[]", texts[0]), ffi.new("char *[]", texts[1]), ffi.new("uintptr_t[]", handles))
    counted = [argument for array in arrays for argument in (array, len(array))]
    return fetch(api.CreateNode, encode(ep_context.OP_TYPE), encode(ep_context.DOMAIN), encode(name), *counted)


def _create_attribute(name: str, value: str | int) -> int:
    if isinstance(value, int):
        return fetch(api.CreateOpAttr, encode(name), ffi.new("int64_t *", value), 1, _INT_ATTRIBUTE)
    return fetch(api.CreateOpAttr, encode(name), encode(value), len(encode(value)), _STRING_ATTRIBUTE)
