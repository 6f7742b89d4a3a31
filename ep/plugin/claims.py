"""The nodes that one session's provider takes: it carves them into groups, and turns each into a custom op."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxruntime_ep_opencl.common import observers
from onnxruntime_ep_opencl.common.collector import collector_paused
from onnxruntime_ep_opencl.common.fallback_warning import warn_of_fallback
from onnxruntime_ep_opencl.common.options import Options, is_given
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.partition.frontend.carve import Carving, carve, why_on_cpu
from onnxruntime_ep_opencl.partition.graph import ep_context
from onnxruntime_ep_opencl.partition.graph.ep_context import Part
from onnxruntime_ep_opencl.partition.graph.extract import boundary, extract, values_read
from onnxruntime_ep_opencl.partition.graph.model_file import ModelFileError
from onnxruntime_ep_opencl.plugin.abi import EP_NAME, api, encode, fetch, fetch_text, ffi
from onnxruntime_ep_opencl.plugin.compute import CustomOp
from onnxruntime_ep_opencl.plugin.graph_reader import GraphReader, input_names, output_names
from onnxruntime_ep_opencl.plugin.weight_store import detach_weights
from onnxruntime_ep_opencl.runtime.subgraph import Subgraph

_INT_ATTRIBUTE, _STRING_ATTRIBUTE = 1, 5


class Claims:
    def __init__(self, given: Mapping[str, str], device: Device | None, writes_context_model: bool) -> None:
        self._given, self._device, self._writes_context_model = given, device, writes_context_model
        self._options = Options.resolve(given)
        self._claimed: dict[str, Part] = {}
        self._custom_ops: list[CustomOp] = []
        self.inputs_read_on_cpu: set[str] = set()

    def release(self) -> None:
        for op in self._custom_ops:
            op.release()

    def groups_in(self, graph: int) -> list[list[int]]:
        try:
            with collector_paused():
                return self._choose_groups(graph)
        except Exception as error:
            if self._options.on_error == "raise" or isinstance(error, ModelFileError):
                raise
            warn_of_fallback("the model could not be carved", f"{type(error).__name__}: {error}")
            return []

    def _choose_groups(self, graph: int) -> list[list[int]]:
        parent = fetch(api.Graph_GetParentNode, graph)
        if parent and self._runs_whole(parent, graph):
            return []  # bodies are offered first, and their If or Loop can be claimed only if they are left alone
        reader = GraphReader(graph)
        model = reader.model
        converted = [node for node in model.graph if ep_context.is_context_node(node) and node not in reader.refused]
        carving = Carving([], dict.fromkeys(model.graph, "no OpenCL device works"))
        if self._device is not None:
            carving = carve(
                model.graph, self._device.profile, self._options.cpu_nodes, reader.refused, is_body=bool(parent)
            )
        groups = [group for group in carving.groups if boundary(group)[1]]
        parts = [Part.of(extract(model, group)) for group in groups] + [ep_context.unpack(node) for node in converted]
        groups += [[node] for node in converted]
        if not parent:
            reasons = {node: why for node, why in carving.reasons.items() if node not in converted}
            # A custom op of an earlier offer has the provider's name as its domain.
            self.inputs_read_on_cpu = _inputs_read_by(node for node in reasons if node.domain != EP_NAME)
            for observer in observers.on_carved.copy():
                observer(model, groups, reasons)
        detach_weights(part.model for part in parts)
        self._claimed = {name: part for part in parts for name in part.output_names}
        return [[reader.handles[node] for node in group] for group in groups]

    def _runs_whole(self, parent: int, body: int) -> bool:
        if self._device is None:
            return False
        reader = GraphReader(body, only_node=parent)
        return not why_on_cpu(reader.model.graph[0], self._device.profile, self._options.cpu_nodes, reader.refused)

    def compile(self, fused_node: int) -> tuple[int, int]:
        """The custom op's table, and its EPContext node if the session writes a converted model."""
        inputs, outputs = input_names(fused_node), output_names(fused_node)
        part = self._claimed[outputs[0]]
        for name in part.output_names:
            del self._claimed[name]
        _keep_outputs(part, outputs)
        options = self._options
        if part.precision is not None and not is_given("precision", self._given):
            options = replace(options, precision=part.precision)  # type: ignore[arg-type]
        slots = {name: slot for slot, name in enumerate(inputs)}
        subgraph = Subgraph(part.model, self._device, options)
        op = CustomOp(subgraph, [slots[name] for name in part.input_names])
        self._custom_ops.append(op)
        if not self._writes_context_model:
            return op.table.address, 0
        return op.table.address, _create_context_node(fetch_text(api.Node_GetName, fused_node), part, options)


def _inputs_read_by(nodes: Iterable[ir.Node]) -> set[str]:
    readers = (node for node in nodes if node.op_type not in ("Shape", "Size"))
    return {value.name for node in readers for value in values_read(node) if value.name and value.is_graph_input()}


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
