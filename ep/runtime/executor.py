"""Runs one subgraph on a device: builds the plans that the cache chooses, and replays them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir
import pyopencl as cl

from onnxruntime_ep_opencl.common import tracing
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.device import memory
from onnxruntime_ep_opencl.device.devices import Device
from onnxruntime_ep_opencl.device.memory import Tensor
from onnxruntime_ep_opencl.device.transfers import transfers_for
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import ERROR_FLAG
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.partition.graph.errors import InputError
from onnxruntime_ep_opencl.partition.ir.loop import description
from onnxruntime_ep_opencl.runtime import loops
from onnxruntime_ep_opencl.runtime.arena import Arena
from onnxruntime_ep_opencl.runtime.executable import Executable
from onnxruntime_ep_opencl.runtime.io_binding import IOBinding
from onnxruntime_ep_opencl.runtime.plan_cache import Entry, PlanCache
from onnxruntime_ep_opencl.runtime.tuning_db import tuned_profile

PlaceOutput: TypeAlias = "Callable[[int, tuple[int, ...]], Tensor]"


@dataclass(frozen=True)
class LaunchTime:
    name: str
    nodes: Sequence[str]
    start_ns: int
    end_ns: int
    tuning: tuple[str, str] | None = None


class Executor:
    def __init__(self, model: ir.Model, device: Device, options: Options, profile: Profile) -> None:
        self.model, self.device, self.options = model, device, options
        self._arena = Arena(device)
        self._plans = PlanCache(model, device, tuned_profile(profile, options, device), options)
        self._executables: WeakKeyDictionary[Entry, Executable] = WeakKeyDictionary()
        self._evictions = 0
        self._flag = np.zeros(1, np.int32)
        self._enqueue: Callable[[Executable], int] = Executable.enqueue
        self._transfers = transfers_for(device)

    def run(self, inputs: Sequence[Tensor], place_output: PlaceOutput) -> None:
        with self.device.lock:
            self.device.check_usable()
            try:
                self._run(None, inputs, lambda number, shape, dtype: place_output(number, shape))
            except BaseException:
                self._transfers.abandon()
                self._arena.release_slots()  # which also clears the error flag
                raise

    def _run(self, owner: Entry | None, inputs: Sequence[Tensor], place: loops.Place) -> None:
        """Run the subgraph, or one iteration of the loop that `owner` ends in."""
        parent, choice = owner, self._plans.first(inputs, self._on_host, owner)
        executables: list[Executable] = []
        try:
            while True:
                entry, plan = choice.entry, choice.entry.plan
                executable = self._executables.get(entry) or self._build(entry, parent)
                executables.append(executable)
                executable.bind(choice.sizes)
                exports = list(zip(itertools.count(), executable.shapes, plan.export_types))
                if plan.is_last:
                    return self._replay(executable, inputs, list(itertools.starmap(place, exports)))
                read_back = [np.empty(shape, dtype) for _, shape, dtype in exports[: plan.read_backs]]
                operands = [loops.new_tensor(self.device, *export[1:]) for export in exports[plan.read_backs :]]
                self._replay(executable, inputs, [*read_back, *operands])
                if plan.loop:
                    results = loops.iterate(plan.loop, operands, self.device, partial(self._run, entry))
                    read_back += [description(result.shape, result.dtype) for result in results]
                    inputs = [*inputs, *results]
                parent, choice = entry, self._plans.following(choice, read_back, inputs, self._on_host)
        finally:
            for executable in executables:
                executable.give_back()

    def _build(self, entry: Entry, parent: Entry | None) -> Executable:
        before = self._executables[parent] if parent else None
        executable = self._executables[entry] = Executable(entry.plan, before, self.device, self._arena, self.options)
        if self._evictions != self._plans.evictions:
            self._evictions = self._plans.evictions
            self._arena.release_weights_except(self._plans.weights_in_use())
        return executable

    def _on_host(self, tensor: Tensor) -> np.ndarray:
        if isinstance(tensor, np.ndarray):
            return tensor
        array = np.empty(tensor.shape, tensor.dtype)
        memory.download(self.device, tensor, array)
        return array

    def _replay(self, executable: Executable, inputs: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        plan, transfers = executable.plan, self._transfers
        binding = IOBinding(plan, inputs, targets, self.device, may_overlap=self._enqueue is Executable.enqueue)
        uploads, downloads = len(binding.shared_in), len(binding.shared_out)
        if plan.checks_indices and binding.shares:
            binding.shared_out[ERROR_FLAG] = self._flag
        shared = [*binding.shared_in, *binding.shared_out]
        executable.place(binding.borrowed, shared)
        for buffer, source in binding.copied_in:
            if isinstance(source, np.ndarray):
                transfers.upload(source, executable.handles[buffer])
                uploads += 1
            else:
                memory.copy_bytes(source.buffer, source.offset_bytes, executable.memory(buffer), 0, source.nbytes)
        if shared:
            addresses = transfers.share(binding.shared_in.values(), binding.shared_out.values())
            for buffer, address in zip(shared, addresses, strict=True):
                executable.point_at_host(buffer, address)
        if binding.batch is None:
            dispatches = self._enqueue(executable)
        else:
            dispatches, uploads = self._enqueue_while_uploading(executable, binding.batch), uploads + 1
        for buffer, target in binding.copied_out:
            if isinstance(target, np.ndarray):
                transfers.download(executable.handles[buffer], target)
                downloads += 1
            else:
                memory.copy_bytes(executable.memory(buffer), 0, target.buffer, target.offset_bytes, target.nbytes)
        if plan.checks_indices and not binding.shares:
            transfers.download(executable.handles[ERROR_FLAG], self._flag)
        waits = int(downloads > 0 or plan.checks_indices)
        if waits:
            transfers.wait()
        tracing.count(dispatches=dispatches, uploads=uploads, downloads=downloads, waits=waits)
        if plan.checks_indices and self._flag[0]:
            raise InputError(plan.errors[self._flag[0] - 1])

    def _enqueue_while_uploading(self, executable: Executable, batch: np.ndarray) -> int:
        assert executable.plan.overlap
        micro_batches, buffer = executable.micro_batches(), executable.handles[executable.plan.overlap.input]
        if not micro_batches:
            self._transfers.upload(batch, buffer)
            return executable.enqueue()
        stages = [
            (batch[: micro_batch.samples].nbytes, partial(executable.enqueue_micro_batch, micro_batch))
            for micro_batch in micro_batches
        ]
        self._transfers.upload_in_stages(batch, buffer, stages)
        return len(micro_batches[0].launches) * len(micro_batches) + executable.enqueue(
            skipped=len(micro_batches[0].launches)
        )

    def outputs_for(self, inputs: Sequence[Tensor]) -> list[np.ndarray]:
        types = [value.dtype.numpy() for value in self.model.graph.outputs if value.dtype is not None]
        outputs: dict[int, np.ndarray] = {}
        self.run(inputs, lambda number, shape: outputs.setdefault(number, np.empty(shape, types[number])))
        return list(outputs.values())

    def replan(self, profile: Profile) -> None:
        """Plan for another profile from now on. The weights stay on the device."""
        with self.device.lock:
            self._plans = PlanCache(self.model, self.device, profile, self.options)

    def profile(self, inputs: Sequence[Tensor]) -> list[LaunchTime]:
        """Run once, and time each launch on the device's own clock."""
        queue = cl.CommandQueue(self.device.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        times: list[LaunchTime] = []

        def enqueue_timed(executable: Executable) -> int:
            self.device.queue.finish()
            events = []
            for number, groups in executable.launches():
                kernel, nodes = executable.plan.launches[number]
                size = kernel.group_size
                event = cl.enqueue_nd_range_kernel(queue, executable.kernels[number], (groups * size,), (size,))
                events.append((kernel, nodes, event))
            queue.finish()
            times.extend(
                LaunchTime(kernel.name, nodes, event.profile.start, event.profile.end, kernel.tuning)
                for kernel, nodes, event in events
            )
            return len(events)

        with self.device.lock:
            self._enqueue = enqueue_timed
            try:
                self.outputs_for(inputs)
            finally:
                self._enqueue = Executable.enqueue
        return times

    def close(self) -> None:
        self._executables.clear()
        self._arena.release()
