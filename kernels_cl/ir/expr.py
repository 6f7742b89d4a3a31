"""Scalar expressions: what one element of a tensor is, in terms of other elements."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.functions import FUNCTIONS
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import recombined
from onnxruntime_ep_opencl.kernels_cl.ir.recursion import Trampoline

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
type Operand = Expr | float | np.generic
type Arithmetic = Literal["fp32", "tf32", "fp16", "exact"]
"""`exact`: the operands are floats that hold integers of at most 9 bits, and the result is their int32 sum."""
READS = "reads"
"""In `free` of everything that contains a read."""
_DEVICE_ONLY = {"read": frozenset((READS,)), **{op: frozenset((op,)) for op in ("load", "fold", "check")}}
_NESTED_NODES = 12


@dataclass(eq=False)
class Buffer:
    """Device memory as a kernel sees it. float16 and bfloat16 are only storage types: they are read as float32."""

    dtype: np.dtype
    size: Index
    zeroed: bool = False
    """It starts as zeros, and its kernels leave it so."""

    @property
    def nbytes(self) -> Index:
        return self.size * self.dtype.itemsize


def computed_as(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if dtype in (FLOAT16, BFLOAT16) else dtype


def _operator(name: str, reverse: bool = False) -> Callable[[Expr, Operand], Expr]:
    return lambda self, other: call(name, other, self) if reverse else call(name, self, other)


class Expr:
    """A node of an expression. Python's operators build nodes, except `==`: use `equal`."""

    __slots__ = ("args", "attr", "dtype", "free", "op")
    __array_ufunc__ = None

    def __init__(self, op: str, dtype: np.dtype, args: tuple[Any, ...] = (), attr: Any = None) -> None:
        self.op, self.dtype, self.args, self.attr = op, dtype, args, attr
        free = frozenset((self,)) if op == "name" else _DEVICE_ONLY.get(op, ix.NOTHING)
        for arg in args:
            if type(arg) is not int and not arg.free <= free:
                free = free | arg.free if free else arg.free
        self.free: frozenset[Any] = free.difference(attr) if op == "fold" else free

    __add__, __radd__ = _operator("add"), _operator("add", reverse=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reverse=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reverse=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reverse=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reverse=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reverse=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")

    def __neg__(self) -> Expr:
        return call("negate", self)

    def __invert__(self) -> Expr:
        return call("not", self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value: use where()")

    def indices(self) -> list[Index]:
        """The indices that it is computed from."""
        return [arg for node in walk(self) for arg in node.args if isinstance(arg, ix.Poly)]


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    offset: Index
    value: Expr
    condition: Expr | None = None
    """It must be the same for all lanes of a vector."""


def const(value: Any, dtype: np.dtype) -> Expr:
    with np.errstate(all="ignore"):
        return Expr("const", dtype, (), np.asarray(value).astype(dtype)[()])


TRUE, FALSE = const(True, BOOL), const(False, BOOL)


def named(name: str, dtype: np.dtype, lane: Index = 0) -> Expr:
    """A C variable that a template declares; a vector if `lane` is given."""
    return Expr("name", dtype, (lane,), name)


def _lifted(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    lifted = tuple(operand if isinstance(operand, Expr) else const(operand, dtype) for operand in operands)
    if any(operand.dtype != dtype for operand in lifted):
        raise TypeError(f"operands differ in type: {[str(operand.dtype) for operand in lifted]}")
    return lifted


def call(name: str, *operands: Operand) -> Expr:
    """One of FUNCTIONS on operands of one type. Plain numbers take that type."""
    function, args = FUNCTIONS[name], _lifted(operands)
    dtype = BOOL if function.is_test else args[0].dtype
    if all(arg.op == "const" for arg in args):
        with np.errstate(all="ignore"):
            return const(function.on_host(*(arg.attr for arg in args)), dtype)
    if dtype == BOOL and name in ("and", "or"):
        for known, other in (args, args[::-1]):
            if known.op == "const":
                return other if known.attr == (name == "and") else known
    if name == "add" and dtype == FLOAT32:
        for one, other in (args, args[::-1]):
            if one.op == "const" and one.attr == 1 and other.op == "call" and other.attr == "erf":
                return _erf_plus_one(other.args[0])
    return Expr("call", dtype, args, name)


def _erf_plus_one(value: Expr) -> Expr:
    """The heart of GELU, which needs neither the last digits of a small erf nor an exact division by the root of 2."""
    if (
        value.op == "call"
        and value.attr == "divide_exactly"
        and value.args[1].op == "const"
        and 1 <= value.args[1].attr <= 2
    ):
        value = value.args[0] * (1 / float(value.args[1].attr))
    return call("erf_plus_one", value)


def equal(left: Operand, right: Operand) -> Expr:
    return call("equal", left, right)


def where(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    """Both sides are evaluated."""
    return _choose("where", condition, if_true, if_false)


def guarded(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    """Only the chosen side is evaluated, so the other may read out of range."""
    return _choose("guard", condition, if_true, if_false)


def _choose(op: str, condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    sides = _lifted((if_true, if_false))
    if condition.op == "const":
        return sides[0 if condition.attr else 1]
    return Expr(op, sides[0].dtype, (condition, *sides))


def cast(value: Expr, dtype: np.dtype) -> Expr:
    if value.dtype == dtype:
        return value
    return const(value.attr, dtype) if value.op == "const" else Expr("cast", dtype, (value,))


def bitcast(value: Expr, dtype: np.dtype) -> Expr:
    return const(value.attr.view(dtype), dtype) if value.op == "const" else Expr("bitcast", dtype, (value,))


def from_index(index: Index, dtype: np.dtype = INT64) -> Expr:
    return cast(Expr("index", INT64, (index,)), dtype) if isinstance(index, ix.Poly) else const(index, dtype)


def bit_field(word: Expr, number: Index, bits: int) -> Expr:
    """Field `number` of an unsigned integer, counted from its low end."""
    return call("shift_right", word, from_index(number * bits, word.dtype)) & (2**bits - 1)


def to_index(value: Expr, extent: Index | None = None) -> Index:
    """An integer as an index. The caller promises that it fits 32 bits, and is in [0, extent) if that is given."""
    if value.op == "const":
        return int(value.attr)
    return value.args[0] if value.op == "index" else ix.Value(value, extent)


def below(index: Index, limit: Index) -> Expr:
    """index < limit."""
    if ix.always_below(index, limit):
        return TRUE
    if ix.never_negative(index - limit):
        return FALSE
    # Rounding away a common factor frees the test from the lane of a vector.
    slack = limit - index - 1
    for lanes in (16, 8, 4):
        rounded = slack // lanes
        if isinstance(rounded, int):
            return TRUE if rounded >= 0 else FALSE
        if len(ix.free_in(rounded)) < len(ix.free_in(slack)):
            return Expr("test", BOOL, (rounded,))
    return Expr("test", BOOL, (slack,))


def within(index: Index, extent: Index) -> Expr:
    return below(-1, index) & below(index, extent)


def checked(value: Expr, extent: Index, code: int) -> Expr:
    """`value` if it is in [0, extent). Otherwise 0, and the kernel reports `code`."""
    if value.op == "const" and value.attr >= 0 and ix.always_below(int(value.attr), extent):
        return value
    return Expr("check", INT64, (cast(value, INT64), from_index(extent)), code)


def load(buffer: Buffer, offset: Index) -> Expr:
    return Expr("load", computed_as(buffer.dtype), (offset,), buffer)


def fold(count: Index, initial: Sequence[Expr], step: Callable[..., Sequence[Expr]]) -> list[Expr]:
    """A serial loop: `state = step(i, *state)` for each i below `count`. Short loops are unrolled."""
    if isinstance(count, int) and count <= 4:
        state = list(initial)
        for i in range(count):
            state = list(step(i, *state))
        return state
    var = ix.Var(2**31 - 1 if ix.free_in(count) else count)  # bounds are in terms of what the host knows
    carried = [named("", value.dtype) for value in initial]
    loop = Expr("fold", BOOL, (*initial, *step(var, *carried), count), (var, *carried))
    return [Expr("result", value.dtype, (loop,), position) for position, value in enumerate(initial)]


def rebuilt(expr: Expr, args: list[Any]) -> Expr:
    match expr.op:
        case "call":
            return call(expr.attr, *args)
        case "where":
            return where(*args)
        case "cast":
            return cast(args[0], expr.dtype)
        case "bitcast":
            return bitcast(args[0], expr.dtype)
        case "index":
            return from_index(args[0])
        case "test":
            return below(-1, args[0])
        case "check":
            return checked(args[0], to_index(args[1]), expr.attr)
    return Expr(expr.op, expr.dtype, tuple(args), expr.attr)


class Rewriter:
    """Replaces variables by indices, loads by values, and each read by `on_read(source, position)`."""

    def __init__(
        self, values: Mapping[Any, Any], on_read: Callable[[Any, tuple[Index, ...]], Expr] | None = None
    ) -> None:
        self._on_read = on_read
        self._done: dict[Any, Any] = {var: value for var, value in values.items() if not isinstance(var, int)}
        self._affected = frozenset("load" if isinstance(key, Expr) else key for key in self._done)
        if on_read:
            self._affected |= {READS}
        self._fill = Trampoline(_NESTED_NODES).fill

    def index(self, index: Index) -> Index:
        if not isinstance(index, ix.Poly) or self._affected.isdisjoint(index.free):
            return index
        return self._atom(index) if isinstance(index, ix.Atom) else recombined(ix.map_atoms(index, self._atom))

    def _atom(self, atom: ix.Atom) -> Index:
        if atom in self._done:
            return self._done[atom]
        return atom if self._affected.isdisjoint(atom.free) else self._fill(self._done, atom, self._new_atom, atom)

    def _new_atom(self, atom: ix.Atom) -> Index:
        if isinstance(atom, ix.Op):
            return ix.rebuilt(atom, self.index(atom.left), self.index(atom.right))
        return to_index(self.expr(atom.expr), atom.extent) if isinstance(atom, ix.Value) else atom

    def expr(self, expr: Expr) -> Expr:
        if self._affected.isdisjoint(expr.free):
            return expr
        return self._done[expr] if expr in self._done else self._fill(self._done, expr, self._new_expr, expr)

    def _new_expr(self, expr: Expr) -> Expr:
        if expr.op == "guard":
            condition = self.expr(expr.args[0])
            if condition.op == "const":
                return self.expr(expr.args[1 if condition.attr else 2])
            return guarded(condition, self.expr(expr.args[1]), self.expr(expr.args[2]))
        args: list[Any] = [self.expr(arg) if isinstance(arg, Expr) else self.index(arg) for arg in expr.args]
        return self._on_read(expr.attr, tuple(args)) if expr.op == "read" and self._on_read else rebuilt(expr, args)


class HostRewriter(Rewriter):
    """Also rewrites the nodes that the host can evaluate."""

    def expr(self, expr: Expr) -> Expr:
        if expr.op == "const":
            return expr
        return self._done[expr] if expr in self._done else self._fill(self._done, expr, self._new_expr, expr)


class _Evaluator(HostRewriter):
    def __init__(self, value_of: Callable[[Index], int]) -> None:
        super().__init__({})
        self._value_of = value_of

    def index(self, index: Index) -> Index:
        return (self._value_of(index) + 2**63) % 2**64 - 2**63 if isinstance(index, ix.Poly) else index


def evaluated(expr: Expr, value_of: Callable[[Index], int]) -> Expr:
    """The constant that a host expression is, given the value of each of its indices."""
    return _Evaluator(value_of).expr(expr)


def walk(*roots: Expr) -> Iterator[Expr]:
    """Every node under `roots` once, those inside indices included. An index that the host computes is a leaf."""
    seen: set[Any] = set()
    pending: list[Any] = list(roots)
    while pending:
        node = pending.pop()
        if type(node) is int or node in seen:
            continue
        seen.add(node)
        if isinstance(node, Expr):
            yield node
            pending.extend(node.args)
        elif not node.free:
            continue
        elif isinstance(node, ix.Value):
            pending.append(node.expr)
        elif isinstance(node, ix.Op):
            pending += [node.left, node.right]
        elif not isinstance(node, ix.Atom):
            pending.extend(atom for key in node.terms for atom in key)
