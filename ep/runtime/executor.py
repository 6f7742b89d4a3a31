"""Runs one subgraph on a device: builds the plans that the cache chooses, and replays them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir
import pyopencl as cl

from onnxruntime_ep_opencl.common import observers
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.common.threads import uninterrupted
from onnxruntime_ep_opencl.device.contexts import ExecutionContext, pool_of
from onnxruntime_ep_opencl.device.copies import to_array
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.device.memory import Tensor
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.partition.ir.loop import description
from onnxruntime_ep_opencl.runtime import loops
from onnxruntime_ep_opencl.runtime.bound_plan import BoundPlan
from onnxruntime_ep_opencl.runtime.executable import Executable
from onnxruntime_ep_opencl.runtime.not_built import check_may_build
from onnxruntime_ep_opencl.runtime.plan_cache import Choice, Entry, PlanCache
from onnxruntime_ep_opencl.runtime.replay import Launcher, replay
from onnxruntime_ep_opencl.runtime.tuning_db import tuned_profile
from onnxruntime_ep_opencl.runtime.weights import DeviceWeights

type PlaceOutputs = Callable[[Sequence[int], Sequence[tuple[int, ...]]], list[Tensor]]
"""Gives the destinations of some outputs, by their numbers and shapes."""
type _PlaceAll = Callable[[Sequence[tuple[int, ...]], Sequence[np.dtype]], list[Tensor]]


@dataclass(frozen=True)
class LaunchTime:
    name: str
    nodes: Sequence[str]
    start_ns: int
    end_ns: int
    tuning: tuple[str, str] | None = None


class Terminated(Exception):
    """The program has asked for the run to end."""


@dataclass(slots=True)
class _Run:
    is_terminated: Callable[[], bool] | None = None
    launcher: Launcher | None = None


class Executor:
    """Any number of threads may run it at once. Only those that need something built take a lock."""

    def __init__(self, model: ir.Model, device: Device, options: Options, profile: Profile) -> None:
        self.model, self.device, self.options = model, device, options
        self._plans = PlanCache(model, device, tuned_profile(profile, options, device), options)
        self._executables: WeakKeyDictionary[Entry, Executable] = WeakKeyDictionary()
        self._weights, self._evictions = DeviceWeights(), 0
        self._building = threading.Lock()
        self._launcher: Launcher | None = None
        self._pool = pool_of(device)
        self._pool.users.add(self)
        self._name = object()
        """Stands for it in the contexts, which must not keep it alive."""

    def run(
        self, inputs: Sequence[Tensor], place: PlaceOutputs, is_terminated: Callable[[], bool] | None = None
    ) -> None:
        """`is_terminated` is asked before each iteration of a loop."""
        times = observers.launch_times.get()
        self._start(_Run(is_terminated, self._launcher if times is None else self._timer(times)), inputs, place)

    def _start(self, run: _Run, inputs: Sequence[Tensor], place: PlaceOutputs) -> None:
        self.device.check_usable()
        choice = self._plans.first(inputs, to_array)
        if choice.entry not in self._executables:
            self._pool.step_aside()
        self._pool.run(
            self._name, self._run, run, choice, None, inputs, lambda shapes, _: place(range(len(shapes)), shapes)
        )

    def _iterate(
        self,
        context: ExecutionContext,
        run: _Run,
        owner: Entry,
        parent: BoundPlan,
        inputs: Sequence[Tensor],
        place: loops.Place,
    ) -> None:
        """Run one iteration of the loop that `owner` ends in."""
        if run.is_terminated and run.is_terminated():
            raise Terminated("Exiting due to terminate flag being set to true.")
        if context.queue.checkpoint.is_requested:
            context.queue.give_way()
        choice = self._plans.first(inputs, partial(to_array, context=context), owner)
        self._run(context, run, choice, parent, inputs, lambda *forms: list(map(place, itertools.count(), *forms)))

    def _run(
        self,
        context: ExecutionContext,
        run: _Run,
        choice: Choice,
        parent: BoundPlan | None,
        inputs: Sequence[Tensor],
        place: _PlaceAll,
    ) -> None:
        """Run the chosen plan and those that follow it."""
        chain: list[BoundPlan] = []
        try:
            while True:
                entry, plan = choice.entry, choice.entry.plan
                executable = self._executables.get(entry) or uninterrupted(partial(self._build, entry, context))
                chain.append(bound := executable.bound.get(context) or executable.bind(context))
                bound.resize(choice.sizes)
                if plan.is_last:
                    targets = place(bound.shapes, plan.export_types)
                    return replay(bound, parent, context, inputs, targets, run.launcher)
                exports = list(zip(bound.shapes, plan.export_types, strict=True))
                read_back = [np.empty(*export) for export in exports[: plan.read_backs]]
                operands = [loops.new_tensor(self.device, *export) for export in exports[plan.read_backs :]]
                replay(bound, parent, context, inputs, [*read_back, *operands], run.launcher)
                if plan.loop:
                    run_body = partial(self._iterate, context, run, entry, bound)
                    results = loops.iterate(plan.loop, operands, context.queue, run_body)
                    read_back += [description(result.shape, result.dtype) for result in results]
                    inputs = [*inputs, *results]
                to_host = partial(to_array, context=context)
                parent, choice = bound, self._plans.following(choice, read_back, inputs, to_host)
        finally:
            for bound in chain:
                bound.on_loan = {}

    def _build(self, entry: Entry, context: ExecutionContext) -> Executable:
        check_may_build()
        with self._building:
            executable = self._executables.get(entry) or Executable(entry.plan, self._weights, context, self.options)
            self._executables[entry] = executable
            if self._evictions != self._plans.evictions:
                self._evictions = self._plans.evictions
                self._weights.release_except(self._plans.weights_in_use())
            return executable

    def outputs_for(self, inputs: Sequence[Tensor], launcher: Launcher | None = None) -> list[np.ndarray]:
        types = [value.dtype.numpy() for value in self.model.graph.outputs if value.dtype is not None]
        outputs: dict[int, np.ndarray] = {}

        def place(numbers: Sequence[int], shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
            pairs = zip(numbers, shapes, strict=True)
            return [outputs.setdefault(number, np.empty(shape, types[number])) for number, shape in pairs]

        if launcher:
            self._start(_Run(launcher=launcher), inputs, place)
        else:
            self.run(inputs, place)
        return list(outputs.values())

    def replan(self, profile: Profile) -> None:
        """Plan for another profile from now on. The weights stay on the device."""
        self._plans = PlanCache(self.model, self.device, profile, self.options)

    def limit_groups(self, size: int) -> None:
        if size < (profile := self._plans.profile).group_size:
            self.replan(replace(profile, group_size=size))

    def profile(self, inputs: Sequence[Tensor]) -> list[LaunchTime]:
        """Run once, and time each launch on the device's own clock."""
        times: list[LaunchTime] = []
        self.outputs_for(inputs, self._timer(times))
        return times

    @contextmanager
    def timing(self) -> Iterator[list[LaunchTime]]:
        """Time each launch of the session's own runs inside the block."""
        times: list[LaunchTime] = []
        self._launcher = self._timer(times)
        try:
            yield times
        finally:
            self._launcher = None

    @cached_property
    def _timed_queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self.device.context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    def _timer(self, times: list[LaunchTime]) -> Launcher:
        queue = self._timed_queue

        def launch_timed(bound: BoundPlan, context: ExecutionContext) -> None:
            context.queue.calls.append(context.queue.finish)
            context.queue.issue()
            events = []
            for number in bound.active:
                kernel, nodes = bound.plan.launches[number]
                events.append((kernel, nodes, bound.launch_with_events(number, queue)))
            queue.finish()
            times.extend(
                LaunchTime(kernel.name, nodes, parts[0].profile.start, parts[-1].profile.end, kernel.tuning)
                for kernel, nodes, parts in events
            )

        return launch_timed

    def close(self) -> None:
        self._executables.clear()
        self._weights = DeviceWeights()
        self._pool.forget(self._name)
