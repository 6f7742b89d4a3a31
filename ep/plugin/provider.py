"""The provider of one session: it claims groups of nodes, and turns each into a custom op."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from onnxruntime_ep_opencl import observers
from onnxruntime_ep_opencl.options import OptionError, Options, is_given
from onnxruntime_ep_opencl.partition import context_node
from onnxruntime_ep_opencl.partition.carve import Carving, carve, why_on_cpu
from onnxruntime_ep_opencl.partition.context_node import Part
from onnxruntime_ep_opencl.partition.extract import boundary, extract
from onnxruntime_ep_opencl.partition.model_file import ModelFileError
from onnxruntime_ep_opencl.plugin import device_memory
from onnxruntime_ep_opencl.plugin.abi import API_VERSION, EP_NAME, api, encode, fetch, fetch_list, fetch_text, ffi
from onnxruntime_ep_opencl.plugin.callbacks import Table, callback, constant, constant_text
from onnxruntime_ep_opencl.plugin.compute import CustomOp
from onnxruntime_ep_opencl.plugin.graph_reader import GraphReader, input_names, output_names
from onnxruntime_ep_opencl.runtime import compiler
from onnxruntime_ep_opencl.runtime.devices import Device, DeviceError, open_device
from onnxruntime_ep_opencl.subgraph import Subgraph, warn_of_fallback
from onnxruntime_ep_opencl.weights import detach_weights

_OPTION_PREFIX = f"ep.{EP_NAME.lower()}."
_INT_ATTRIBUTE, _STRING_ATTRIBUTE = 1, 5
providers: dict[int, "Provider"] = {}


class Provider:
    def __init__(self, config: Mapping[str, str], device_tensors: bool) -> None:
        self._writes_context_model = config.get("ep.context_enable") == "1"
        self._given = {
            key.removeprefix(_OPTION_PREFIX): config[key] for key in config if key.startswith(_OPTION_PREFIX)
        }
        self._given.pop("device_id", None)  # ONNX Runtime's own option
        self._claimed: dict[str, Part] = {}
        self._custom_ops: list[CustomOp] = []
        self.device: Device | None = None
        # ONNX Runtime hides a failure to create a provider or to claim nodes, so it is kept and raised by `compile`.
        self._failure: Exception | None = None
        try:
            self._options = Options.resolve(self._given)
            self.device = _open_or_warn(self._options, required=device_tensors)
        except Exception as error:
            self._failure = error
        functions = {1: _name, 2: _get_capability, 3: _compile, 4: _release_compute_infos}
        if device_tensors:
            functions[8] = _on_run_start
            device_memory.uploads.device = self.device
        self.table = Table(functions)
        providers[self.table.address] = self

    def release(self) -> None:
        del providers[self.table.address]
        for op in self._custom_ops:
            op.release()

    def claim_nodes(self, graph: int, support_info: int) -> None:
        if self._failure is None:
            try:
                groups = self._choose_groups(graph)
            except Exception as error:
                if self._options.on_error == "fallback" and not isinstance(error, ModelFileError):
                    warn_of_fallback("the model could not be carved", f"{type(error).__name__}: {error}")
                    return
                self._failure = error
        if self._failure is not None:
            nodes = fetch_list(api.Graph_GetNumNodes, api.Graph_GetNodes, graph)
            unassigned = [node for node in nodes if not fetch_text(api.Node_GetEpName, node)]
            groups = [unassigned[:1]] if unassigned else []
        # An EPContext node refers to its weights by name, so ONNX Runtime must keep them when it writes one.
        fusion_options = ffi.new("uint32_t[2]", [API_VERSION, not self._writes_context_model])
        for handles in groups:
            nodes = ffi.new("uintptr_t[]", handles)
            api.EpGraphSupportInfo_AddNodesToFuse(support_info, nodes, len(handles), fusion_options)

    def _choose_groups(self, graph: int) -> list[list[int]]:
        parent = fetch(api.Graph_GetParentNode, graph)
        if parent and self._runs_whole(parent, graph):
            return []  # bodies are offered first, and their If or Loop can be claimed only if they are left alone
        reader = GraphReader(graph)
        model = reader.model
        converted = [node for node in model.graph if context_node.is_context_node(node) and node not in reader.refused]
        carving = Carving([], dict.fromkeys(model.graph, "no OpenCL device works"))
        if self.device is not None:
            carving = carve(
                model.graph, self.device.profile, self._options.cpu_nodes, reader.refused, is_body=bool(parent)
            )
        groups = [group for group in carving.groups if boundary(group)[1]]
        parts = [Part.of(extract(model, group)) for group in groups] + [context_node.unpack(node) for node in converted]
        groups += [[node] for node in converted]
        for observer in [] if parent else observers.on_carved.copy():
            observer(model, groups, {node: why for node, why in carving.reasons.items() if node not in converted})
        detach_weights(part.model for part in parts)
        self._claimed = {name: part for part in parts for name in part.output_names}
        return [[reader.handles[node] for node in group] for group in groups]

    def _runs_whole(self, parent: int, body: int) -> bool:
        if self.device is None:
            return False
        reader = GraphReader(body, only_node=parent)
        return not why_on_cpu(reader.model.graph[0], self.device.profile, self._options.cpu_nodes, reader.refused)

    def compile(self, fused_node: int) -> tuple[int, int]:
        """The custom op's table, and its EPContext node if the session writes a converted model."""
        if self._failure is not None:
            raise self._failure
        inputs, outputs = input_names(fused_node), output_names(fused_node)
        part = self._claimed[outputs[0]]
        for name in part.output_names:
            del self._claimed[name]
        _keep_outputs(part, outputs)
        options = self._options
        if part.precision is not None and not is_given("precision", self._given):
            options = replace(options, precision=part.precision)  # type: ignore[arg-type]
        slots = {name: slot for slot, name in enumerate(inputs)}
        subgraph = Subgraph(part.model, self.device, options)
        op = CustomOp(subgraph, [slots[name] for name in part.input_names])
        self._custom_ops.append(op)
        if not self._writes_context_model:
            return op.table.address, 0
        return op.table.address, _create_context_node(fetch_text(api.Node_GetName, fused_node), part, options)


def _open_or_warn(options: Options, required: bool) -> Device | None:
    """A device that was asked for by name is never silently replaced by the CPU."""
    try:
        device = open_device(options.device, options.cache_dir)
    except DeviceError as error:
        if required or options.device is not None or options.on_error == "raise":
            raise OptionError(str(error)) from error
        warn_of_fallback("the model has no OpenCL device", error)
        return None
    compiler.prestart(device, options)
    return device


def _keep_outputs(part: Part, names: list[str]) -> None:
    """Give the part exactly the fused node's outputs, in its order."""
    graph = part.model.graph
    by_name = dict(zip(part.output_names, graph.outputs, strict=True))
    graph.outputs.clear()
    graph.outputs.extend(by_name[name] for name in names)
    part.output_names = names


def _create_context_node(name: str, part: Part, options: Options) -> int:
    inputs, attributes = context_node.pack(part.model, options.precision)
    handles = [_create_attribute(key, value) for key, value in attributes.items()]
    texts = [[ffi.new("char[]", encode(text)) for text in names] for names in (inputs, part.output_names)]
    arrays = (ffi.new("char *[]", texts[0]), ffi.new("char *[]", texts[1]), ffi.new("uintptr_t[]", handles))
    counted = [argument for array in arrays for argument in (array, len(array))]
    return fetch(api.CreateNode, encode(context_node.OP_TYPE), encode(context_node.DOMAIN), encode(name), *counted)


def _create_attribute(name: str, value: str | int) -> int:
    if isinstance(value, int):
        return fetch(api.CreateOpAttr, encode(name), ffi.new("int64_t *", value), 1, _INT_ATTRIBUTE)
    return fetch(api.CreateOpAttr, encode(name), encode(value), len(encode(value)), _STRING_ATTRIBUTE)


@callback("! hhh")
def _get_capability(this: int, graph: int, support_info: int) -> int:
    providers[this].claim_nodes(graph, support_info)
    return 0


@callback("! hppnpp")
def _compile(this: int, graphs: Any, fused_nodes: Any, count: int, compute_infos: Any, context_nodes: Any) -> int:
    nodes, tables, written = (ffi.cast("uintptr_t *", array) for array in (fused_nodes, compute_infos, context_nodes))
    for index in range(count):
        tables[index], written[index] = providers[this].compile(nodes[index])
    return 0


@callback("! hh")
def _on_run_start(this: int, run_options: int) -> int:
    device_memory.uploads.device = providers[this].device
    return 0


_name = constant_text(EP_NAME)
_release_compute_infos = constant("v hhn", None)  # they go with their provider
