"""Makes a plan, and keeps what is needed to make the plans that follow it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.kernels_cl.backends.protocol import backend_of
from onnxruntime_ep_opencl.kernels_cl.codegen.arguments import within_argument_limit
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import ERROR_FLAG, Kernel
from onnxruntime_ep_opencl.kernels_cl.codegen.sharing import with_shared_code
from onnxruntime_ep_opencl.kernels_cl.generic.loop import iteration_variable
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Arithmetic, Buffer
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.partition.frontend.lowering import Lowering
from onnxruntime_ep_opencl.partition.ir.loop import Loop
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, HostTensor, Input, Pointwise, Result, Tensor
from onnxruntime_ep_opencl.partition.plan.plan import Plan
from onnxruntime_ep_opencl.partition.plan.size_function import size_function
from onnxruntime_ep_opencl.partition.scheduler.constant_pool import pooled
from onnxruntime_ep_opencl.partition.scheduler.footprints import footprint_of
from onnxruntime_ep_opencl.partition.scheduler.layouts import Storage
from onnxruntime_ep_opencl.partition.scheduler.memory_plan import assign_slots
from onnxruntime_ep_opencl.partition.scheduler.schedule import Launch, Schedule
from onnxruntime_ep_opencl.partition.scheduler.small_loops import Body, in_one_kernel
from onnxruntime_ep_opencl.partition.scheduler.upload_overlap import upload_overlap_of
from onnxruntime_ep_opencl.partition.scheduler.weights import AnyWeight, PrepackedWeight

_FEW_USERS = 3
_MANY_OUTPUTS = 8
type InputValue = Callable[[int], np.ndarray]


def first_plan(
    model: ir.Model, shapes: Sequence[Sequence[int]], input_value: InputValue, profile: Profile, precision: Arithmetic
) -> tuple[Plan, Planner | None]:
    """The plan for inputs like these and, unless it is the last, the planner that goes on from its end."""
    # Only a user who asks for fp16 gets sums in float16. A float16 model by itself accumulates in float32.
    lowering = Lowering(replace(profile, halves=profile.halves and precision == "fp16"), precision)
    lowering.start(model, shapes)
    output_types = [value.dtype.numpy() for value in model.graph.outputs if value.dtype is not None]
    return _plan(lowering, input_value, output_types, {})


class Planner:
    """Planning as it stood at the end of one plan. It can be resumed any number of times, by one thread at a time."""

    def __init__(self, lowering: Lowering, output_types: list[np.dtype], kept: Mapping[Tensor, Storage]) -> None:
        self._lowering, self._output_types, self._kept = lowering, output_types, kept

    def continued(
        self, numbers: Sequence[int], values: Sequence[np.ndarray], input_value: InputValue
    ) -> tuple[Plan, Planner | None]:
        """The plan that goes on after a run with these `numbers` has read back `values`."""
        return _plan(self._lowering.resumed(numbers, values), input_value, self._output_types, self._kept)

    def for_iteration(self, shapes: Sequence[Sequence[int]], input_value: InputValue) -> tuple[Plan, Planner | None]:
        """The first plan of the region. Its outputs keep the types that they are computed in."""
        loop = self._lowering.loop
        assert loop
        lowering = Lowering(self._lowering.profile, self._lowering.precision)
        if isinstance(loop, Loop) and len(shapes) > len(loop.likely_inputs):
            return _plan_for(lowering, _many_iterations(lowering, loop, shapes), [], {}, is_last=True)
        lowering.start_iteration(loop, shapes)
        return _plan(lowering, input_value, [], {})


def _many_iterations(lowering: Lowering, loop: Loop, shapes: Sequence[Sequence[int]]) -> Sequence[Tensor]:
    """Nothing, if the iterations must run one by one."""
    iteration = iteration_variable()
    state, left = lowering.start_iterations(loop, shapes, iteration)
    lowering.advance(None)
    if lowering.pending or lowering.value_inputs:
        return []
    outputs = lowering.outputs()
    body = Body(iteration, left, state, outputs[: len(state)], outputs[len(state) :], loop.has_condition)
    return in_one_kernel(body, lowering.guards, lowering.profile)


def _plan(
    lowering: Lowering, input_value: InputValue, output_types: list[np.dtype], ready: Mapping[Tensor, Storage]
) -> tuple[Plan, Planner | None]:
    lowering.advance(input_value)
    loop, is_last = lowering.loop, not lowering.pending
    wanted = lowering.outputs() if is_last else [*lowering.needed, *(loop.operands if loop else ())]
    return _plan_for(lowering, wanted, output_types, ready, is_last)


def _plan_for(
    lowering: Lowering,
    wanted: Sequence[Tensor],
    output_types: list[np.dtype],
    ready: Mapping[Tensor, Storage],
    is_last: bool,
) -> tuple[Plan, Planner | None]:
    profile = lowering.profile
    types = output_types if is_last and output_types else [tensor.dtype for tensor in wanted]
    exported = [_exportable(tensor, dtype) for tensor, dtype in zip(wanted, types, strict=True)]
    alive = [] if is_last else lowering.alive()
    later = [tensor for tensor in alive if not isinstance(tensor, Constant | HostTensor | Input) and _has_data(tensor)]
    schedule = Schedule(dict(zip(exported, types, strict=True)), later, ready, profile)

    launches, weights = _finished(schedule, profile)
    kernels = [launch.kernel for launch in launches]
    exports = [schedule.storages[tensor].buffer for tensor in exported]
    used = dict.fromkeys(buffer for kernel in kernels for buffer in kernel.buffers)
    weights = {buffer: weight for buffer, weight in weights.items() if buffer in used}
    inputs = {
        t: s for t, s in schedule.storages.items() if isinstance(t, Input) and t not in ready and s.buffer in used
    }
    found = ((storage.buffer, footprint_of(x, schedule.readers[x])) for x, storage in inputs.items())
    may_go_in_parts = is_last and not profile.works_in_host_arrays
    footprints = {buffer: footprint for buffer, footprint in found if footprint} if may_go_in_parts else {}
    overlap = None
    if profile.overlaps_uploads and (batches := [tensor for tensor in inputs if tensor.rank]):
        largest = max(batches, key=lambda tensor: size_hint(tensor.size))
        overlap = upload_overlap_of([(k, sweep) for k, _, sweep in launches], inputs[largest].buffer, largest.shape[0])
    kept = {**ready, **{tensor: schedule.storages[tensor] for tensor in later}}
    if not is_last:
        kept.update(inputs.items())
    inherited = {storage.buffer for storage in ready.values()}

    early = [storage.buffer for storage in inputs.values()]
    late = dict.fromkeys([*exports, *(storage.buffer for storage in kept.values())])
    own = {b: None for b in used | late if not (b.zeroed or b in weights or b in inherited)}
    peek = lowering.guards.peek
    ends, repeated = {*early, *exports}, len(overlap.lines) if overlap else 0
    # Caches usually stay in the caller's tensors. If other buffers used their slots, each layer would keep one.
    pools = [own.keys() - ends, own.keys() & ends] if len(exports) >= _MANY_OUTPUTS else [own.keys()]
    slots = [s for pool in pools for s in assign_slots(kernels, pool, early, late, lambda b: peek(b.nbytes), repeated)]
    sizes = [
        [kernel.groups for kernel in kernels],
        [kernel.scalars for kernel in kernels],
        [
            list(dict.fromkeys(b.nbytes for b in slot if b not in without)) or [0]
            for without in ((), ends)
            for slot in slots
        ],
        list(dict.fromkeys(buffer.size for buffer in used | late)),
        [tensor.shape for tensor in exported],
        [overlap.samples, overlap.lines] if overlap else [0, []],
        [footprint.ranges for footprint in footprints.values()],
        [(kernel.parts.most_groups, kernel.parts.legs) for kernel in kernels if kernel.parts],
    ]
    firsts: dict[Buffer, int] = {}
    plan = Plan(
        kernels=kernels,
        launches=[(launch.kernel, launch.nodes) for launch in launches],
        takes_addresses=profile.takes_addresses,
        works_in_host_arrays=profile.works_in_host_arrays,
        sizes=size_function(lowering.pattern, lowering.checked, lowering.guards.recorded, sizes),
        value_inputs=tuple(lowering.value_inputs),
        input_numbers=[tensor.number for tensor in inputs],
        input_buffers=early,
        footprints=footprints,
        export_buffers=exports,
        free_exports=[firsts.setdefault(b, n) == n and b not in inherited for n, b in enumerate(exports)],
        export_types=[buffer.dtype for buffer in exports],
        weights=weights,
        packers={weight.packer.kernel.source for weight in weights.values() if isinstance(weight, PrepackedWeight)},
        slots=slots,
        zeroed=[buffer for buffer in used if buffer.zeroed],
        inherited=inherited,
        streamed=_streamed(kernels, exports) - inherited if profile.takes_addresses and is_last else set(),
        overlap=overlap,
        checks_indices=ERROR_FLAG in used,
        errors=tuple(lowering.errors),
        is_last=is_last,
        read_backs=0 if is_last else len(lowering.needed),
        loop=None if is_last else lowering.loop,
    )
    return plan, None if is_last else Planner(lowering, output_types, kept)


def _finished(schedule: Schedule, profile: Profile) -> tuple[list[Launch], dict[Buffer, AnyWeight]]:
    """The launches and their weights, after the passes that rearrange the kernels' arguments."""
    launches = _chained([launch for launch in schedule.launches if launch.kernel.groups != 0], profile)
    kernels, weights = [launch.kernel for launch in launches], schedule.weights.by_buffer
    if not profile.is_cpu:
        kernels, weights = pooled(kernels, weights, profile.info.max_allocation_bytes)
    parts = [within_argument_limit(kernel, profile) for kernel in with_shared_code(kernels)]
    return [launch._replace(kernel=part) for launch, own in zip(launches, parts, strict=True) for part in own], weights


def _chained(launches: Sequence[Launch], profile: Profile) -> list[Launch]:
    left = dict(enumerate(launches))
    for numbers, chain in backend_of(profile).chains([launch.kernel for launch in launches], profile):
        nodes = dict.fromkeys(node for number in numbers for node in left.pop(number).nodes)
        left[numbers[-1]] = Launch(chain, list(nodes))
    return [left[number] for number in sorted(left)]


def _streamed(kernels: Sequence[Kernel], exports: Sequence[Buffer]) -> set[Buffer]:
    """Each launch would wait for the bus, and only one of two equal outputs could be computed in place."""
    users = Counter(buffer for kernel in kernels for buffer in kernel.buffers)
    exported = Counter(exports)
    busy = {buffer for kernel in kernels for buffer in kernel.buffers if not kernel.streams(buffer)}
    return {buffer for buffer, count in users.items() if count <= _FEW_USERS and exported[buffer] <= 1} - busy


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
