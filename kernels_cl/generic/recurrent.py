"""The recurrence: every time step of every sequence in one launch, or a launch for each step of a large layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import lane_of, vector_width
from onnxruntime_ep_opencl.kernels_cl.codegen.watchdog import access_cycles, parts_of
from onnxruntime_ep_opencl.kernels_cl.generic.pointwise import pointwise_kernel
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, INT32, Buffer, Expr, Store, cast, load, named
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_SHORTEST_SHARE, _UNITS_IN_A_GROUP = 16, 8


@dataclass(frozen=True)
class Phase:
    """Multiplies one state vector by a matrix, which gives each unit a sum for each gate, and updates the state."""

    source: int
    gates: int
    weight: Callable[[Index, Index, Index], Expr]
    """Of the sequence, the column (gate by gate), and k. It is quickest where the columns are dense."""
    update: Callable[[Index, Index, Index, Sequence[Expr], Sequence[Expr]], Sequence[Expr]]
    """The new state of a unit, from the sequence, the step, the unit, its sums and its state."""


@dataclass(frozen=True)
class Recurrence:
    sequences: Index
    steps: Index
    units: int
    length: Callable[[Index], Expr]
    initial: Callable[[Index, Index], Sequence[Expr]]
    phases: Sequence[Phase]
    step_stores: Callable[[Index, Index, Index, Expr], list[Store]]
    """Takes the sequence, the step, the unit and the first of its state; or zero, past the sequence's length."""
    final_stores: Callable[[Index, Index, Sequence[Expr]], list[Store]]

    @property
    def states(self) -> int:
        return len(self.initial(ix.Var(self.sequences), ix.Var(self.units)))


@dataclass(frozen=True)
class _Sharing:
    """How a work-group shares a product: each task is `vectors` vectors of columns, over one of `splits` parts of k."""

    columns: int
    width: int
    vectors: int
    splits: int

    @property
    def blocks(self) -> int:
        return self.columns // (self.width * self.vectors)


def _sharing(columns: int, units: int, profile: Profile) -> _Sharing:
    width = vector_width(columns, profile)
    vectors = next(count for count in (8, 4, 2, 1) if columns // width % count == 0) if profile.is_cpu else 1
    splits = min(profile.group_size // (columns // width), units // _SHORTEST_SHARE)
    return _Sharing(columns, width, vectors, max(splits, 1))


def _phase_cycles(phase: Phase, units: int, own_units: int) -> Index:
    """Of a group that reads the weights of its own units, and then their inputs."""
    return access_cycles(phase.gates * own_units * units) + 2 * phase.gates * access_cycles(own_units)


def _builder(recurrence: Recurrence, profile: Profile) -> tuple[KernelBuilder, ix.Var, ix.Var, list[Expr]]:
    """With the hooks that make a step; and the sequence, the unit and the state that hooks take."""
    builder, sequence = KernelBuilder(profile), ix.Var(recurrence.sequences, "sequence")
    step, unit = ix.Var(recurrence.steps, "step"), ix.Var(recurrence.units, "unit")
    state = [named(f"state{number}", FLOAT32) for number in range(recurrence.states)]
    builder.load_hook("length_of", [sequence], cast(recurrence.length(sequence), INT32))
    for turn, phase in enumerate(recurrence.phases):
        sums = [named(f"sum{gate}", FLOAT32) for gate in range(phase.gates)]
        for number, value in enumerate(phase.update(sequence, step, unit, sums, state)):
            builder.load_hook(f"update{turn}_{number}", [sequence, step, unit], value, values=[*sums, *state])
    stores = recurrence.step_stores(sequence, step, unit, state[0])
    builder.store_hook("store_step", [sequence, step, unit], state[:1], stores)
    return builder, sequence, unit, state


def stepwise_kernels(recurrence: Recurrence, most_steps: int, profile: Profile) -> list[Kernel]:
    """Many work-groups share each step. They cannot wait for each other, so each of its phases is a launch."""
    sequences, units, states = recurrence.sequences, recurrence.units, recurrence.states
    memory, blocks = Buffer(FLOAT32, sequences * 2 * states * units), ix.ceil_div(units, _UNITS_IN_A_GROUP)
    any_step = ix.Symbol()

    def offsets(sequence: Index, unit: Index, side: Index) -> list[Index]:
        return [((2 * sequence + side) * states + number) * units + unit for number in range(states)]

    def first(at: Sequence[Index]) -> list[Store]:
        return [Store(memory, *pair) for pair in zip(offsets(at[0], at[1], 0), recurrence.initial(*at), strict=True)]

    def last(at: Sequence[Index]) -> list[Store]:
        side = recurrence.steps * len(recurrence.phases) % 2
        return recurrence.final_stores(at[0], at[1], [load(memory, offset) for offset in offsets(at[0], at[1], side)])

    def phase_kernel(turn: int, phase: Phase) -> Kernel:
        builder, sequence, _, _ = _builder(recurrence, profile)
        column, k = ix.Var(phase.gates * units, "column"), ix.Var(units, "k")
        builder.load_hook("weight", [sequence, column, k], phase.weight(sequence, column, k))
        values: dict[str, Any] = {"recurrence": recurrence, "phase": phase, "turn": turn, "step": any_step}
        values |= {"memory": memory, "states": states, "block": _UNITS_IN_A_GROUP, "blocks": blocks}
        groups = sequences * blocks
        parts = parts_of(groups, _phase_cycles(phase, units, _UNITS_IN_A_GROUP), profile)
        return builder.build("generic/recurrent_step", groups, profile.group_size, in_parts=parts, **values)

    def at_step(kernel: Kernel, step: int) -> Kernel:
        scalars = tuple(step if scalar is any_step else scalar for scalar in kernel.scalars)
        return replace(kernel, scalars=scalars, groups=kernel.groups * ix.at_least(recurrence.steps, step + 1))

    phases = [phase_kernel(*numbered) for numbered in enumerate(recurrence.phases)]
    start, end = (pointwise_kernel((sequences, units), stores, profile) for stores in (first, last))
    return [start, *(at_step(kernel, step) for step in range(most_steps) for kernel in phases), end]


def recurrent_kernel(recurrence: Recurrence, profile: Profile) -> Kernel:
    builder, sequence, unit, state = _builder(recurrence, profile)
    units, k = recurrence.units, ix.Var(recurrence.units, "k")
    for number, value in enumerate(recurrence.initial(sequence, unit)):
        builder.load_hook(f"initial{number}", [sequence, unit], value)
    sharings = [_sharing(phase.gates * units, units, profile) for phase in recurrence.phases]
    for turn, (phase, sharing) in enumerate(zip(recurrence.phases, sharings, strict=True)):
        vector, lane = ix.Var(sharing.columns // sharing.width, "vector"), lane_of(sharing.width)
        weight = phase.weight(sequence, vector * sharing.width + lane, k)
        builder.load_hook(f"weight{turn}", [sequence, vector, k], weight, lane)
    builder.store_hook("store_final", [sequence, unit], state, recurrence.final_stores(sequence, unit, state))
    floats = len(state) * units + max(sharing.columns * sharing.splits for sharing in sharings)
    step_cycles = sum(_phase_cycles(phase, units, units) for phase in recurrence.phases)
    return builder.build(
        "generic/recurrent",
        recurrence.sequences,
        profile.group_size,
        in_parts=parts_of(recurrence.sequences, step_cycles, profile, recurrence.steps),
        carried=Buffer(FLOAT32, recurrence.sequences * len(state) * units),
        recurrence=recurrence,
        phases=list(zip(recurrence.phases, sharings, strict=True)),
        states=len(state),
        floats=floats,
        scratch=Buffer(FLOAT32, recurrence.sequences * floats) if 4 * floats > profile.local_bytes else None,
    )
