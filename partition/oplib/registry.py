"""The table of lowerings, and what a lowering can ask about its node."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import numpy as np
import onnx
import onnx_ir as ir

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT64, Arithmetic, Expr, cast, checked, to_index, where
from onnxruntime_ep_opencl.kernels_cl.ir.expr import from_index as index_expr
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.partition.graph.errors import InputError, Unsupported
from onnxruntime_ep_opencl.partition.ir.guards import ShapeGuards
from onnxruntime_ep_opencl.partition.ir.host_values import host_index, opaque
from onnxruntime_ep_opencl.partition.ir.loop import Region
from onnxruntime_ep_opencl.partition.ir.tensor import Tensor


@dataclass(frozen=True)
class Inline:
    """Returned by a lowering to have `graph` lowered on `inputs` in the node's place.

    `then(node, outputs)` turns the graph's outputs into the node's, or into another Inline. `keep` lists the tensors
    that it holds on to, so that a read-back in between does not make the device compute them again.
    """

    graph: ir.Graph
    inputs: Sequence[Tensor | None] = ()
    then: Callable[[Node, list[Tensor]], Lowered] | None = None
    keep: Sequence[Tensor] = ()


_OPERANDS: dict[Any, Arithmetic] = {ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "tf32"}  # tf32 holds a bfloat16
_MOST_FORKS = 5
_NO_NODES = ir.Graph([], [], nodes=[])


def resuming(then: Callable[[Node], Lowered], keep: Sequence[Tensor]) -> Inline:
    """For a lowering that needs the value of a tensor of its own: only `then` is repeated after the read-back."""
    return Inline(_NO_NODES, then=lambda node, _: then(node), keep=keep)


type Lowered = Tensor | Sequence[Tensor | None] | Inline | Region
type InPlace = Callable[[ir.Node], Mapping[int, int]]


@dataclass(frozen=True)
class Operator:
    lower: Callable[..., Lowered]
    attributes: frozenset[str] | None
    """None if it takes any."""
    moves_data: bool
    raw_types: bool
    in_place: InPlace | None


OPERATORS: dict[tuple[str, str], Operator] = {}


def lowers[Function: Callable[..., Lowered]](
    *op_types: str, moves_data: bool = False, raw_types: bool = False, in_place: InPlace | None = None
) -> Callable[[Function], Function]:
    """Register `function(node, *inputs, **attributes)` for operators named `Add` or `com.microsoft.Gelu`.

    Omitted inputs are None. A node with an attribute that the function does not name stays on the CPU.
    With `raw_types`, the function is also given types that kernels cannot read, and must refuse those it can't handle.
    `in_place(node)` gives, for an output, the input whose memory it may share.
    """

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        names = frozenset(parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY)
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
        for op_type in op_types:
            domain, _, name = op_type.rpartition(".")
            OPERATORS[domain, name] = Operator(function, None if takes_any else names, moves_data, raw_types, in_place)
        return function

    return register


class LoweringState(Protocol):
    """What a node needs of the walk over its graph."""

    profile: Profile
    precision: Arithmetic
    guards: ShapeGuards
    shared: dict[Hashable, Tensor]
    errors: list[str]
    draws: int
    called: ir.Node | None
    forks: frozenset[Hashable]

    def find_operator(self, domain: str, op_type: str) -> Operator | None: ...

    def host_elements(self, tensor: Tensor) -> list[Expr]: ...

    def run_number(self) -> Index: ...


class Node:
    """A node that is being lowered. Raise `Unsupported` for types and attributes before looking at shapes or values."""

    def __init__(self, source: ir.Node, opset: int, lowering: LoweringState) -> None:
        self.source, self.opset, self.op_type = source, opset, source.op_type
        self.name = source.name or f"{source.op_type}({source.outputs[0].name})"
        self.profile = lowering.profile
        own = None if self.profile.is_cpu or not source.outputs else _OPERANDS.get(source.outputs[0].dtype)
        self.precision: Arithmetic = own or lowering.precision
        """A 16-bit node takes operands as its types say. A CPU would only spend time on converting them."""
        self.guards = lowering.guards
        self._lowering = lowering

    def lower_as(self, op_type: str, *inputs: Tensor | None, **attributes: Any) -> Any:
        """Lower a part of this node as the newest form of a standard operator."""
        if (operator := self._lowering.find_operator("", op_type)) is None:
            raise Unsupported(f"the operator {op_type} is not implemented")
        part = copy.copy(self)
        part.op_type, part.opset = op_type, onnx.defs.onnx_opset_version()
        return operator.lower(part, *inputs, **attributes)

    def shared(self, make: Callable[..., Tensor], *arguments: Hashable) -> Tensor:
        """`make(node, *arguments)`, made once for all the nodes that ask for it."""
        made, key = self._lowering.shared, (make, *arguments)
        if key not in made:
            made[key] = make(self, *arguments)
        return made[key]

    def wants(self, output: int) -> bool:
        return output < len(self.source.outputs) and bool(self.source.outputs[output].name)

    def declared_type(self, number: int) -> np.dtype | None:
        """The ONNX type of an input, where float16 must be told from float32."""
        value = self.source.inputs[number]
        return None if value is None or value.dtype is None else value.dtype.numpy()

    @property
    def title(self) -> str:
        return f"{self.op_type} node {self.name!r}"

    def fail(self, message: str) -> NoReturn:
        raise InputError(f"{self.title}: {message}")

    def require(self, condition: bool, message: str, *shapes: Sequence[Index]) -> None:
        """Fail unless `condition`. Each {} in `message` stands for one of `shapes`."""
        if not condition:
            self.fail(message.format(*([self.guards.peek(extent) for extent in shape] for shape in shapes)))

    def require_shape(self, tensor: Tensor | None, shape: Sequence[Index], what: str) -> None:
        """An omitted input passes."""
        if tensor is not None:
            fits = tensor.rank == len(shape) and all(map(self.guards.equal, tensor.shape, shape))
            self.require(fits, what + " has the shape {} instead of {}", tensor.shape, shape)

    def require_kind(self, tensor: Tensor, kinds: str) -> None:
        """Leave the node to the CPU unless the type is one of NumPy's `kinds`, such as "fi"."""
        if tensor.dtype.kind not in kinds:
            raise Unsupported(f"{self.op_type} on {tensor.dtype} is not implemented")

    def axis(self, axis: int, rank: int) -> int:
        self.require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
        return axis % rank

    def values(self, tensor: Tensor) -> list[Expr]:
        """The elements, as expressions that the host can evaluate. This may split the plan with a read-back."""
        return self._lowering.host_elements(tensor)

    def sizes(self, tensor: Tensor) -> list[Index]:
        """Integer elements that may change from run to run."""
        return [host_index(value) for value in self.values(tensor)]

    def numbers(self, tensor: Tensor) -> list[Any]:
        """Elements that the plan is specialised on."""
        return [self.guards.fixed_expr(value).attr.item() for value in self.values(tensor)]

    def value(self, tensor: Tensor) -> Expr:
        """Like `values`, for an input that must have one element."""
        self.require(self.guards.equal(tensor.size, 1), "an input of shape {} should be a scalar", tensor.shape)
        return self.values(tensor)[0]

    def size(self, extent: Index, what: str = "an output dimension") -> Index:
        """`extent` as a dimension."""
        self.require(self.guards.at_least(extent, 0), what + " would be negative: {}", [extent])
        return ix.as_size(extent)

    def index_into(self, value: Expr, extent: Index, count: Index) -> Index:
        """An index from the data, counted from the end if negative. `count` is how many of them are used."""
        if not self.guards.at_least(extent, 1):
            self.require(self.guards.equal(count, 0), "an index points into an empty axis")
            return 0
        value = cast(value, INT64)
        return to_index(self.checked(where(value < 0, value + index_expr(extent), value), extent), extent)

    def checked(self, value: Expr, extent: Index, message: str = "an index is out of range") -> Expr:
        """`value` if it is in [0, extent). Otherwise 0, and the run raises an error."""
        self._lowering.errors.append(f"{self.title}: {message}")
        return checked(value, extent, len(self._lowering.errors))

    def may_fork(self, question: Hashable) -> bool:
        """Whether all that follows may be planned again for each answer. Every new question doubles the plans."""
        lowering = self._lowering
        if question not in lowering.forks and len(lowering.forks) >= _MOST_FORKS:
            return False
        lowering.forks |= {question}
        return True

    @property
    def is_called(self) -> bool:
        """Whether it has plans of its own already."""
        return self._lowering.called is self.source

    def next_draw(self) -> Index:
        """For random operators: a number that is new for each call and in each run of the session."""
        self._lowering.draws += 1
        return self._lowering.run_number() + opaque(self._lowering.draws << 40)
