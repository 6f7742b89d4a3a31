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
from onnxruntime_ep_opencl.runtime.executable import Replay
from onnxruntime_ep_opencl.runtime.io_binding import Routes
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
        self._first: dict[tuple[int, ...], list[Replay]] = {}
        """By the ranks of the inputs."""
        self._run_numbers = itertools.count()
        self._flag = np.zeros(1, np.int32)
        self._enqueue: Callable[[Replay], int] = Replay.enqueue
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

    def _run(self, owner: Replay | None, inputs: Sequence[Tensor], place: loops.Place) -> None:
        """Run the subgraph, or one turn of the loop that `owner` ends in."""
        numbers = [extent for tensor in inputs for extent in tensor.shape]
        choices = (owner.turns if owner else self._first).setdefault(tuple([len(t.shape) for t in inputs]), [])
        replays: list[Replay] = []
        read_back: list[np.ndarray] = []
        try:
            while True:
                parent = replays[-1] if replays else owner
                replay, numbers = self._choose(choices, parent, not replays, numbers, read_back, inputs)
                replays.append(replay)
                plan = replay.plan
                exports = list(zip(itertools.count(), replay.shapes, plan.export_types))
                if plan.is_last:
                    return self._replay(replay, inputs, list(itertools.starmap(place, exports)))
                read_back = [np.empty(shape, dtype) for _, shape, dtype in exports[: plan.read_backs]]
                operands = [loops.new_tensor(self.device, *export[1:]) for export in exports[plan.read_backs :]]
                self._replay(replay, inputs, [*read_back, *operands])
                if plan.loop:
                    results = loops.take_turns(plan.loop, operands, self.device, partial(self._run, replay))
                    read_back += [description(result.shape, result.dtype) for result in results]
                    inputs = [*inputs, *results]
                choices = replay.successors
        finally:
            for replay in replays:
                replay.give_back()

    def _choose(
        self,
        choices: list[Replay],
        parent: Replay | None,
        is_first: bool,
        earlier: list[int],
        read_back: Sequence[np.ndarray],
        inputs: Sequence[Tensor],
    ) -> tuple[Replay, list[int]]:
        """The plan that fits, ready to run, and the numbers that it was bound to."""
        known = earlier + [number for array in read_back for number in as_integers(array)] if read_back else earlier
        for place, replay in enumerate(choices):
            numbers = self._with_values(known, replay.plan, inputs) if replay.plan.value_inputs else known
            if replay.bind(numbers):
                if place:
                    choices.insert(0, choices.pop(place))
                return replay, numbers

        def input_value(number: int) -> np.ndarray:
            return self._on_host(inputs[number])

        prestart(self.device, self.options)
        shapes = [tensor.shape for tensor in inputs]
        with collector_paused():
            if parent is None:
                plan = first_plan(self.model, shapes, input_value, self._profile, self.options.precision)
            elif is_first:
                plan = parent.plan.for_turn(shapes, input_value)
            else:
                plan = parent.plan.continued(earlier, read_back, input_value)
        replay = Replay(plan, parent, self.device, self._arena, self.options)
        choices.insert(0, replay)
        if len(choices) > MOST_PLANS:
            choices.pop()
            self._arena.release_weights_except(self._weights_in_use())
        numbers = self._with_values(known, plan, inputs)
        if not replay.bind(numbers):
            raise RuntimeError("a new plan does not fit the run that it was made for")
        return replay, numbers

    def _weights_in_use(self) -> set[Hashable]:
        keys: set[Hashable] = set()
        pending = [replay for choices in self._first.values() for replay in choices]
        while pending:
            replay = pending.pop()
            keys.update(weight.key for weight in replay.plan.weights.values())
            pending += itertools.chain(replay.successors, *replay.turns.values())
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

    def _replay(self, replay: Replay, inputs: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        plan, transfers = replay.plan, self._transfers
        routes = Routes(plan, inputs, targets, self.device, may_overlap=self._enqueue is Replay.enqueue)
        uploads, downloads = len(routes.shared_in), len(routes.shared_out)
        if plan.checks_indices and routes.shares:
            routes.shared_out[ERROR_FLAG] = self._flag
        shared = [*routes.shared_in, *routes.shared_out]
        replay.place(routes.borrowed, shared)
        for buffer, source in routes.copied_in:
            if isinstance(source, np.ndarray):
                transfers.upload(source, replay.handles[buffer])
                uploads += 1
            else:
                memory.copy_bytes(source.buffer, source.offset_bytes, replay.memory(buffer), 0, source.nbytes)
        if shared:
            addresses = transfers.share(routes.shared_in.values(), routes.shared_out.values())
            for buffer, address in zip(shared, addresses, strict=True):
                replay.point_at_host(buffer, address)
        if routes.batch is None:
            dispatches = self._enqueue(replay)
        else:
            dispatches, uploads = self._enqueue_while_uploading(replay, routes.batch), uploads + 1
        for buffer, target in routes.copied_out:
            if isinstance(target, np.ndarray):
                transfers.download(replay.handles[buffer], target)
                downloads += 1
            else:
                memory.copy_bytes(replay.memory(buffer), 0, target.buffer, target.offset_bytes, target.nbytes)
        if plan.checks_indices and not routes.shares:
            transfers.download(replay.handles[ERROR_FLAG], self._flag)
        waits = int(downloads > 0 or plan.checks_indices)
        if waits:
            transfers.wait()
        tracing.count(dispatches=dispatches, uploads=uploads, downloads=downloads, waits=waits)
        if plan.checks_indices and self._flag[0]:
            raise InputError(plan.errors[self._flag[0] - 1])

    def _enqueue_while_uploading(self, replay: Replay, batch: np.ndarray) -> int:
        assert replay.plan.head
        parts, buffer = replay.parts(), replay.handles[replay.plan.head.input]
        if not parts:
            self._transfers.upload(batch, buffer)
            return replay.enqueue()
        stages = [(batch[: part.samples].nbytes, partial(replay.enqueue_part, part)) for part in parts]
        self._transfers.upload_in_stages(batch, buffer, stages)
        return len(parts[0].launches) * len(parts) + replay.enqueue(skipped=len(parts[0].launches))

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

        def enqueue_timed(replay: Replay) -> int:
            self.device.queue.finish()
            events = []
            for number, groups in replay.launches():
                kernel, nodes = replay.plan.launches[number]
                size = kernel.group_size
                event = cl.enqueue_nd_range_kernel(queue, replay.kernels[number], (groups * size,), (size,))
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
                self._enqueue = Replay.enqueue
        return times

    def close(self) -> None:
        self._first.clear()
        self._arena.release()
