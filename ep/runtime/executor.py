"""Runs one subgraph on a device: finds or builds the plan that fits, and replays it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
import onnx_ir as ir
import pyopencl as cl

from onnxruntime_ep_opencl.common import tracing
from onnxruntime_ep_opencl.common.collector import collector_paused
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.compiler.programs import prestart
from onnxruntime_ep_opencl.device import memory
from onnxruntime_ep_opencl.device.devices import Device
from onnxruntime_ep_opencl.device.memory import Tensor
from onnxruntime_ep_opencl.device.transfers import transfers_for
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import ERROR_FLAG
from onnxruntime_ep_opencl.kernels_cl.target.profiles import Profile
from onnxruntime_ep_opencl.partition.graph.errors import InputError
from onnxruntime_ep_opencl.partition.ir.host_values import as_integers
from onnxruntime_ep_opencl.partition.ir.loop import description
from onnxruntime_ep_opencl.partition.plan.plan import Plan, first_plan
from onnxruntime_ep_opencl.runtime import loops
from onnxruntime_ep_opencl.runtime.arena import Arena
from onnxruntime_ep_opencl.runtime.executable import Executable
from onnxruntime_ep_opencl.runtime.io_binding import IOBinding
from onnxruntime_ep_opencl.runtime.tuning_db import tuned_profile

PlaceOutput: TypeAlias = "Callable[[int, tuple[int, ...]], Tensor]"
MOST_PLANS = 32
"""Alternatives kept at each point of a subgraph; the one unused for longest goes first."""


@dataclass(frozen=True)
class LaunchTime:
    name: str
    nodes: Sequence[str]
    start_ns: int
    end_ns: int
    tuning: tuple[str, str] | None = None


class Executor:
    def __init__(self, model: ir.Model, device: Device, options: Options) -> None:
        self.model, self.device, self.options = model, device, options
        self._arena = Arena(device)
        self._profile = tuned_profile(device, options)
        self._first: dict[tuple[int, ...], list[Executable]] = {}
        """By the ranks of the inputs."""
        self._run_numbers = itertools.count()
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

    def _run(self, owner: Executable | None, inputs: Sequence[Tensor], place: loops.Place) -> None:
        """Run the subgraph, or one iteration of the loop that `owner` ends in."""
        numbers = [extent for tensor in inputs for extent in tensor.shape]
        choices = (owner.iterations if owner else self._first).setdefault(tuple([len(t.shape) for t in inputs]), [])
        executables: list[Executable] = []
        read_back: list[np.ndarray] = []
        try:
            while True:
                parent = executables[-1] if executables else owner
                executable, numbers = self._choose(choices, parent, not executables, numbers, read_back, inputs)
                executables.append(executable)
                plan = executable.plan
                exports = list(zip(itertools.count(), executable.shapes, plan.export_types))
                if plan.is_last:
                    return self._replay(executable, inputs, list(itertools.starmap(place, exports)))
                read_back = [np.empty(shape, dtype) for _, shape, dtype in exports[: plan.read_backs]]
                operands = [loops.new_tensor(self.device, *export[1:]) for export in exports[plan.read_backs :]]
                self._replay(executable, inputs, [*read_back, *operands])
                if plan.loop:
                    results = loops.iterate(plan.loop, operands, self.device, partial(self._run, executable))
                    read_back += [description(result.shape, result.dtype) for result in results]
                    inputs = [*inputs, *results]
                choices = executable.successors
        finally:
            for executable in executables:
                executable.give_back()

    def _choose(
        self,
        choices: list[Executable],
        parent: Executable | None,
        is_first: bool,
        earlier: list[int],
        read_back: Sequence[np.ndarray],
        inputs: Sequence[Tensor],
    ) -> tuple[Executable, list[int]]:
        """The plan that fits, ready to run, and the numbers that it was bound to."""
        known = earlier + [number for array in read_back for number in as_integers(array)] if read_back else earlier
        for place, executable in enumerate(choices):
            numbers = self._with_values(known, executable.plan, inputs) if executable.plan.value_inputs else known
            if executable.bind(numbers):
                if place:
                    choices.insert(0, choices.pop(place))
                return executable, numbers

        def input_value(number: int) -> np.ndarray:
            return self._on_host(inputs[number])

        prestart(self.device, self.options)
        shapes = [tensor.shape for tensor in inputs]
        with collector_paused():
            if parent is None:
                plan = first_plan(self.model, shapes, input_value, self._profile, self.options.precision)
            elif is_first:
                plan = parent.plan.for_iteration(shapes, input_value)
            else:
                plan = parent.plan.continued(earlier, read_back, input_value)
        executable = Executable(plan, parent, self.device, self._arena, self.options)
        choices.insert(0, executable)
        if len(choices) > MOST_PLANS:
            choices.pop()
            self._arena.release_weights_except(self._weights_in_use())
        numbers = self._with_values(known, plan, inputs)
        if not executable.bind(numbers):
            raise RuntimeError("a new plan does not fit the run that it was made for")
        return executable, numbers

    def _weights_in_use(self) -> set[Hashable]:
        keys: set[Hashable] = set()
        pending = [executable for choices in self._first.values() for executable in choices]
        while pending:
            executable = pending.pop()
            keys.update(weight.key for weight in executable.plan.weights.values())
            pending += itertools.chain(executable.successors, *executable.iterations.values())
        return keys

    def _with_values(self, known: list[int], plan: Plan, inputs: Sequence[Tensor]) -> list[int]:
        numbers = list(known)
        for number in plan.value_inputs:
            numbers += [next(self._run_numbers)] if number is None else as_integers(self._on_host(inputs[number]))
        return numbers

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
            self._profile = profile
            self._first.clear()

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
        self._first.clear()
        self._arena.release()
