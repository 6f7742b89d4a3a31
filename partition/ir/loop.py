"""Nodes that have plans of their own: a loop's body, or an If. Each ends the plan that computes its operands."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT64
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.graph.extract import values_captured, values_read
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, Shape, Tensor


@dataclass(frozen=True, kw_only=True)
class Region(ABC):
    graph: ir.Graph
    """The one that its nodes are in."""
    fixed: Mapping[ir.Value, Tensor] = field(default_factory=dict)
    """The same each time that it runs. What its nodes read from outside is added to these."""
    opsets: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def constants(self) -> dict[ir.Value, Tensor]:
        return {value: tensor for value, tensor in self.fixed.items() if isinstance(tensor, Constant)}

    @property
    def given(self) -> dict[ir.Value, Tensor]:
        """What each of its inputs is taken from, in order."""
        return {value: tensor for value, tensor in self.fixed.items() if value not in self.constants}

    @property
    def operands(self) -> list[Tensor]:
        return list(self.given.values())

    @property
    def likely_inputs(self) -> dict[ir.Value, tuple[Shape, np.dtype]]:
        """The shape and type of each input, as far as they can be told from outside."""
        return {value: (tensor.shape, tensor.dtype) for value, tensor in self.given.items()}

    @property
    @abstractmethod
    def nodes(self) -> Iterable[ir.Node]: ...

    @property
    @abstractmethod
    def captured(self) -> list[ir.Value]: ...

    @property
    @abstractmethod
    def outputs(self) -> list[ir.Value]: ...

    @property
    @abstractmethod
    def likely_shapes(self) -> list[Sequence[Index | None]]:
        """Of the results. A size that proves right is not a new symbol."""

    def finished(self, results: list[Tensor]) -> Sequence[Tensor]:
        """The node's outputs."""
        return results


@dataclass(frozen=True, kw_only=True)
class Call(Region):
    """One node, run once. Whichever of its plans a run takes, the plan after it is the same."""

    node: ir.Node

    @property
    def nodes(self) -> Iterable[ir.Node]:
        return [self.node]

    @property
    def captured(self) -> list[ir.Value]:
        return values_read(self.node)

    @property
    def outputs(self) -> list[ir.Value]:
        return list(self.node.outputs)

    @property
    def likely_shapes(self) -> list[Sequence[Index | None]]:
        named = {
            claim.value: extent
            for value, tensor in self.given.items()
            for claim, extent in zip(value.shape or (), tensor.shape, strict=False)
            if isinstance(claim, ir.SymbolicDim) and claim.value
        }
        return [
            [claim if isinstance(claim, int) else named.get(claim.value or "") for claim in value.shape or ()]
            for value in self.outputs
        ]


@dataclass(frozen=True)
class Carried:
    input: ir.Value
    output: ir.Value
    initial: Tensor


@dataclass(frozen=True, kw_only=True)
class Loop(Region):
    """The results are the last of each carried value, and all `stacked` outputs along a new first axis."""

    title: str
    """Names the node in errors."""
    count: Tensor
    """The most iterations."""
    carried: Sequence[Carried]
    stacked: Sequence[ir.Value]
    then: Callable[[list[Tensor]], Sequence[Tensor]]
    """Turns the results into the node's outputs."""
    has_condition: bool = False
    """Whether the first carried value says if there is another iteration."""
    counter: ir.Value | None = None
    sliced: Mapping[ir.Value, Tensor] = field(default_factory=dict)
    """Each iteration gets the next slice along the first axis."""

    @property
    def given(self) -> dict[ir.Value, Tensor]:
        return {**{each.input: each.initial for each in self.carried}, **self.sliced, **super().given}

    @property
    def operands(self) -> list[Tensor]:
        return [self.count, *self.given.values()]

    @property
    def likely_inputs(self) -> dict[ir.Value, tuple[Shape, np.dtype]]:
        """The counter comes last."""
        slices = {value: (tensor.shape[1:], tensor.dtype) for value, tensor in self.sliced.items()}
        return super().likely_inputs | slices | ({self.counter: ((), INT64)} if self.counter else {})

    @property
    def nodes(self) -> Iterable[ir.Node]:
        return self.graph

    @property
    def captured(self) -> list[ir.Value]:
        return values_captured(self.graph)

    @property
    def outputs(self) -> list[ir.Value]:
        return [*(each.output for each in self.carried), *self.stacked]

    @property
    def likely_shapes(self) -> list[Sequence[Index | None]]:
        stacks = [[None, *declared_extents(value)] for value in self.stacked]
        return [*(each.initial.shape for each in self.carried), *stacks]

    def finished(self, results: list[Tensor]) -> Sequence[Tensor]:
        return self.then(results)


def declared_extents(value: ir.Value) -> list[int | None]:
    return [extent if isinstance(extent, int) else None for extent in value.shape or ()]


def empty_stack(value: ir.Value) -> np.ndarray:
    """The output `value` after no iterations."""
    shape = [0, *(extent or 0 for extent in declared_extents(value))]
    return np.empty(shape, (value.dtype or ir.DataType.FLOAT).numpy())


def description(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """What the plan after a region is told of a result, as if it had been read back."""
    return np.array([ir.DataType.from_numpy(dtype), len(shape), *shape], np.int64)
