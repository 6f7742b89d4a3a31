"""RNN, GRU and LSTM: one product projects the whole input, and a recurrence makes the steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.generic.recurrent import Phase, Recurrence, recurrent_kernel, stepwise_kernels
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    FLOAT32,
    Buffer,
    Expr,
    Store,
    below,
    call,
    const,
    from_index,
    guarded,
    to_index,
    where,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.ir.tensor import OpaqueOp, Pointwise, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.ops.activations import ACTIVATIONS

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_PARAMETERS = {"Sigmoid": 0, "Tanh": 0, "Relu": 0, "Softsign": 0, "Softplus": 0, "LeakyRelu": 1, "ThresholdedRelu": 1}
_PARAMETERS |= {"Elu": 1, "HardSigmoid": 2, "Affine": 2, "ScaledTanh": 2}
_ZERO = const(0, FLOAT32)
_WEIGHTS_WORTH_A_LAUNCH = 1 << 19
_LAUNCHED_STEPS = (64, 256, 1024, 4096)  # a length that changes gets a plan for each of these limits


@dataclass(frozen=True)
class _Unit:
    """What the equations of a cell can ask about one unit at one step. Gates are numbered as in the weights."""

    projected: Callable[[int], Expr]
    recurrent_bias: Callable[[int], Expr]
    peephole: Callable[[int, Expr], Expr]
    activated: Callable[..., Expr]

    def gate(self, number: int, mixed: Expr) -> Expr:
        return self.projected(number) + self.recurrent_bias(number) + mixed


type Equations = Callable[[_Unit, Sequence[Expr], Sequence[Expr]], list[Expr]]
type Cell = list[tuple[int, range, Equations]]
"""For each phase: the state vector that is multiplied, the gates that it is multiplied for, and the update."""


def _lstm_cell(input_forget: int) -> Cell:
    def step(unit: _Unit, sums: Sequence[Expr], state: Sequence[Expr]) -> list[Expr]:
        admit = unit.activated(0, unit.gate(0, sums[0]) + unit.peephole(0, state[1]))
        keep = 1 - admit if input_forget else unit.activated(0, unit.gate(2, sums[2]) + unit.peephole(2, state[1]))
        cell = keep * state[1] + admit * unit.activated(1, unit.gate(3, sums[3]))
        show = unit.activated(0, unit.gate(1, sums[1]) + unit.peephole(1, cell))
        return [show * unit.activated(2, cell, clipped=False), cell]

    return [(0, range(4), step)]


def _gru_cell(linear_before_reset: int) -> Cell:
    def gates(unit: _Unit, sums: Sequence[Expr]) -> list[Expr]:
        return [unit.activated(0, unit.gate(number, sums[number])) for number in range(2)]

    def whole(unit: _Unit, sums: Sequence[Expr], state: Sequence[Expr]) -> list[Expr]:
        keep, reset = gates(unit, sums)
        candidate = unit.activated(1, unit.projected(2) + reset * (sums[2] + unit.recurrent_bias(2)))
        return [(1 - keep) * candidate + keep * state[0]]

    def first_half(unit: _Unit, sums: Sequence[Expr], state: Sequence[Expr]) -> list[Expr]:
        keep, reset = gates(unit, sums)
        return [state[0], reset * state[0], keep]

    def second_half(unit: _Unit, sums: Sequence[Expr], state: Sequence[Expr]) -> list[Expr]:
        hidden, _, keep = state
        return [(1 - keep) * unit.activated(1, unit.gate(2, sums[0])) + keep * hidden, *state[1:]]

    return [(0, range(3), whole)] if linear_before_reset else [(0, range(2), first_half), (1, range(2, 3), second_half)]


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Callable[[Expr], Expr]]:
    """Each function takes its parameters from the front of `alphas` and `betas`."""
    spellings, supplies = {name.lower(): name for name in _PARAMETERS}, [list(alphas), list(betas)]

    def function(given: str) -> Callable[[Expr], Expr]:
        name = spellings.get(given.lower())
        if name is None or not all(supplies[: _PARAMETERS[name]]):
            raise Unsupported(f"the activation {given!r} is not implemented with these parameters")
        parameters = [supply.pop(0) for supply in supplies[: _PARAMETERS[name]]]
        return lambda value: ACTIVATIONS[name](value, *parameters)

    return [function(name) for name in names]


@lowers(*_GATES)
def recurrent(
    node: Node,
    x: Tensor,
    input_weights: Tensor,
    state_weights: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    if x.dtype != FLOAT32:
        raise Unsupported(f"{node.op_type} on {x.dtype} is not implemented")
    directions, usual = 1 + (direction == "bidirectional"), _USUAL_ACTIVATIONS[node.op_type]
    functions = _activations(activations or usual * directions, activation_alpha, activation_beta)
    node.require(len(functions) >= len(usual) * directions, "there are too few activations")
    node.require(x.rank == state_weights.rank == 3, "the input {} or the weights are not of rank 3", x.shape)
    initial = [hidden, cell][: 1 + (node.op_type == "LSTM")]
    if layout:
        x, initial = _swapped(x), [_swapped(part) if part and part.rank == 3 else part for part in initial]
    steps, batch, features = x.shape
    units = node.guards.fixed(state_weights.shape[2])
    columns = _GATES[node.op_type] * units
    node.require_shape(input_weights, (directions, columns, features), "W")
    node.require_shape(state_weights, (directions, columns, hidden_size or units), "R")
    node.require_shape(bias, (directions, 2 * columns), "B")
    node.require_shape(lengths, (batch,), "sequence_lens")
    node.require_shape(peepholes, (directions, 3 * units), "P")
    for part in initial:
        node.require_shape(part, (directions, batch, units), "the initial state")

    stacked = algebra.reshape(input_weights, (directions * columns, input_weights.shape[2]))
    projected = algebra.matmul(node, x, algebra.swap_last(stacked))
    cells: dict[str, Cell] = {"LSTM": _lstm_cell(input_forget), "GRU": _gru_cell(linear_before_reset)}
    cells["RNN"] = [(0, range(1), lambda unit, sums, state: [unit.activated(0, unit.gate(0, sums[0]))])]
    layer = _Layer(
        node,
        projected if bias is None else _with_input_bias(projected, bias, columns),
        algebra.laid_out(state_weights, (0, 2, 1)),
        bias,
        lengths,
        initial,
        peepholes,
        [functions[way * len(usual) :] for way in range(directions)],
        clip,
        direction == "reverse",
        cells[node.op_type],
    )
    shapes = [(steps, batch, directions, units), *[(batch, directions, units)] * len(initial)]
    outputs, *final = OpaqueOp(layer.operands(), [(shape, FLOAT32) for shape in shapes], layer.kernels).results
    if layout:
        return [algebra.transpose(outputs, (1, 0, 2, 3)), *final]
    return [algebra.transpose(outputs, (0, 2, 1, 3)), *map(_swapped, final)]


def _swapped(tensor: Tensor) -> Tensor:
    return algebra.transpose(tensor, (1, 0, 2))


def _with_input_bias(projected: Tensor, bias: Tensor, columns: int) -> Tensor:
    return Pointwise(projected.shape, lambda *at: projected[at] + bias[at[2] // columns, at[2] % columns])


@dataclass
class _Layer:
    """Each direction of each member of the batch is one sequence."""

    node: Node
    projected: Tensor
    weights: Tensor
    bias: Tensor | None
    lengths: Tensor | None
    initial: Sequence[Tensor | None]
    peepholes: Tensor | None
    functions: Sequence[Sequence[Callable[[Expr], Expr]]]
    clip: float | None
    is_reversed: bool
    cell: Cell

    def __post_init__(self) -> None:
        self.steps, self.batch, _ = self.projected.shape
        self.directions = len(self.functions)
        self.columns, self.units = (self.node.guards.fixed(extent) for extent in self.weights.shape[1:])
        self.most_steps = self._launched_steps()
        if given := self.lengths:
            message = "a sequence length is out of range"
            self.lengths = Pointwise([self.batch], lambda at: self.node.checked(given[at], self.steps + 1, message))

    def _launched_steps(self) -> int:
        """How many steps get launches of their own: none, unless one work-group would take longer than that."""
        profile, sequences = self.node.profile, size_hint(self.batch) * self.directions
        is_large = self.columns * self.units >= _WEIGHTS_WORTH_A_LAUNCH * len(self.cell)
        if profile.is_cpu or not is_large or 2 * sequences > profile.info.compute_units:
            return 0
        if isinstance(self.steps, int):
            return self.steps if self.steps <= _LAUNCHED_STEPS[-1] else 0
        return next((most for most in _LAUNCHED_STEPS if self.node.guards.at_least(most, self.steps)), 0)

    def operands(self) -> list[Tensor]:
        return [*filter(None, (self.projected, self.weights, self.bias, self.lengths, self.peepholes, *self.initial))]

    def kernels(self, read: Callable[..., Expr], buffers: list[Buffer]) -> list[Kernel]:
        directions, units = self.directions, self.units

        def optional(tensor: Tensor | None, *position: Index) -> Expr:
            return _ZERO if tensor is None else read(tensor, position)

        def length(sequence: Index) -> Expr:
            return read(self.lengths, [sequence // directions]) if self.lengths else from_index(self.steps)

        def time(sequence: Index, step: Index) -> Index:
            count = to_index(length(sequence), self.steps + 1)
            backwards = (count - 1 - 2 * step) * (1 if self.is_reversed else sequence % directions)
            return step + backwards * (ix.at_least(count - 1, step) if self.lengths else 1)

        def unit_at(sequence: Index, step: Index, unit: Index) -> _Unit:
            member, way, now = sequence // directions, sequence % directions, time(sequence, step)
            return _Unit(
                lambda gate: read(self.projected, (now, member, way * self.columns + gate * units + unit)),
                lambda gate: optional(self.bias, way, self.columns + gate * units + unit),
                lambda gate, cell: (
                    optional(self.peepholes, way, gate * units + unit) * cell if self.peepholes else _ZERO
                ),
                lambda number, value, clipped=True: self._activated(way, number, value, clipped),
            )

        def phase(source: int, gates: range, equations: Equations) -> Phase:
            return Phase(
                source,
                len(gates),
                lambda sequence, column, k: read(self.weights, (sequence % directions, gates[0] * units + column, k)),
                lambda sequence, step, unit, sums, state: equations(unit_at(sequence, step, unit), sums, state),
            )

        def initial(sequence: Index, unit: Index) -> list[Expr]:
            given = [optional(part, sequence % directions, sequence // directions, unit) for part in self.initial]
            return given + [_ZERO] * 2 * (len(self.cell) - 1)

        def step_stores(sequence: Index, step: Index, unit: Index, value: Expr) -> list[Store]:
            return [
                Store(buffers[0], (time(sequence, step) * self.batch * directions + sequence) * units + unit, value)
            ]

        def final_stores(sequence: Index, unit: Index, state: Sequence[Expr]) -> list[Store]:
            has_run = length(sequence) > 0
            pairs = zip(buffers[1:], state, strict=False)
            return [Store(buffer, sequence * units + unit, where(has_run, value, 0)) for buffer, value in pairs]

        phases = [phase(*described) for described in self.cell]
        sequences = self.batch * directions
        recurrence = Recurrence(sequences, self.steps, units, length, initial, phases, step_stores, final_stores)
        if self.most_steps:
            return stepwise_kernels(recurrence, self.most_steps, self.node.profile)
        return [recurrent_kernel(recurrence, self.node.profile)]

    def _activated(self, way: Index, number: int, value: Expr, clipped: bool) -> Expr:
        if clipped and self.clip is not None:
            value = call("min", call("max", value, -self.clip), self.clip)
        return guarded(below(way, 1), self.functions[0][number](value), self.functions[-1][number](value))
