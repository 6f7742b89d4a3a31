"""Lowers a graph node by node, as far as it can get without a value from the device."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT64, Arithmetic, Expr, const, from_index
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.partition.graph.errors import InputError, Unsupported
from onnxruntime_ep_opencl.partition.graph.extract import is_constant, values_read
from onnxruntime_ep_opencl.partition.ir import host_values
from onnxruntime_ep_opencl.partition.ir.guards import ShapeGuards
from onnxruntime_ep_opencl.partition.ir.host_values import NotOnHost
from onnxruntime_ep_opencl.partition.ir.loop import Call, Loop, Region
from onnxruntime_ep_opencl.partition.ir.tensor import (
    Constant,
    Formula,
    HostTensor,
    Input,
    Pointwise,
    Shape,
    Tensor,
    TensorSequence,
    dependencies,
)
from onnxruntime_ep_opencl.partition.oplib.registry import Inline, Lowered, Node, Operator
from onnxruntime_ep_opencl.partition.ops import find_operator

MOST_HOST_ELEMENTS = 1 << 16


@dataclass(frozen=True, eq=False)
class Scope:
    """One use of a graph: a loop's body has a scope for each iteration."""

    graph: ir.Graph
    opsets: dict[str, int]
    parent: Scope | None = None

    def key(self, value: ir.Value) -> tuple[Scope, ir.Value]:
        scope = self
        while scope.parent and scope.graph is not value.graph:
            scope = scope.parent
        return scope, value


@dataclass(frozen=True)
class Step:
    node: ir.Node
    scope: Scope
    finishes: tuple[Inline, Scope] | None = None
    """Set once the node has been replaced by a graph, whose outputs this step waits for."""

    @cached_property
    def awaited(self) -> list[tuple[Scope, ir.Value]]:
        """The computed values that it reads. Every plan after a read-back asks each pending step again."""
        keys = [self.scope.key(value) for value in values_read(self.node)]
        if self.finishes:
            inline, scope = self.finishes
            keys += [scope.key(value) for value in inline.graph.outputs]
        return [key for key in keys if not is_constant(key[1])]


class _AwaitsLoop(Exception):
    """A step is lowered again once its loop has run."""


def _read_through(tensors: Iterable[Tensor]) -> list[Tensor]:
    """What the readers of `tensors` really read."""
    found: dict[Tensor, bool] = {}
    pending = list(tensors)[::-1]
    while pending:
        if (tensor := pending.pop()) not in found:
            is_open = isinstance(tensor, TensorSequence) or (isinstance(tensor, Formula) and tensor.is_open)
            found[tensor] = not is_open
            pending += reversed(tensor.sources) if is_open else ()
    return [tensor for tensor, is_read in found.items() if is_read]


def operator_for(node: ir.Node) -> Operator:
    operator = find_operator(node.domain, node.op_type)
    if operator is None:
        raise Unsupported(f"the operator {node.domain + '.' * bool(node.domain)}{node.op_type} is not implemented")
    if operator.attributes is not None and (unknown := node.attributes.keys() - operator.attributes):
        raise Unsupported(f"the attribute {min(unknown)} is not implemented")
    return operator


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {
        name: attribute.value.numpy() if attribute.type == ir.AttributeType.TENSOR else attribute.value
        for name, attribute in node.attributes.items()
    }


def constant_for(value: ir.Value) -> Constant:
    weight = value.const_value
    assert weight is not None
    return Constant(value, weight.shape.numpy(), weight.dtype.numpy(), weight.numpy)


class Lowering:
    """The state of one walk over a graph. After a read-back, a copy goes on from where this one stopped."""

    find_operator = staticmethod(find_operator)

    def __init__(self, profile: Profile, precision: Arithmetic) -> None:
        self.profile, self.precision = profile, precision
        self.guards = ShapeGuards({})
        self.pattern: list[Index] = []
        """What each number of a run (dimensions first) must be, or else the symbol that it binds."""
        self.checked = 0
        """How much of the pattern earlier plans of the run have checked."""
        self.value_inputs: list[int | None] = []
        """The inputs whose elements follow in `pattern`; None stands for the number of the run."""
        self.errors: list[str] = []
        self.draws = 0
        self.called: ir.Node | None = None
        """The node that this walk is a `Call` of."""
        self.forks: frozenset[Hashable] = frozenset()
        """The questions that have chosen a branch so far, and that another run may answer otherwise."""
        self.shared: dict[Hashable, Tensor] = {}
        self.pending: list[Step] = []
        self.needed: list[Tensor] = []
        """What must be read back before the pending steps can go on."""
        self.loop: Region | None = None
        """What must run then."""
        self._looping: Step | None = None
        self._loop_results: dict[Step | None, list[Tensor]] = {}
        self._input_count = 0
        self._tensors: dict[tuple[Scope, ir.Value], Tensor | None] = {}
        self._host_copies: dict[Tensor, Tensor] = {}
        self._on_host = host_values.HostElements(self.guards)
        self._run_number: Index | None = None
        self._input_value: Callable[[int], np.ndarray] | None = None
        self._outputs: list[tuple[Scope, ir.Value]] = []

    def start(self, model: ir.Model, shapes: Sequence[Sequence[int]]) -> None:
        scope = Scope(model.graph, dict(model.opset_imports))
        named: dict[tuple[str, int], ix.Symbol] = {}
        for number, (value, shape) in enumerate(zip(model.graph.inputs, shapes, strict=True)):
            assert value.dtype is not None
            dimensions = self.dimensions(value, shape, named)
            self.pattern += dimensions
            self._tensors[scope, value] = Input(number, dimensions, value.dtype.numpy())
        self.pending = [Step(node, scope) for node in model.graph]
        self._outputs = [(scope, value) for value in model.graph.outputs]
        self._input_count = len(shapes)

    def start_iteration(self, loop: Region, shapes: Sequence[Sequence[int]]) -> None:
        self._start_region(loop, self._region_inputs(loop.likely_inputs, shapes))

    def start_iterations(
        self, loop: Loop, shapes: Sequence[Sequence[int]], iteration: ix.Var
    ) -> tuple[list[Tensor], Index]:
        """For any one of several iterations. Returns the state, and how many iterations are left.

        Sliced inputs arrive whole. Two empty inputs follow, whose first extents are the counter and that number.
        """
        likely = {value: (tensor.shape, tensor.dtype) for value, tensor in loop.given.items()}
        inputs = self._region_inputs(likely, shapes[:-2])
        first, left = (self._next_input(shape, INT64, ()).shape[0] for shape in shapes[-2:])

        def slice_of(whole: Tensor) -> Tensor:
            return Pointwise(whole.shape[1:], lambda *at: whole[(first + iteration, *at)])

        inputs |= {value: slice_of(inputs[value]) for value in loop.sliced}
        if loop.counter:
            inputs[loop.counter] = Pointwise((), lambda: from_index(first) + from_index(iteration))
        self._start_region(loop, inputs)
        return [inputs[each.input] for each in loop.carried], left

    def _region_inputs(
        self, likely_inputs: Mapping[ir.Value, tuple[Shape, np.dtype]], shapes: Sequence[Sequence[int]]
    ) -> dict[ir.Value, Tensor]:
        """Sizes that are compiled in around a region are compiled into it, where they prove true."""
        symbols: dict[Index, Index] = {}
        inputs: dict[ir.Value, Tensor] = {}
        for (value, (outer, dtype)), shape in zip(likely_inputs.items(), shapes, strict=True):
            likely: list[Index | None] = []
            for size, extent in zip(outer, shape, strict=False):
                if not isinstance(size, int) and size not in symbols:
                    symbols[size] = self.guards.symbol(extent, size_hint(size))
                likely.append(symbols.get(size, size))
            inputs[value] = self._next_input(shape, dtype, likely)
        return inputs

    def _start_region(self, region: Region, inputs: Mapping[ir.Value, Tensor]) -> None:
        scope = Scope(region.graph, dict(region.opsets))
        self._tensors = {(scope, value): tensor for value, tensor in {**region.constants, **inputs}.items()}
        self.called = region.node if isinstance(region, Call) else None
        self.pending = [Step(node, scope) for node in region.nodes]
        self._outputs = [(scope, value) for value in region.outputs]

    def _next_input(self, shape: Sequence[int], dtype: np.dtype, likely: Sequence[Index | None]) -> Input:
        guesses = likely if len(likely) == len(shape) else [None] * len(shape)
        dimensions = [
            guess if guess is not None and self.guards.peek(guess) == extent else self.guards.symbol(extent)
            for guess, extent in zip(guesses, shape, strict=True)
        ]
        self.pattern += dimensions
        self._input_count += 1
        return Input(self._input_count - 1, dimensions, dtype)

    def dimensions(self, value: ir.Value, shape: Sequence[int], named: dict[tuple[str, int], ix.Symbol]) -> list[Index]:
        """Declared sizes are compiled in where they prove true. A name is shared between tensors, never within one."""
        declared = (
            list(value.shape) if value.shape is not None and len(value.shape) == len(shape) else [None] * len(shape)
        )
        dimensions: list[Index] = []
        for axis, (claim, extent) in enumerate(zip(declared, shape, strict=True)):
            name = claim.value if isinstance(claim, ir.SymbolicDim) else None
            symbol = named.get((name, extent)) if name else None
            if isinstance(claim, int) and claim == extent:
                dimensions.append(extent)
                continue
            if symbol is None or symbol in dimensions:
                symbol = self.guards.symbol(extent, hint=1 if axis == 0 and len(shape) > 1 else 256)
            if name:
                named.setdefault((name, extent), symbol)
            dimensions.append(symbol)
        return dimensions

    def resumed(self, numbers: Sequence[int], values: Sequence[np.ndarray]) -> Lowering:
        """A copy for a run that had these `numbers`, and then read back `values` for what is needed.

        After a loop, the values go on with a description of each result. The results become further inputs.
        """
        later = copy.copy(self)
        bound = zip(self.pattern, numbers, strict=True)
        later.guards = ShapeGuards({key: number for key, number in bound if isinstance(key, ix.Symbol)})
        later.pattern, later.checked, later.errors = list(self.pattern), len(self.pattern), list(self.errors)
        later._on_host = self._on_host.resumed(later.guards)
        later._tensors, later._host_copies = dict(self._tensors), dict(self._host_copies)
        later.value_inputs, later.needed, later.shared = [], [], {}
        for tensor, array in zip(self.needed, values, strict=False):
            later._bind(tensor, array)
        later.loop, later._loop_results = None, {}
        if self.loop:
            results = later._loop_results[self._looping] = []
            for described, likely in zip(values[len(self.needed) :], self.loop.likely_shapes, strict=True):
                dtype, rank, *shape = described.tolist()
                later.pattern += [dtype, rank]
                results.append(later._next_input(shape, ir.DataType(dtype).numpy(), likely))
        return later

    def advance(self, input_value: Callable[[int], np.ndarray] | None) -> None:
        """Lower every pending step that does not wait for a read-back."""
        self._input_value = input_value
        steps, self.pending = self.pending[::-1], []
        is_lowered = self._tensors.__contains__
        while steps:
            step = steps.pop()
            try:
                if all(map(is_lowered, step.awaited)):
                    steps += reversed(self._lower(step))
                    continue
            except _AwaitsLoop:
                pass
            except NotOnHost as missing:
                if missing.tensor not in self.needed:
                    self.needed.append(missing.tensor)
            self.pending.append(step)
        self._input_value = None

    def outputs(self) -> list[Tensor]:
        return [tensor for key in self._outputs if (tensor := self._tensor(key))]

    def alive(self) -> list[Tensor]:
        """What the pending steps and the graph's outputs will read."""
        keys = chain(self._outputs, *(step.awaited for step in self.pending))
        kept = [tensor for step in self.pending if step.finishes for tensor in step.finishes[0].keep]
        tensors = [*kept, *filter(None, map(self._tensors.get, keys))]
        return _read_through(tensors)

    def _tensor(self, key: tuple[Scope, ir.Value]) -> Tensor | None:
        if key not in self._tensors:
            self._tensors[key] = constant_for(key[1])
        return self._tensors[key]

    def _lower(self, step: Step) -> list[Step]:
        source, scope = step.node, step.scope
        node = Node(source, scope.opsets.get(source.domain, 1), self)
        result: Lowered
        if step.finishes:
            inline, inner = step.finishes
            outputs: list[Any] = [self._tensor(inner.key(value)) for value in inline.graph.outputs]
            result = inline.then(node, outputs) if inline.then else outputs
        else:
            inputs = [None if value is None else self._tensor(scope.key(value)) for value in source.inputs]
            result = operator_for(source).lower(node, *inputs, **attributes_of(source))
        if isinstance(result, Region):
            result = result.finished(self._results_of(result, step))
        if isinstance(result, Inline):
            inner = Scope(result.graph, scope.opsets | result.graph.opset_imports, scope)
            given = [*result.inputs, *[None] * len(result.graph.inputs)]
            self._tensors |= {(inner, value): tensor for value, tensor in zip(result.graph.inputs, given, strict=False)}
            return [*(Step(part, inner) for part in result.graph), replace(step, finishes=(result, inner))]
        results = [result] if isinstance(result, Tensor) else result
        for value, tensor in zip(source.outputs, results, strict=False):
            if tensor is not None:
                tensor = self._tensors[scope, value] = host_values.folded(tensor, self.guards)
                for made in dependencies([tensor], lambda part: part.node is not None):
                    made.node = "" if isinstance(made, Input | Constant) else node.name
        missing = [value.name for value in source.outputs if value.name and (scope, value) not in self._tensors]
        if missing:
            raise Unsupported(f"the output {missing[0]!r} of {source.op_type} is not implemented")
        return []

    def _results_of(self, loop: Region, step: Step) -> list[Tensor]:
        if step in self._loop_results:
            return self._loop_results[step]
        if self.loop is None:
            outside = {value: self._tensor(step.scope.key(value)) for value in loop.captured}
            fixed = {**loop.fixed, **{value: tensor for value, tensor in outside.items() if tensor}}
            self.loop = replace(loop, fixed=fixed, opsets=step.scope.opsets | loop.graph.opset_imports)
            self._looping = step
        raise _AwaitsLoop

    def host_elements(self, tensor: Tensor) -> list[Expr]:
        if isinstance(tensor, Constant):
            return [const(value, tensor.dtype) for value in tensor.fetch().ravel()]
        shape = [self.guards.fixed(extent) for extent in tensor.shape]
        if np.prod(shape) > MOST_HOST_ELEMENTS:
            raise InputError(f"a tensor of shape {shape} is too large to give sizes, axes or a condition")
        if 0 in shape:
            return []
        on_host = self._host_copy(tensor, any_size=True)
        if on_host is not None or tensor.is_small:
            elements = self._on_host.of(on_host or tensor, self._host_copy)
            if elements is not None:
                return elements
        raise NotOnHost(tensor)

    def _host_copy(self, tensor: Tensor, any_size: bool = False) -> Tensor | None:
        is_at_hand = self._input_value and (any_size or tensor.is_small)
        if tensor not in self._host_copies and isinstance(tensor, Input) and is_at_hand:
            assert self._input_value
            self.value_inputs.append(tensor.number)
            self._bind(tensor, self._input_value(tensor.number))
        return self._host_copies.get(tensor)

    def _bind(self, tensor: Tensor, array: np.ndarray) -> None:
        symbols = [self.guards.symbol(number, signed=True) for number in host_values.as_integers(array)]
        self.pattern += symbols
        elements = [host_values.from_integer(symbol, tensor.dtype) for symbol in symbols]
        self._host_copies[tensor] = HostTensor(array.shape, tensor.dtype, elements)

    def run_number(self) -> Index:
        if self._run_number is None:
            self._run_number = self.guards.symbol(0)
            self.pattern.append(self._run_number)
            self.value_inputs.append(None)
        return self._run_number
