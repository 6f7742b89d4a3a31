"""A loop whose body is planned once and run for each iteration. It ends the plan that computes its operands."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, Tensor


@dataclass(frozen=True)
class Carried:
    input: ir.Value
    output: ir.Value
    initial: Tensor


@dataclass(frozen=True)
class Loop:
    """The results are the last of each carried value, and all `stacked` outputs along a new first axis."""

    body: ir.Graph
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
    fixed: Mapping[ir.Value, Tensor] = field(default_factory=dict)
    """The same in every iteration. What the body reads from outside is added to these."""
    opsets: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def constants(self) -> dict[ir.Value, Tensor]:
        return {value: tensor for value, tensor in self.fixed.items() if isinstance(tensor, Constant)}

    @cached_property
    def given(self) -> dict[ir.Value, Tensor]:
        """What each input of a iteration is taken from, in order. The counter follows them."""
        computed = {value: tensor for value, tensor in self.fixed.items() if value not in self.constants}
        return {**{each.input: each.initial for each in self.carried}, **self.sliced, **computed}

    @property
    def operands(self) -> list[Tensor]:
        return [self.count, *self.given.values()]

    @property
    def outputs(self) -> list[ir.Value]:
        return [*(each.output for each in self.carried), *self.stacked]

    @property
    def likely_shapes(self) -> list[Sequence[Index | None]]:
        """Of the results. A size that proves right is not a new symbol."""
        stacks = [[None, *declared_extents(value)] for value in self.stacked]
        return [*(each.initial.shape for each in self.carried), *stacks]


def declared_extents(value: ir.Value) -> list[int | None]:
    return [extent if isinstance(extent, int) else None for extent in value.shape or ()]


def empty_stack(value: ir.Value) -> np.ndarray:
    """The output `value` after no iterations."""
    shape = [0, *(extent or 0 for extent in declared_extents(value))]
    return np.empty(shape, (value.dtype or ir.DataType.FLOAT).numpy())


def description(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """What the plan after a loop is told of a result, as if it had been read back."""
    return np.array([ir.DataType.from_numpy(dtype), len(shape), *shape], np.int64)
