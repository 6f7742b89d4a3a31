"""One pass through one plan: its copies in, its launches and its copies out, issued together."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxruntime_ep_opencl.common import tracing
from onnxruntime_ep_opencl.device.contexts import ExecutionContext
from onnxruntime_ep_opencl.device.memory import HostArray, Tensor
from onnxruntime_ep_opencl.device.repeats import Repeat
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import ERROR_FLAG
from onnxruntime_ep_opencl.partition.graph.errors import InputError
from onnxruntime_ep_opencl.runtime.bound_plan import BoundPlan
from onnxruntime_ep_opencl.runtime.io_binding import IOBinding
from onnxruntime_ep_opencl.runtime.pacing import launch_in_slices
from onnxruntime_ep_opencl.runtime.partial_uploads import any_is_large, parts_to_upload
from onnxruntime_ep_opencl.runtime.recording import Recording

type Launcher = Callable[[BoundPlan, ExecutionContext], None]
"""Launches a plan's kernels in place of the prepared calls."""


@dataclass(slots=True)
class _Pass:
    counts: dict[str, int]
    flag: np.ndarray | None
    version: int = -1
    """The bound plan's, if the pass could be repeated."""
    largest_bytes: int = 0
    conditions: Any = None
    """All else that its calls depended on, but for the addresses of the arrays."""
    repeat: Repeat | None = None


def _conditions(bound: BoundPlan, context: ExecutionContext, largest_bytes: int) -> Any:
    scratch, slices = context.scratch, bound.pace.slices(bound.total_groups)
    return scratch.version, scratch.claim, slices, context.transfers.state(largest_bytes)


def replay(
    bound: BoundPlan,
    parent: BoundPlan | None,
    context: ExecutionContext,
    inputs: Sequence[Tensor],
    targets: Sequence[Tensor],
    launcher: Launcher | None,
) -> None:
    context.work = id(bound.plan), bound.total_groups
    last, bound.last_pass = bound.last_pass, None  # until this one has ended well
    is_plain = last and parent is None and launcher is None and last.version == bound.version
    is_settled = is_plain and last.conditions == _conditions(bound, context, last.largest_bytes)
    if is_settled and last.repeat and last.repeat.prepare([*inputs, *targets]):
        if bound.recording:
            bound.recording.call(bound.record)  # so that it learns of a failure
        _carry_out(bound, context, bound.recording)
    else:
        last = _fresh_pass(bound, parent, context, inputs, targets, launcher, bool(is_settled))
    tracing.count(**last.counts)
    if last.flag is not None and last.flag[0]:
        raise InputError(bound.plan.errors[last.flag[0] - 1])
    bound.last_pass = last


def _carry_out(bound: BoundPlan, context: ExecutionContext, recording: Recording | None) -> None:
    context.queue.held.append(bound)  # for its weights
    began = time.perf_counter() - context.paused_seconds  # pauses would ask for more slices, and so for more pauses
    context.transfers.carry_out()
    bound.pace.note(seconds := time.perf_counter() - context.paused_seconds - began, bound.total_groups)
    if recording:
        recording.note(seconds)


def _fresh_pass(
    bound: BoundPlan,
    parent: BoundPlan | None,
    context: ExecutionContext,
    inputs: Sequence[Tensor],
    targets: Sequence[Tensor],
    launcher: Launcher | None,
    is_settled: bool,
) -> _Pass:
    """Prepares its calls. They are kept for the next pass if nothing has changed since the last."""
    plan, queue, transfers = bound.plan, context.queue, context.transfers
    settled_version = bound.version if is_settled and not queue.calls else None
    may_go_in_parts = plan.footprints and any_is_large(plan.footprints, inputs)
    parts = parts_to_upload(plan.footprints, bound.ranges, inputs) if may_go_in_parts else {}
    binding = IOBinding(plan, inputs, targets, may_overlap=launcher is None and not parts)
    uploads = len(binding.shared_in) + binding.in_place_inputs
    downloads = len(binding.shared_out) + binding.in_place_outputs
    flag = np.zeros(1, np.int32) if plan.checks_indices else None
    if flag is not None and binding.shares:
        binding.shared_out[ERROR_FLAG] = flag
    shared = [*binding.shared_in, *binding.shared_out]
    bound.place(binding.borrowed, shared, parent)
    pointers = bound.pointers
    for buffer, source in binding.copied_in:
        if isinstance(source, np.ndarray):
            for part, first in parts.get(buffer, [(source, 0)]):
                transfers.upload(part, pointers[buffer], first)
            uploads += 1
        else:
            queue.copy(queue.use(source.buffer), source.offset_bytes, pointers[buffer], 0, source.nbytes)
    if shared:
        addresses = transfers.share(binding.shared_in.values(), binding.shared_out.values())
        for buffer, address in zip(shared, addresses, strict=True):
            bound.point_at_host(buffer, address)
    works_in_host = plan.works_in_host_arrays and any(type(lent) is HostArray for lent in bound.on_loan.values())
    waits = int(plan.checks_indices or binding.reaches_host or works_in_host)
    dispatches, early, recording = len(bound.active), 0, None
    if binding.batch is not None:
        early, micro_batches = _launch_while_uploading(bound, context, binding.batch)
        dispatches, uploads = dispatches + early * (micro_batches - 1), uploads + 1
    slices = bound.pace.slices(bound.total_groups)
    is_timed = waits or (slices and (dispatches > 2 or parent is not None))  # no loop queues long iterations ahead
    if launcher:
        launcher(bound, context)
    elif slices and dispatches > 2:
        launch_in_slices(queue, bound.launch_calls(bound.active[early:]), slices)
    elif early:
        queue.calls += bound.launch_calls(bound.active[early:])
    elif waits and not bound.on_loan and (recording := bound.recording):
        queue.calls.append(recording.call(bound.record) or bound.launches)
    elif waits and queue.device.profile.launches_in_turn:
        queue.calls += (queue.turn.take, bound.launches, queue.turn.end)
    else:
        queue.calls.append(bound.launches)
    for buffer, target in binding.copied_out:
        if isinstance(target, np.ndarray):
            transfers.download(pointers[buffer], target)
            downloads += 1
        else:
            queue.copy(pointers[buffer], 0, queue.use(target.buffer), target.offset_bytes, target.nbytes)
    if flag is not None and not binding.shares:
        transfers.download(pointers[ERROR_FLAG], flag)
    this = _Pass({"dispatches": dispatches, "uploads": uploads, "downloads": downloads, "waits": waits}, flag)
    if not is_timed:
        queue.held.append(bound)  # for its weights
        queue.submit()
        return this
    transfers.end()
    is_on_trial = bound.recording and not bound.recording.is_final
    is_repeatable = not (slices or bound.on_loan or may_go_in_parts or is_on_trial)
    if is_repeatable and bound.version == settled_version:
        this.repeat = Repeat.of(queue, [*inputs, *targets])
    _carry_out(bound, context, recording)
    if is_repeatable:
        this.version, this.largest_bytes = bound.version, max([0, *(tensor.nbytes for tensor in (*inputs, *targets))])
        this.conditions = _conditions(bound, context, this.largest_bytes)
    return this


def _launch_while_uploading(bound: BoundPlan, context: ExecutionContext, batch: np.ndarray) -> tuple[int, int]:
    """Returns how many kernels it launches, and how often."""
    assert bound.plan.overlap
    (stages, early), buffer = bound.stages(), bound.pointers[bound.plan.overlap.input]
    if stages:
        context.transfers.upload_in_stages(batch, buffer, [(batch[:end].nbytes, calls) for end, calls in stages])
    else:
        context.transfers.upload(batch, buffer)
    return early, len(stages)
