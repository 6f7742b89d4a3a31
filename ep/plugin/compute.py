"""One run of a custom op. Every microsecond here is paid on each inference, so calls are few and unwrapped."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import compress, count, repeat
from operator import is_not, ne
from typing import Any, NamedTuple, cast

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
from onnxruntime_ep_opencl.plugin.allocator import Habit, allocations, holds, recent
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
        self.habits = [Habit() for _ in graph.outputs]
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


class _Outputs(NamedTuple):
    """Some of a custom op's."""

    finder: OutputFinder
    types: list[np.dtype]
    habits: list[Habit]
    pasts: list[int]
    """The input that each may overwrite, or else -1."""


class _Call:
    """The working space of one run. It is reused unless the run fails, but never by two threads at once."""

    def __init__(self, op: CustomOp) -> None:
        self.placed: list[Tensor] = []
        self.is_terminated: Callable[[], bool] | None = op.is_terminated
        self._subgraph, self._input_types, self._output_types = op.subgraph, op.input_types, op.output_types
        self._context, self._in_place, self._habits = 0, op.in_place, op.habits
        self._input_finder = InputFinder(op.input_slots)
        self._outputs: dict[Sequence[int], _Outputs] = {}
        self._inputs: Sequence[Tensor] = ()
        self._updates: dict[int, tuple[DeviceTensor, DeviceTensor]] = {}
        """For each output that is also an input: where it is computed, and where it goes once the run has succeeded."""
        # Addresses recur from run to run. A view owns nothing, so a stale one is harmless until it matches again.
        self._views: dict[tuple[int, Shape, np.dtype], np.ndarray] = {}

    def run(self, context: int) -> None:
        subgraph, self._context = self._subgraph, context
        if subgraph.device is not None and subgraph.device.closed:
            subgraph.renew()
        self._inputs = self._tensors(*self._input_finder.find(context), self._input_types)
        subgraph.run(self._inputs, self)
        if self._updates:
            copy_on_device(list(self._updates.values()))
            self._updates.clear()
        self.placed, self._inputs = [], ()

    def place(self, numbers: Sequence[int], shapes: Sequence[Shape]) -> list[Tensor]:
        finder, types, habits, pasts = self._outputs.get(numbers) or self._add_outputs(numbers)
        tensors = self._tensors(finder.find(self._context, shapes), shapes, types, habits)
        if allocations:
            self._spare_inputs(numbers, tensors, pasts)
        self.placed += tensors
        return tensors

    def _add_outputs(self, numbers: Sequence[int]) -> _Outputs:
        if len(self._outputs) >= _MOST_REMEMBERED:
            self._outputs.clear()
        types, habits = [self._output_types[n] for n in numbers], [self._habits[n] for n in numbers]
        pasts = [self._in_place.get(number, -1) for number in numbers]
        found = self._outputs[numbers] = _Outputs(OutputFinder(numbers), types, habits, pasts)
        return found

    def _spare_inputs(self, numbers: Sequence[int], outputs: list[Tensor], pasts: Sequence[int]) -> None:
        """Replace each output that would clobber an input with a temporary tensor."""
        inputs = [*self._inputs, None]
        readers = Counter(filter(None, map(getattr, inputs, repeat("buffer"), repeat(None))))
        # Most are caches, each of which is the very tensor that it extends.
        are_suspect = map(is_not, outputs, map(inputs.__getitem__, pasts))
        for place in compress(count(), are_suspect) if readers.total() == len(readers) else range(len(outputs)):
            output = outputs[place]
            if type(output) is not DeviceTensor or output.buffer not in readers:
                continue
            if readers[output.buffer] == 1 and type(past := inputs[pasts[place]]) is DeviceTensor and past == output:
                continue
            if any(overlap(output, tensor) for tensor in self._inputs):
                room = DeviceBuffer(output.buffer.device, output.nbytes, recycled=True)
                outputs[place] = temporary = DeviceTensor(room, 0, output.shape, output.dtype)
                self._updates[numbers[place]] = temporary, output

    def _tensors(
        self,
        addresses: list[int],
        shapes: Sequence[Shape],
        types: list[np.dtype],
        habits: Sequence[Habit] | None = None,
    ) -> list[Tensor]:
        """Without copies. Any session can be given host and device tensors. Only outputs have `habits`."""
        tensors: list[Any] = list(map(recent.get, addresses))
        has_state = any(tensors)
        forms = map(getattr, tensors, repeat("form"), repeat(None))
        for n in compress(count(), map(ne, forms, zip(shapes, types, repeat(self._subgraph.device)))):
            # Without state, a caller may well switch from `run` to a binding, whose outputs must stay on the device.
            habit = habits[n] if habits and has_state else None
            tensors[n] = self._tensor(addresses[n], shapes[n], types[n], habits is not None, habit)
        return tensors

    def _tensor(self, address: int, shape: Shape, dtype: np.dtype, is_output: bool, habit: Habit | None) -> Tensor:
        if 0 in shape:
            return np.empty(shape, dtype)
        if holds(address):
            device = self._subgraph.device
            place = address, shape, dtype, device
            tensor = device_memory.output_at(*place, habit) if is_output else device_memory.input_at(*place)
            if device is None or isinstance(tensor, np.ndarray) or tensor.buffer.device is device:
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
