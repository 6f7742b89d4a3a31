"""The sessions behind stages, and the values that one pass carries from each to the next."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from onnxruntime_ep_opencl.api.capture_graph import capture_graph
from onnxruntime_ep_opencl.api.device_tensors import bind_output, copy_to, to_host
from onnxruntime_ep_opencl.api.registration import session_options
from onnxruntime_ep_opencl.common.cpu_provider import cpu_options, open_session
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.device.devices import open_device
from onnxruntime_ep_opencl.partition.graph.rewrite import make_plain
from onnxruntime_ep_opencl.partition.graph.staging import StagePlan, plan_stages
from onnxruntime_ep_opencl.plugin.allocator import VENDOR_ID, uploading_to


@dataclass
class Pass:
    values: dict[str, ort.OrtValue] = field(default_factory=dict)
    shapes: dict[str, Sequence[int]] = field(default_factory=dict)
    failure: str | None = None

    def clear(self) -> None:
        self.values.clear()
        self.shapes.clear()


class StageSessions:
    def __init__(
        self, model: ir.Model, stages: Sequence[Sequence[str]], state: Mapping[str, str], options: Mapping[str, Any]
    ) -> None:
        resolved = Options.resolve(options)
        self._device = open_device(resolved.device, resolved.cache_dir)
        model.graph.sort()
        make_plain(model)
        _add_types(model, options)
        self.plans = plan_stages(model, stages)
        self.state = dict(state)
        self._input_types = {value.name: value.dtype for value in model.graph.inputs}
        asked = {name for plan in self.plans for name in plan.asked}
        for name, successor in state.items():
            if name not in self._input_types or successor not in asked:
                raise ValueError(f"state must map an input to a value that a stage lists: {name!r}, {successor!r}")
        self._fixed = {
            name: value.const_value.numpy()
            for name, value in model.graph.initializers.items()
            if value.const_value is not None and (name in asked or value.is_graph_input())
        }
        """The initializers that a stage returns, or that are defaults of inputs."""
        self._sessions = [_open(plan, options) for plan in self.plans]
        self._state_values: dict[str, ort.OrtValue] = {}
        self._latest = Pass()

    def pick_inputs(self, index: int, offered: Mapping[str, Any], has_state: Collection[str]) -> dict[str, Any]:
        """Those of the offered inputs that a stage reads."""
        for name in offered:
            if name not in self._input_types:
                raise ValueError(f"the model has no input named {name!r}")
        needed = self.plans[index].first_reads
        for name in needed:
            if name not in offered and name not in has_state and name not in self._fixed:
                raise ValueError(f"stage {index} needs the input {name!r}")
        return {name: offered[name] for name in needed if name in offered}

    def run(self, index: int, current: Pass, inputs: Mapping[str, Any]) -> list[Any]:
        plan, values = self.plans[index], current.values
        if index == 0:
            self._latest.clear()
            self._latest = current
            values.update(self._state_values)  # the whole pass sees the state as it was at its start
        for name in plan.first_reads:
            if name in inputs or name not in values:
                values[name] = self._take(name, inputs.get(name, self._fixed.get(name)), plan)
                if name in self.state:
                    self._state_values[name] = values[name]
        if self._sessions[index][0] is not None:
            with uploading_to(self._device):
                self._run_session(index, current)
        for name, successor in self.state.items():
            if successor in plan.asked:
                self._state_values[name] = values[successor]
        results = [self._result(name, values) for name in plan.asked]
        current.shapes.update({name: values[name].shape() for name in plan.keeps_shapes if name in values})
        for name in values.keys() - plan.keeps:
            del values[name]
        return results

    def _take(self, name: str, given: Any, plan: StagePlan) -> ort.OrtValue:
        """An input that outlasts its stage is uploaded, once, so that the caller may change the array."""
        if isinstance(given, ort.OrtValue):
            return given
        if given is None:
            raise ValueError(f"the state {name!r} has no value, because the stage that was given it did not run")
        dtype = self._input_types[name]
        array = np.asarray(given, None if hasattr(given, "dtype") or dtype is None else dtype.numpy(), order="C")
        if name in plan.keeps or name in self.state:
            return copy_to(self._device, array)
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, int(ir.DataType.from_numpy(array.dtype)))

    def _run_session(self, index: int, current: Pass) -> None:
        plan, (session, on_device) = self.plans[index], self._sessions[index]
        binding = session.io_binding()
        for name in (declared.name for declared in session.get_inputs()):
            if name in plan.shape_inputs:
                binding.bind_cpu_input(name, np.empty((0, *current.shapes[plan.shape_inputs[name]]), np.float32))
            else:
                binding.bind_ortvalue_input(name, current.values[name])
        for name, stays in on_device.items():
            if stays:
                bind_output(binding, name)
            else:
                binding.bind_output(name)
        session.run_with_iobinding(binding)
        current.values.update(zip(on_device, binding.get_outputs(), strict=True))

    def _result(self, name: str, values: Mapping[str, ort.OrtValue]) -> Any:
        if name not in values:
            return self._fixed[name].copy()
        return values[name] if name in self.state.values() else to_host(values[name])


def _open(plan: StagePlan, provider_options: Mapping[str, Any]) -> tuple[Any, dict[str, bool]]:
    """A stage's session, and for each of its outputs whether the device computes it."""
    if plan.model is None:
        return None, {}
    session = open_session(plan.model, session_options(cpu_options(), device_tensors=True, **provider_options))
    plan.model = None
    places = zip(session.get_outputs(), session.get_output_memory_infos(), strict=True)
    return session, {output.name: memory.device_vendor_id == VENDOR_ID for output, memory in places}


def _add_types(model: ir.Model, provider_options: Mapping[str, Any]) -> None:
    """A value that passes between stages becomes a model's input, and needs a type."""
    seen = ir.convenience.create_value_mapping(capture_graph(model, provider_options, optimize=False).model.graph)
    for value in (value for node in model.graph for value in node.outputs):
        if value.name in seen and seen[value.name].type is not None:
            value.type, value.shape = seen[value.name].type, seen[value.name].shape
