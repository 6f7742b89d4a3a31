"""Finds the plan that fits a run, or makes it. Any number of threads may share one cache."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.common.threads import uninterrupted
from onnxruntime_ep_opencl.compiler.programs import prestart
from onnxruntime_ep_opencl.device.devices import Device
from onnxruntime_ep_opencl.device.memory import Tensor
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.partition.ir.host_values import as_integers
from onnxruntime_ep_opencl.partition.plan.plan import Plan
from onnxruntime_ep_opencl.partition.plan.planner import InputValue, Planner, first_plan
from onnxruntime_ep_opencl.runtime.not_built import check_may_build

MOST_PLANS = 32
"""Alternatives kept at each point of a subgraph; the one unused for longest goes first."""
type ToHost = Callable[[Tensor], np.ndarray]


class _Alternatives:
    """The plans for one point of a subgraph, the latest used first. The tuple is replaced, so readers need no lock."""

    def __init__(self) -> None:
        self.entries: tuple[Entry, ...] = ()


class Entry:
    """A plan in the cache, with the plans that follow it. What is built for it should be keyed on it weakly."""

    def __init__(self, plan: Plan, planner: Planner | None) -> None:
        self.plan, self.planner = plan, planner
        self.successors = _Alternatives()
        self.iterations: dict[tuple[int, ...], _Alternatives] = {}
        """The first plans of the loop's body, by the ranks of its inputs."""
        self._latest: tuple[Sequence[int] | None, Any] = None, None

    def sizes(self, numbers: Sequence[int]) -> Any:
        """The same object for as long as the numbers repeat, so that a warm run can tell that nothing has changed."""
        latest, sizes = self._latest
        if numbers != latest and (sizes := self.plan.sizes(numbers)) is not None:
            self._latest = numbers, sizes
        return sizes


class Choice(NamedTuple):
    entry: Entry
    numbers: list[int]
    """The sizes and values that the run has shown so far."""
    sizes: Any
    """What `Plan.sizes` gives for them."""


class PlanCache:
    def __init__(self, model: ir.Model, device: Device, profile: Profile, options: Options) -> None:
        self._model, self._device, self.profile, self._options = model, device, profile, options
        self._first: dict[tuple[int, ...], _Alternatives] = {}
        self._latest: tuple[list[tuple[int, ...]], Choice | None] = [], None
        """The input shapes of the last run, and its first plan if they alone decided that."""
        self._run_numbers = itertools.count()
        self._planning = threading.Lock()
        self.evictions = 0
        """When this has grown, there may be weights that are no longer in use."""

    def first(self, inputs: Sequence[Tensor], to_host: ToHost, owner: Entry | None = None) -> Choice:
        """The first plan of the subgraph, or of one iteration of the loop that `owner` ends in."""
        shapes, (latest_shapes, latest) = [tensor.shape for tensor in inputs], self._latest
        if latest and shapes == latest_shapes and owner is None:
            return latest
        by_ranks, ranks = owner.iterations if owner else self._first, tuple(map(len, shapes))
        alternatives = by_ranks.get(ranks) or by_ranks.setdefault(ranks, _Alternatives())
        known = list(itertools.chain.from_iterable(shapes))
        choice = self._find(alternatives, known, inputs, to_host)
        if owner is None:
            self._latest = shapes, None if choice is None or choice.entry.plan.value_inputs else choice
        if choice:
            return choice

        def make(input_value: InputValue) -> tuple[Plan, Planner | None]:
            if owner and owner.planner:
                return owner.planner.for_iteration(shapes, input_value)
            return first_plan(self._model, shapes, input_value, self.profile, self._options.precision)

        return uninterrupted(lambda: self._add(alternatives, known, inputs, to_host, make))

    def following(
        self, earlier: Choice, read_back: Sequence[np.ndarray], inputs: Sequence[Tensor], to_host: ToHost
    ) -> Choice:
        """The plan that goes on after the `earlier` one has run."""
        alternatives, planner = earlier.entry.successors, earlier.entry.planner
        assert planner
        known = earlier.numbers + [number for array in read_back for number in as_integers(array)]
        return self._find(alternatives, known, inputs, to_host) or uninterrupted(
            lambda: self._add(
                alternatives, known, inputs, to_host, partial(planner.continued, earlier.numbers, read_back)
            )
        )

    def weights_in_use(self) -> set[Hashable]:
        keys: set[Hashable] = set()
        pending = list(self._first.values())
        while pending:
            for entry in pending.pop().entries:
                keys.update(weight.key for weight in entry.plan.weights.values())
                pending += [entry.successors, *entry.iterations.values()]
        return keys

    def _find(
        self, alternatives: _Alternatives, known: list[int], inputs: Sequence[Tensor], to_host: ToHost
    ) -> Choice | None:
        for place, entry in enumerate(alternatives.entries):
            numbers = self._with_values(known, entry.plan, inputs, to_host) if entry.plan.value_inputs else known
            if (sizes := entry.sizes(numbers)) is not None:
                if place:
                    self._put_first(alternatives, entry)
                return Choice(entry, numbers, sizes)
        return None

    def _add(
        self,
        alternatives: _Alternatives,
        known: list[int],
        inputs: Sequence[Tensor],
        to_host: ToHost,
        make: Callable[[InputValue], tuple[Plan, Planner | None]],
    ) -> Choice:
        check_may_build()
        with self._planning:
            if choice := self._find(alternatives, known, inputs, to_host):  # another thread has just made it
                return choice
            prestart(self._device, self._options)
            entry = Entry(*make(lambda number: to_host(inputs[number])))
            numbers = self._with_values(known, entry.plan, inputs, to_host)
            if (sizes := entry.sizes(numbers)) is None:
                raise RuntimeError("a new plan does not fit the run that it was made for")
            self._put_first(alternatives, entry)
            return Choice(entry, numbers, sizes)

    def _put_first(self, alternatives: _Alternatives, entry: Entry) -> None:
        while True:  # without a lock, which an interrupt could leave held
            before = alternatives.entries
            entries = (entry, *(other for other in before if other is not entry))
            kept = entries[:MOST_PLANS]
            if alternatives.entries is before:
                alternatives.entries = kept
                self.evictions += len(entries) > MOST_PLANS
                return

    def _with_values(self, known: list[int], plan: Plan, inputs: Sequence[Tensor], to_host: ToHost) -> list[int]:
        numbers = list(known)
        for number in plan.value_inputs:
            numbers += [next(self._run_numbers)] if number is None else as_integers(to_host(inputs[number]))
        return numbers
