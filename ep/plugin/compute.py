"""One run of a custom op. Every microsecond here is paid on each inference, so calls are few and unwrapped."""

import math
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_int, c_int64, c_size_t
from functools import lru_cache
from typing import cast

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.common.immortal import immortal
from onnxruntime_ep_opencl.common.interrupts import pop_or_none
from onnxruntime_ep_opencl.device.copies import copy_on_device, to_array
from onnxruntime_ep_opencl.device.memory import DeviceBuffer, DeviceTensor, Tensor
from onnxruntime_ep_opencl.partition.frontend.support import in_place_pairs
from onnxruntime_ep_opencl.partition.graph.errors import InputError
from onnxruntime_ep_opencl.plugin import device_memory
from onnxruntime_ep_opencl.plugin.abi import api, error_from, ffi
from onnxruntime_ep_opencl.plugin.callbacks import Table, callback, constant
from onnxruntime_ep_opencl.runtime.subgraph import Subgraph, overlap

_MOST_REMEMBERED_VIEWS = 64
_custom_ops: dict[int, "CustomOp"] = immortal({})  # a session that outlives this module still reads their tables


class CustomOp:
    """A subgraph, and where ONNX Runtime keeps each of its inputs and outputs."""

    def __init__(self, subgraph: Subgraph, input_slots: Sequence[int], is_terminated: Callable[[], bool]) -> None:
        graph = subgraph.model.graph
        self.subgraph = subgraph
        self.inputs = list(zip(map(c_size_t, input_slots), _numpy_types(graph.inputs), strict=True))
        self.output_types = _numpy_types(graph.outputs)
        self.in_place = in_place_pairs(graph)
        self.is_terminated = is_terminated
        self.idle_calls: list[_Call] = []
        self.table = Table({1: _create_state, 2: _compute, 3: _release_state})
        _custom_ops[self.table.address] = self

    def run(self, context: int) -> None:
        call = pop_or_none(self.idle_calls) or _Call(self)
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
        self.is_terminated: Callable[[], bool] | None = op.is_terminated
        self._subgraph, self._inputs, self._output_types = op.subgraph, op.inputs, op.output_types
        self._context, self._in_place = c_size_t(), op.in_place
        self._output_slots = list(map(c_size_t, range(len(op.output_types))))
        self._by_buffer: dict[DeviceBuffer, list[DeviceTensor]] = {}
        """The inputs that are on the device."""
        self._tensors: list[Tensor] = []
        self._updates: dict[int, tuple[DeviceTensor, DeviceTensor]] = {}
        """For each output that is also an input: where it is computed, and where it goes once the run has succeeded."""
        self._value, self._address = c_size_t(), c_size_t()
        self._dimensions, self._rank = POINTER(c_int64)(), c_size_t()
        self._to_value, self._to_address = byref(self._value), byref(self._address)
        self._to_shape = byref(c_int()), byref(self._dimensions), byref(self._rank)
        self._get_input = api.quick["KernelContext_GetInput"]
        self._get_output = api.quick["KernelContext_GetOutput"]
        self._get_shape = api.quick["GetTensorElementTypeAndShapeDataReference"]
        self._get_address = api.quick["GetTensorData"]
        # Addresses recur from run to run. A view owns nothing, so a stale one is harmless until it matches again.
        self._views: dict[tuple[int, tuple[int, ...], np.dtype], np.ndarray] = {}

    def run(self, context: int) -> None:
        subgraph, handle = self._subgraph, self._context
        handle.value = context
        if subgraph.device is not None and subgraph.device.closed:
            subgraph.renew()
        value, to_value, dimensions, rank = self._value, self._to_value, self._dimensions, self._rank
        get_input, get_shape, view, (to_type, to_dimensions, to_rank) = (
            self._get_input,
            self._get_shape,
            self._view,
            self._to_shape,
        )
        inputs = self._tensors = []
        by_buffer = self._by_buffer = {}
        for slot, dtype in self._inputs:
            if status := get_input(handle, slot, to_value) or get_shape(value, to_type, to_dimensions, to_rank):
                raise error_from(status)
            shape = tuple(dimensions[:axes]) if (axes := rank.value) else ()
            inputs.append(tensor := view(shape, dtype, False))
            if type(tensor) is DeviceTensor:
                by_buffer.setdefault(tensor.buffer, []).append(tensor)
        subgraph.run(inputs, self)
        if self._updates:
            copy_on_device(list(self._updates.values()))
            self._updates.clear()
        self.placed.clear()
        inputs.clear()
        by_buffer.clear()

    def place(self, index: int, shape: Sequence[int]) -> Tensor:
        shape = tuple(shape)
        dimensions, rank = _as_dimensions(shape)
        if status := self._get_output(self._context, self._output_slots[index], dimensions, rank, self._to_value):
            raise InputError(str(error_from(status)))  # such as a bound output of another shape
        tensor = self._view(shape, self._output_types[index], True)
        if type(tensor) is DeviceTensor and self._would_clobber(index, tensor):
            room = DeviceBuffer(tensor.buffer.device, tensor.nbytes, recycled=True)
            temporary = DeviceTensor(room, 0, shape, tensor.dtype)
            self._updates[index] = (temporary, tensor)
            tensor = temporary
        self.placed.append(tensor)
        return tensor

    def _would_clobber(self, index: int, output: DeviceTensor) -> bool:
        sharers = self._by_buffer.get(output.buffer, ())
        if len(sharers) == 1 and index in self._in_place and self._tensors[self._in_place[index]] is sharers[0]:
            return output is not sharers[0] and output != sharers[0] and overlap(output, sharers[0])
        return any(overlap(output, other) for other in sharers)

    def _view(self, shape: tuple[int, ...], dtype: np.dtype, is_output: bool) -> Tensor:
        """The tensor in the OrtValue just fetched, without a copy. Any session can be given host and device tensors."""
        if status := self._get_address(self._value, self._to_address):
            raise error_from(status)
        address = self._address.value
        known = device_memory.recent.get(address)
        if known and known.shape == shape and known.dtype is dtype and known.buffer.device is self._subgraph.device:
            return known
        if 0 in shape:
            return np.empty(shape, dtype)
        if device_memory.holds(address):
            device = self._subgraph.device
            tensor = device_memory.tensor_at(address, shape, dtype, device, is_output)
            if device is None or tensor.buffer.device is device:
                return tensor
            return _refuse_output(tensor) if is_output else to_array(tensor)
        view = self._views.get((address, shape, dtype))
        if view is not None:
            return view
        if len(self._views) >= _MOST_REMEMBERED_VIEWS:
            self._views.clear()
        memory = ffi.buffer(ffi.cast("char *", address), math.prod(shape) * dtype.itemsize)
        view = self._views[address, shape, dtype] = np.ndarray(shape, dtype, memory)
        return view


@lru_cache(maxsize=_MOST_REMEMBERED_VIEWS)
def _as_dimensions(shape: tuple[int, ...]) -> tuple[object, c_size_t]:
    return (c_int64 * len(shape))(*shape), c_size_t(len(shape))


def _refuse_output(tensor: DeviceTensor) -> Tensor:
    if tensor.buffer.device.closed:
        raise InputError("an output is bound to a tensor whose device was retired or lost")
    raise InputError("an output is bound to a tensor on another OpenCL device than the session's")


@callback("! hhh")
def _compute(this: int, state: int, context: int) -> int:
    _custom_ops[this].run(context)
    return 0


_create_state = constant("! hhh", 0)
_release_state = constant("v hh", None)
