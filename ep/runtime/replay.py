"""One pass through one plan: its copies in, its launches and its copies out, issued together."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from onnxruntime_ep_opencl.common import tracing
from onnxruntime_ep_opencl.device.contexts import ExecutionContext
from onnxruntime_ep_opencl.device.memory import Tensor
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import ERROR_FLAG
from onnxruntime_ep_opencl.partition.graph.errors import InputError
from onnxruntime_ep_opencl.runtime.bound_plan import BoundPlan
from onnxruntime_ep_opencl.runtime.io_binding import IOBinding
from onnxruntime_ep_opencl.runtime.pacing import launch_in_slices
from onnxruntime_ep_opencl.runtime.partial_uploads import parts_to_upload

Launcher = Callable[[BoundPlan, ExecutionContext], None]
"""Launches a plan's kernels in place of the prepared calls."""


def replay(
    bound: BoundPlan,
    parent: BoundPlan | None,
    context: ExecutionContext,
    inputs: Sequence[Tensor],
    targets: Sequence[Tensor],
    launcher: Launcher | None,
) -> None:
    plan, queue, transfers = bound.plan, context.queue, context.transfers
    parts = parts_to_upload(plan.footprints, bound.ranges, inputs) if plan.footprints else {}
    binding = IOBinding(plan, inputs, targets, queue.device, may_overlap=launcher is None and not parts)
    uploads, downloads = len(binding.shared_in), len(binding.shared_out)
    if plan.checks_indices:
        flag = np.zeros(1, np.int32)
        if binding.shares:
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
    waits = int(plan.checks_indices or binding.reaches_host)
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
    else:
        queue.calls.append(bound.launches)
    for buffer, target in binding.copied_out:
        if isinstance(target, np.ndarray):
            transfers.download(pointers[buffer], target)
            downloads += 1
        else:
            queue.copy(pointers[buffer], 0, queue.use(target.buffer), target.offset_bytes, target.nbytes)
    if plan.checks_indices and not binding.shares:
        transfers.download(pointers[ERROR_FLAG], flag)
    queue.held.append(bound)  # for its weights
    began = time.perf_counter()
    if not is_timed:
        queue.submit()
    else:
        transfers.wait()
        bound.pace.note(seconds := time.perf_counter() - began, bound.total_groups)
        if recording:
            recording.note(seconds)
    tracing.count(dispatches=dispatches, uploads=uploads, downloads=downloads, waits=waits)
    if plan.checks_indices and flag[0]:
        raise InputError(plan.errors[flag[0] - 1])


def _launch_while_uploading(bound: BoundPlan, context: ExecutionContext, batch: np.ndarray) -> tuple[int, int]:
    """Returns how many kernels it launches, and how often."""
    assert bound.plan.overlap
    (stages, early), buffer = bound.stages(), bound.pointers[bound.plan.overlap.input]
    if stages:
        context.transfers.upload_in_stages(batch, buffer, [(batch[:end].nbytes, calls) for end, calls in stages])
    else:
        context.transfers.upload(batch, buffer)
    return early, len(stages)
