"""One run of a custom op. Every microsecond here is paid on each inference, so calls are few and unwrapped."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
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
from onnxruntime_ep_opencl.plugin.abi import ffi
from onnxruntime_ep_opencl.plugin.allocator import allocations, holds, recent
from onnxruntime_ep_opencl.plugin.callbacks import Table, callback, constant
from onnxruntime_ep_opencl.plugin.kernel_context import InputFinder, OutputFinder, Shape
from onnxruntime_ep_opencl.runtime.subgraph import Subgraph, overlap

_MOST_REMEMBERED = 64
_custom_ops: dict[int, "CustomOp"] = immortal({})  # a session that outlives this module still reads their tables


class CustomOp:
    """A subgraph, and where ONNX Runtime keeps each of its inputs and outputs."""

    def __init__(self, subgraph: Subgraph, input_slots: Sequence[int], is_terminated: Callable[[], bool]) -> None:
        graph = subgraph.model.graph
        self.subgraph = subgraph
        self.input_slots = input_slots
        self.input_types, self.output_types = _numpy_types(graph.inputs), _numpy_types(graph.outputs)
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
    """The working space of one run. It is reused unless the run fails, but never by two threads at once."""

    def __init__(self, op: CustomOp) -> None:
        self.placed: list[Tensor] = []
        self.is_terminated: Callable[[], bool] | None = op.is_terminated
        self._subgraph, self._input_types, self._output_types = op.subgraph, op.input_types, op.output_types
        self._context, self._in_place = 0, op.in_place
        self._input_finder = InputFinder(op.input_slots)
        self._output_finders: dict[Sequence[int], tuple[OutputFinder, list[np.dtype]]] = {}
        self._inputs: Sequence[Tensor] = ()
        self._updates: dict[int, tuple[DeviceTensor, DeviceTensor]] = {}
        """For each output that is also an input: where it is computed, and where it goes once the run has succeeded."""
        # Addresses recur from run to run. A view owns nothing, so a stale one is harmless until it matches again.
        self._views: dict[tuple[int, Shape, np.dtype], np.ndarray] = {}

    def run(self, context: int) -> None:
        subgraph, self._context = self._subgraph, context
        if subgraph.device is not None and subgraph.device.closed:
            subgraph.renew()
        self._inputs = self._tensors(*self._input_finder.find(context), self._input_types, False)
        subgraph.run(self._inputs, self)
        if self._updates:
            copy_on_device(list(self._updates.values()))
            self._updates.clear()
        self.placed, self._inputs = [], ()

    def place(self, numbers: Sequence[int], shapes: Sequence[Shape]) -> list[Tensor]:
        finder, types = self._output_finders.get(numbers) or self._add_finder(numbers)
        tensors = self._tensors(finder.find(self._context, shapes), shapes, types, True)
        if allocations:
            self._spare_inputs(numbers, tensors)
        self.placed += tensors
        return tensors

    def _add_finder(self, numbers: Sequence[int]) -> tuple[OutputFinder, list[np.dtype]]:
        if len(self._output_finders) >= _MOST_REMEMBERED:
            self._output_finders.clear()
        found = self._output_finders[numbers] = OutputFinder(numbers), [self._output_types[n] for n in numbers]
        return found

    def _spare_inputs(self, numbers: Sequence[int], outputs: list[Tensor]) -> None:
        """Replace each output that would clobber an input with a temporary tensor."""
        inputs, in_place = self._inputs, self._in_place
        readers = Counter([tensor.buffer for tensor in inputs if type(tensor) is DeviceTensor])
        for place, output in enumerate(outputs):
            if type(output) is not DeviceTensor or not (count := readers.get(output.buffer)):
                continue
            number = numbers[place]
            if count == 1 and number in in_place:
                past = inputs[in_place[number]]
                if past is output or (type(past) is DeviceTensor and past == output):
                    continue
            if any(overlap(output, tensor) for tensor in inputs):
                room = DeviceBuffer(output.buffer.device, output.nbytes, recycled=True)
                outputs[place] = temporary = DeviceTensor(room, 0, output.shape, output.dtype)
                self._updates[number] = temporary, output

    def _tensors(
        self, addresses: Sequence[int], shapes: Sequence[Shape], types: Sequence[np.dtype], are_outputs: bool
    ) -> list[Tensor]:
        """Without copies. Any session can be given host and device tensors."""
        device = self._subgraph.device
        return [
            known
            if (known := recent.get(address))
            and known.shape == shape
            and known.dtype is dtype
            and known.buffer.device is device
            else self._tensor(address, shape, dtype, are_outputs)
            for address, shape, dtype in zip(addresses, shapes, types, strict=False)
        ]

    def _tensor(self, address: int, shape: Shape, dtype: np.dtype, is_output: bool) -> Tensor:
        if 0 in shape:
            return np.empty(shape, dtype)
        if holds(address):
            device = self._subgraph.device
            tensor = device_memory.tensor_at(address, shape, dtype, device, is_output)
            if device is None or tensor.buffer.device is device:
                return tensor
            return _refuse_output(tensor) if is_output else to_array(tensor)
        view = self._views.get((address, shape, dtype))
        if view is not None:
            return view
        if len(self._views) >= _MOST_REMEMBERED + len(self._input_types) + len(self._output_types):
            self._views.clear()
        memory = ffi.buffer(ffi.cast("char *", address), math.prod(shape) * dtype.itemsize)
        view = self._views[address, shape, dtype] = np.ndarray(shape, dtype, memory)
        return view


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
