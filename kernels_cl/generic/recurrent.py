"""The recurrence: every time step of every sequence in one launch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import lane_of, vector_width
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, INT32, Buffer, Expr, Store, cast, named
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_SHORTEST_SHARE = 16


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


def recurrent_kernel(recurrence: Recurrence, profile: Profile) -> Kernel:
    builder, units = KernelBuilder(profile), recurrence.units
    sequence, step = ix.Var(recurrence.sequences, "sequence"), ix.Var(recurrence.steps, "step")
    unit, k = ix.Var(units, "unit"), ix.Var(units, "k")
    initial = recurrence.initial(sequence, unit)
    state = [named(f"state{number}", FLOAT32) for number in range(len(initial))]
    builder.load_hook("length_of", [sequence], cast(recurrence.length(sequence), INT32))
    for number, value in enumerate(initial):
        builder.load_hook(f"initial{number}", [sequence, unit], value)
    sharings = [_sharing(phase.gates * units, units, profile) for phase in recurrence.phases]
    for turn, (phase, sharing) in enumerate(zip(recurrence.phases, sharings, strict=True)):
        vector, lane = ix.Var(sharing.columns // sharing.width, "vector"), lane_of(sharing.width)
        weight = phase.weight(sequence, vector * sharing.width + lane, k)
        builder.load_hook(f"weight{turn}", [sequence, vector, k], weight, lane)
        sums = [named(f"sum{gate}", FLOAT32) for gate in range(phase.gates)]
        for number, value in enumerate(phase.update(sequence, step, unit, sums, state)):
            builder.load_hook(f"update{turn}_{number}", [sequence, step, unit], value, values=[*sums, *state])
    stores = recurrence.step_stores(sequence, step, unit, state[0])
    builder.store_hook("store_step", [sequence, step, unit], state[:1], stores)
    builder.store_hook("store_final", [sequence, unit], state, recurrence.final_stores(sequence, unit, state))
    floats = len(state) * units + max(sharing.columns * sharing.splits for sharing in sharings)
    return builder.build(
        "generic/recurrent",
        recurrence.sequences,
        profile.group_size,
        recurrence=recurrence,
        phases=list(zip(recurrence.phases, sharings, strict=True)),
        states=len(state),
        floats=floats,
        scratch=Buffer(FLOAT32, recurrence.sequences * floats) if 4 * floats > profile.local_bytes else None,
    )
