"""The provider of one session, from its start to its release."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from onnxruntime_ep_opencl.common.fallback_warning import warn_of_fallback
from onnxruntime_ep_opencl.common.options import OptionError, Options
from onnxruntime_ep_opencl.common.threads import Background, uninterrupted
from onnxruntime_ep_opencl.plugin import allocator
from onnxruntime_ep_opencl.plugin.abi import API_VERSION, EP_NAME, api, fetch_list, fetch_text, ffi
from onnxruntime_ep_opencl.plugin.callbacks import Table, callback, constant, constant_text
from onnxruntime_ep_opencl.plugin.profiler import create_profiler
from onnxruntime_ep_opencl.plugin.replaced_weights import ReplacedWeights
from onnxruntime_ep_opencl.plugin.starting import LoaderError, start

if TYPE_CHECKING:
    from onnxruntime_ep_opencl.device.device import Device
    from onnxruntime_ep_opencl.plugin.claims import Claims

_OPTION_PREFIX = f"ep.{EP_NAME.lower()}."
IDENTIFY_KEY = f"{_OPTION_PREFIX}identify"
"""A dynamic option, which makes a session's provider note itself in `identified`."""
_SET_DYNAMIC_OPTIONS, _ON_RUN_START, _ON_RUN_END, _SYNC, _CREATE_PROFILER = 7, 8, 9, 15, 16
providers: dict[int, Provider] = {}


class _Identified(threading.local):
    address = 0


identified = _Identified()


class Provider:
    def __init__(self, config: Mapping[str, str], replaced: ReplacedWeights, device_tensors: bool) -> None:
        self._replaced = replaced
        self._writes_context_model = config.get("ep.context_enable") == "1"
        self.device_tensors = device_tensors
        self._given = {
            key.removeprefix(_OPTION_PREFIX): config[key] for key in config if key.startswith(_OPTION_PREFIX)
        }
        self._given.pop("device_id", None)  # ONNX Runtime's own option
        self._starting: Background[Background[Device]] | None = Background(partial(start, self._given))
        self.device: Device | None = None
        self.claims: Claims | None = None
        # ONNX Runtime hides a failure to create a provider or to claim nodes, so it is kept and raised by `compile`.
        self._failure: Exception | None = None
        functions = {1: _name, 2: _get_capability, 3: _compile, 4: _release_compute_infos, _SYNC: _synchronize}
        functions |= {_SET_DYNAMIC_OPTIONS: _identify, _CREATE_PROFILER: create_profiler}
        if device_tensors:
            functions |= {_ON_RUN_START: _on_run_start, _ON_RUN_END: _on_run_end}
        self.table = Table(functions)
        providers[self.table.address] = self

    def release(self) -> None:
        del providers[self.table.address]
        self._replaced.release()
        if self.claims is not None:
            self.claims.release()

    def _finish_starting(self) -> None:
        starting, self._starting = self._starting, None
        if starting is None:
            return
        try:
            opening = starting.result()
        except LoaderError as error:
            return self._go_without_a_device(error)
        from onnxruntime_ep_opencl.device.device import DeviceError
        from onnxruntime_ep_opencl.plugin.claims import Claims

        try:
            self.device = opening.result()
        except DeviceError as error:
            self._go_without_a_device(error)
        self.claims = Claims(self._given, self.device, self._replaced, self.device_tensors, self._writes_context_model)

    def _go_without_a_device(self, error: Exception) -> None:
        options = Options.resolve(self._given)
        # A device that was asked for by name is never silently replaced by the CPU.
        if self.device_tensors or options.device is not None or options.on_error == "raise":
            raise OptionError(str(error)) from error
        warn_of_fallback("the model has no OpenCL device", error)

    def claim_nodes(self, graph: int, support_info: int) -> None:
        if self._failure is None:
            try:
                self._finish_starting()
                groups = self.claims.groups_in(graph) if self.claims else []
            except Exception as error:
                self._failure = error
            if self.claims and (self.claims.cpu_ports.ports or self.claims.has_loops):
                self.table.set(_ON_RUN_START, _on_run_start)
                self.table.set(_ON_RUN_END, _on_run_end)
        if self._failure is not None:
            nodes = fetch_list(api.Graph_GetNumNodes, api.Graph_GetNodes, graph)
            unassigned = [node for node in nodes if not fetch_text(api.Node_GetEpName, node)]
            groups = [(unassigned[:1], False)] if unassigned else []
        for handles, keeps_weights in groups:
            fusion_options = ffi.new("uint32_t[2]", [API_VERSION, not keeps_weights])
            nodes = ffi.new("uintptr_t[]", handles)
            api.EpGraphSupportInfo_AddNodesToFuse(support_info, nodes, len(handles), fusion_options)

    def compile(self, fused_node: int) -> tuple[int, int]:
        if self._failure is not None:
            raise self._failure
        assert self.claims is not None
        return self.claims.compile(fused_node)


@callback("! hhh")
def _get_capability(this: int, graph: int, support_info: int) -> int:
    provider = providers[this]
    uninterrupted(lambda: provider.claim_nodes(graph, support_info))
    if provider.device_tensors:
        allocator.copies.device = provider.device
    return 0


@callback("! hppnpp")
def _compile(this: int, graphs: Any, fused_nodes: Any, count: int, compute_infos: Any, context_nodes: Any) -> int:
    nodes, tables, written = (ffi.cast("uintptr_t *", array) for array in (fused_nodes, compute_infos, context_nodes))

    def compile_all() -> None:
        for index in range(count):
            tables[index], written[index] = providers[this].compile(nodes[index])

    uninterrupted(compile_all)
    return 0


@callback("! hh")
def _on_run_start(this: int, run_options: int) -> int:
    provider = providers[this]
    if provider.claims and provider.claims.has_loops:
        provider.claims.runs.start(run_options)
    if provider.device_tensors:
        allocator.copies.device, allocator.copies.are_in_a_run = provider.device, True
    if allocator.allocations and provider.claims and provider.claims.cpu_ports.ports:
        provider.claims.cpu_ports.start_run()
    return 0


@callback("! hhb")
def _on_run_end(this: int, run_options: int, waits: bool) -> int:
    allocator.copies.are_in_a_run = False
    if claims := providers[this].claims:
        claims.runs.end()
        claims.cpu_ports.end_run()
    return 0


@callback("! h")
def _synchronize(this: int) -> int:
    if (device := providers[this].device) is not None:
        from onnxruntime_ep_opencl.plugin import device_memory  # too slow to import for every `register()`

        device_memory.synchronize(device)
    return 0


@callback("! hppn")
def _identify(this: int, keys: Any, values: Any, count: int) -> int:
    identified.address = this
    return 0


_name = constant_text(EP_NAME)
_release_compute_infos = constant("v hhn", None)  # they go with their provider
