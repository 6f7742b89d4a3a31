"""A plan: a flat list of launches that ends in the graph's outputs, or in a read-back after which another begins."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import ERROR_FLAG
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Arithmetic, Buffer
from onnxruntime_ep_opencl.kernels_cl.target.profiles import Profile
from onnxruntime_ep_opencl.partition.frontend.lowering import Lowering
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, HostTensor, Input, Pointwise, Result, Shape, Tensor
from onnxruntime_ep_opencl.partition.plan.size_function import size_function
from onnxruntime_ep_opencl.partition.scheduler.constant_pool import pooled
from onnxruntime_ep_opencl.partition.scheduler.layouts import Storage
from onnxruntime_ep_opencl.partition.scheduler.memory_plan import assign_slots
from onnxruntime_ep_opencl.partition.scheduler.schedule import Schedule
from onnxruntime_ep_opencl.partition.scheduler.upload_overlap import upload_overlap_of
from onnxruntime_ep_opencl.partition.scheduler.weights import PrepackedWeight

_RECURSION_LIMIT = 10_000  # fused expressions are walked recursively, and are bounded well below this
_FEW_USERS = 3
InputValue = Callable[[int], np.ndarray]


@dataclass(frozen=True)
class Export:
    buffer: Buffer
    shape: Shape


def first_plan(
    model: ir.Model, shapes: Sequence[Sequence[int]], input_value: InputValue, profile: Profile, precision: Arithmetic
) -> Plan:
    lowering = Lowering(profile, precision)
    lowering.start(model, shapes)
    output_types = [value.dtype.numpy() for value in model.graph.outputs if value.dtype is not None]
    return Plan(lowering, input_value, output_types, {})


class Plan:
    """`sizes(numbers)` is None if a run does not fit. Otherwise it gives, in this order: each launch's groups, each
    launch's scalars, the bytes of each buffer in each slot, the elements of each buffer, each export's shape,
    and the samples and lines of its `overlap`.

    Unless the plan `is_last`, its exports are `read_backs` tensors for the host, and then the operands of its `loop`.
    """

    def __init__(
        self, lowering: Lowering, input_value: InputValue, output_types: list[np.dtype], ready: Mapping[Tensor, Storage]
    ) -> None:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))
        lowering.advance(input_value)
        self._lowering, self._output_types = lowering, output_types
        self.value_inputs, self.errors = lowering.value_inputs, lowering.errors
        self.takes_addresses = lowering.profile.takes_addresses
        self.is_last = not lowering.pending
        self.loop, self.read_backs = lowering.loop, len(lowering.needed)
        wanted = lowering.outputs() if self.is_last else [*lowering.needed, *(self.loop.operands if self.loop else ())]
        types = output_types if self.is_last and output_types else [tensor.dtype for tensor in wanted]
        exported = [_exportable(tensor, dtype) for tensor, dtype in zip(wanted, types, strict=True)]
        alive = [] if self.is_last else lowering.alive()
        kept = [
            tensor for tensor in alive if not isinstance(tensor, Constant | HostTensor | Input) and _has_data(tensor)
        ]
        schedule = Schedule(dict(zip(exported, types, strict=True)), kept, ready, lowering.profile)

        launches = [launch for launch in schedule.launches if launch[0].groups != 0]
        self.kernels, weights = [kernel for kernel, _, _ in launches], schedule.weights.by_buffer
        if not lowering.profile.is_cpu:
            self.kernels, weights = pooled(self.kernels, weights)
        self.launches = [(kernel, nodes) for kernel, (_, nodes, _) in zip(self.kernels, launches, strict=True)]
        self.exports = [Export(schedule.storages[tensor].buffer, tensor.shape) for tensor in exported]
        self.export_types = [export.buffer.dtype for export in self.exports]
        used = dict.fromkeys(buffer for kernel in self.kernels for buffer in kernel.buffers)
        self.weights = {buffer: weight for buffer, weight in weights.items() if buffer in used}
        self.packers = {
            weight.packer.kernel.source for weight in self.weights.values() if isinstance(weight, PrepackedWeight)
        }
        """The sources that its weights need."""
        inputs = {
            t: s for t, s in schedule.storages.items() if isinstance(t, Input) and t not in ready and s.buffer in used
        }
        self.inputs = [(tensor.number, storage.buffer) for tensor, storage in inputs.items()]
        self.overlap = None
        if lowering.profile.overlaps_uploads and (batches := [tensor for tensor in inputs if tensor.rank]):
            largest = max(batches, key=lambda tensor: ix.size_hint(tensor.size))
            self.overlap = upload_overlap_of(
                [(k, sweep) for k, _, sweep in launches], inputs[largest].buffer, largest.shape[0]
            )
        self._kept = {**ready, **{tensor: schedule.storages[tensor] for tensor in kept}}
        if not self.is_last:
            self._kept.update(inputs.items())
        self.inherited = {storage.buffer for storage in ready.values()}
        self.checks_indices = ERROR_FLAG in used
        self.zeroed = [buffer for buffer in used if buffer.zeroed]

        self.streamed = self._streamed() if self.takes_addresses and self.is_last else set()
        """Buffers that are better left in host memory than copied, if they are small."""

        late = dict.fromkeys([*(export.buffer for export in self.exports), *(s.buffer for s in self._kept.values())])
        own = {b: None for b in used | late if not (b.zeroed or b in self.weights or b in self.inherited)}
        peek = lowering.guards.peek
        early = [buffer for _, buffer in self.inputs]
        self.slots = assign_slots(
            self.kernels, own, early, late, lambda b: peek(b.nbytes), len(self.overlap.lines) if self.overlap else 0
        )
        self.sizes = size_function(
            lowering.pattern,
            lowering.guards.recorded,
            [
                [kernel.groups for kernel in self.kernels],
                [kernel.scalars for kernel in self.kernels],
                [list(dict.fromkeys(b.nbytes for b in slot)) for slot in self.slots],
                list(dict.fromkeys(buffer.size for buffer in used | late)),
                [export.shape for export in self.exports],
                [self.overlap.samples, self.overlap.lines] if self.overlap else [0, []],
            ],
        )

    def _streamed(self) -> set[Buffer]:
        """Each launch would wait for the bus, and only one of two equal outputs could be computed in place."""
        users = Counter(buffer for kernel in self.kernels for buffer in kernel.buffers)
        exports = Counter(export.buffer for export in self.exports)
        busy = {buffer for kernel in self.kernels for buffer in kernel.buffers if not kernel.streams(buffer)}
        return {b for b, count in users.items() if count <= _FEW_USERS and exports[b] <= 1} - busy - self.inherited

    def continued(self, numbers: Sequence[int], values: Sequence[np.ndarray], input_value: InputValue) -> Plan:
        """The plan that goes on after a run with these `numbers` has read back `values`."""
        return Plan(self._lowering.resumed(numbers, values), input_value, self._output_types, self._kept)

    def for_iteration(self, shapes: Sequence[Sequence[int]], input_value: InputValue) -> Plan:
        """The first plan of the loop's body. Its outputs keep the types that they are computed in."""
        assert self.loop
        lowering = Lowering(self._lowering.profile, self._lowering.precision)
        lowering.start_iteration(self.loop, shapes)
        return Plan(lowering, input_value, [], {})


def _has_data(tensor: Tensor) -> bool:
    """A map of sizes and constants alone is computed again where it is used."""
    return not isinstance(tensor, Pointwise) or not all(
        isinstance(source, Constant | HostTensor) for source in tensor.sources
    )


def _exportable(tensor: Tensor, dtype: np.dtype) -> Tensor:
    """A copy that can be stored row-major. It joins the kernel that computes `tensor`, if there is one."""
    if isinstance(tensor, Result) and tensor.stored_type == dtype:
        return tensor
    return Pointwise(tensor.shape, lambda *at: tensor[at], inverse=lambda at: at, order=range(tensor.rank))
