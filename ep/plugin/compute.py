"""One run of a custom op. Every microsecond here is paid on each inference, so calls are few and unwrapped."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import cast

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.common.immortal import immortal
from onnxruntime_ep_opencl.device.memory import DeviceBuffer, DeviceTensor
from onnxruntime_ep_opencl.partition.frontend.support import in_place_pairs
from onnxruntime_ep_opencl.partition.graph.errors import InputError
from onnxruntime_ep_opencl.plugin import device_memory
from onnxruntime_ep_opencl.plugin.abi import api, error_from, ffi
from onnxruntime_ep_opencl.plugin.callbacks import Table, callback, constant
from onnxruntime_ep_opencl.runtime.subgraph import Subgraph, Tensor, overlap, to_array

_MOST_REMEMBERED_VIEWS = 64
_custom_ops: dict[int, "CustomOp"] = immortal({})  # a session that outlives this module still reads their tables


class CustomOp:
    """A subgraph, and where ONNX Runtime keeps each of its inputs and outputs."""

    def __init__(self, subgraph: Subgraph, input_slots: Sequence[int]) -> None:
        graph = subgraph.model.graph
        self.subgraph = subgraph
        self.inputs = list(zip(input_slots, _numpy_types(graph.inputs), strict=True))
        self.output_types = _numpy_types(graph.outputs)
        self.in_place = in_place_pairs(graph)
        self.idle_calls: list[_Call] = []
        self.table = Table({1: _create_state, 2: _compute, 3: _release_state})
        _custom_ops[self.table.address] = self

    def run(self, context: int) -> None:
        try:
            call = self.idle_calls.pop()
        except IndexError:
            call = _Call(self)
        call.run(context)
        self.idle_calls.append(call)

    def release(self) -> None:
        del _custom_ops[self.table.address]
        self.subgraph.release()


def _numpy_types(values: Sequence[ir.Value]) -> list[np.dtype]:
    return [cast(ir.DataType, value.dtype).numpy() for value in values]


class _Call:
    """The working space of one run. It is reused, but never by two threads at once."""

    def __init__(self, op: CustomOp) -> None:
        self.placed: list[Tensor] = []
        self._subgraph, self._inputs, self._output_types = op.subgraph, op.inputs, op.output_types
        self._context, self._in_place = 0, op.in_place
        self._by_buffer: dict[DeviceBuffer, list[DeviceTensor]] = {}
        """The inputs that are on the device."""
        self._tensors: list[Tensor] = []
        self._updates: dict[int, tuple[DeviceTensor, DeviceTensor]] = {}
        """For each output that is also an input: where it is computed, and where it goes once the run has succeeded."""
        self._value, self._address = ffi.new("uintptr_t *"), ffi.new("uintptr_t *")
        self._type, self._dimensions, self._rank = ffi.new("int *"), ffi.new("int64_t **"), ffi.new("size_t *")
        self._get_input = api.unchecked["KernelContext_GetInput"]
        self._get_output = api.unchecked["KernelContext_GetOutput"]
        self._get_shape = api.unchecked["GetTensorElementTypeAndShapeDataReference"]
        self._get_address = api.unchecked["GetTensorData"]
        # Addresses recur from run to run. A view owns nothing, so a stale one is harmless until it matches again.
        self._views: dict[tuple[int, tuple[int, ...], np.dtype], np.ndarray] = {}

    def run(self, context: int) -> None:
        self._context = context
        value, kind, dimensions, rank = self._value, self._type, self._dimensions, self._rank
        get_input, get_shape, view, unpack = self._get_input, self._get_shape, self._view, ffi.unpack
        inputs = self._tensors = []
        by_buffer = self._by_buffer = {}
        for slot, dtype in self._inputs:
            if status := get_input(context, slot, value) or get_shape(handle := value[0], kind, dimensions, rank):
                raise error_from(status)
            shape = tuple(unpack(dimensions[0], axes)) if (axes := rank[0]) else ()
            inputs.append(tensor := view(handle, shape, dtype, to_array))
            if type(tensor) is DeviceTensor:
                by_buffer.setdefault(tensor.buffer, []).append(tensor)
        self._subgraph.run(inputs, self)
        while self._updates:
            device_memory.copy_on_device(*self._updates.popitem()[1])
        self.placed.clear()
        inputs.clear()
        by_buffer.clear()

    def place(self, index: int, shape: Sequence[int]) -> Tensor:
        shape = tuple(shape)
        if status := self._get_output(self._context, index, _as_dimensions(shape), len(shape), self._value):
            raise error_from(status)
        tensor = self._view(self._value[0], shape, self._output_types[index], _refuse_output)
        if type(tensor) is DeviceTensor and self._would_clobber(index, tensor):
            temporary = DeviceTensor(DeviceBuffer(tensor.buffer.device, tensor.nbytes), 0, shape, tensor.dtype)
            self._updates[index] = (temporary, tensor)
            tensor = temporary
        self.placed.append(tensor)
        return tensor

    def _would_clobber(self, index: int, output: DeviceTensor) -> bool:
        sharers = self._by_buffer.get(output.buffer, ())
        if len(sharers) == 1 and index in self._in_place and self._tensors[self._in_place[index]] is sharers[0]:
            return output is not sharers[0] and output != sharers[0] and overlap(output, sharers[0])
        return any(overlap(output, other) for other in sharers)

    def _view(self, value: int, shape: tuple[int, ...], dtype: np.dtype, if_elsewhere: Callable[..., Tensor]) -> Tensor:
        """The tensor in an OrtValue, without a copy. Any session can be given host and device tensors."""
        if status := self._get_address(value, self._address):
            raise error_from(status)
        address = self._address[0]
        known = device_memory.recent.get(address)
        if known and known.shape == shape and known.dtype is dtype and known.buffer.device is self._subgraph.device:
            return known
        if 0 in shape:
            return np.empty(shape, dtype)
        if device_memory.holds(address):
            device = self._subgraph.device
            tensor = device_memory.tensor_at(address, shape, dtype, device)
            return tensor if device is None or tensor.buffer.device is device else if_elsewhere(tensor)
        view = self._views.get((address, shape, dtype))
        if view is not None:
            return view
        if len(self._views) >= _MOST_REMEMBERED_VIEWS:
            self._views.clear()
        memory = ffi.buffer(ffi.cast("char *", address), math.prod(shape) * dtype.itemsize)
        view = self._views[address, shape, dtype] = np.ndarray(shape, dtype, memory)
        return view


@lru_cache(maxsize=_MOST_REMEMBERED_VIEWS)
def _as_dimensions(shape: tuple[int, ...]) -> object:
    return ffi.new("int64_t[]", shape)


def _refuse_output(tensor: Tensor) -> Tensor:
    raise InputError("an output is bound to a tensor on another OpenCL device than the session's")


@callback("! hhh")
def _compute(this: int, state: int, context: int) -> int:
    _custom_ops[this].run(context)
    return 0


_create_state = constant("! hhh", 0)
_release_state = constant("v hh", None)
