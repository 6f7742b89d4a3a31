"""Turns expressions into OpenCL C statements, as scalars or as vectors along one variable."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.c_types import c_literal, c_type, in_memory, widened_bfloat16
from onnxruntime_ep_opencl.kernels_cl.codegen.literals import Role
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    INT32,
    Buffer,
    Expr,
    Store,
    call,
    walk,
)
from onnxruntime_ep_opencl.kernels_cl.ir.functions import FUNCTIONS
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.recursion import Trampoline

_NESTED_NODES, _SPELLED_LEVELS = 12, 4
BITWISE = ("and", "or", "xor", "not")
VECTOR = -1  # in place of a lane's number
_HALF_BITS = np.dtype(np.uint16)  # halves move as integers, because some drivers move them one by one otherwise


def _spelling(atom: ix.Atom, levels: int = _SPELLED_LEVELS) -> tuple:
    """Orders terms alike in every process. An operation's serial would not: it is made anew once it was collected."""
    if not isinstance(atom, ix.Op):
        return "", atom.serial
    sides = [ix.terms_of(side).items() for side in atom.operands] if levels else []
    return atom.kind, *(sorted((sorted(_spelling(a, levels - 1) for a in key), n) for key, n in side) for side in sides)


class Declarations(Protocol):
    """Collects the arguments and helper functions that emitted code refers to, and gives C for each."""

    def buffer(self, buffer: Buffer, written: bool = False) -> str: ...

    def scalar(self, index: Index) -> str: ...

    def size(self, index: Index, role: Role = Role.SIZE) -> str: ...

    def error_arguments(self, code: int) -> str: ...

    def define(self, helper: str, type_name: str, width: int) -> None: ...


class Emitter:
    """Collects the statements of one C function. Equal subexpressions are computed once per block.

    With a `lane`, float32 values and tests that depend on it are vectors. Other types are computed lane by lane.
    """

    def __init__(self, builder: Declarations, lane: Index = 0) -> None:
        self._builder = builder
        self._lane = lane if isinstance(lane, ix.Var) else None
        self.width: int = lane.extent if isinstance(lane, ix.Var) and isinstance(lane.extent, int) else 1
        self._varying: set[Any] = {self._lane}  # and the states of loops that run as vectors
        self._lines: list[str] = []
        self._known: dict[Any, str] = {}
        self._fill = Trampoline(_NESTED_NODES).fill
        self._vectors: dict[Expr, bool] = {}
        self._fill_vectors = Trampoline(_NESTED_NODES).fill
        self._spelling = cache(_spelling)
        self._numbers = itertools.count()
        self._depth = 0
        self._one_lane = False  # inside a block that a single lane entered, where a vector load may be out of range

    def take(self) -> str:
        """The statements since the last call."""
        text, self._lines = "\n".join(self._lines), []
        return text

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, opening: str, one_lane: bool = False) -> Iterator[None]:
        self.line(f"{opening} {{")
        outer = (self._known, self._one_lane, self._fill)
        self._fill = Trampoline(_NESTED_NODES).fill  # what a block computes must stay inside it
        self._known, self._one_lane = dict(self._known), self._one_lane or one_lane
        self._depth += 1
        yield
        self._depth -= 1
        self._known, self._one_lane, self._fill = outer
        self.line("}")

    def _temporary(self, type_name: str, code: str) -> str:
        if (type_name, code) not in self._known:
            self._known[type_name, code] = name = f"t{next(self._numbers)}"
            self.line(f"const {type_name} {name} = {code};")
        return self._known[type_name, code]

    def _variable(self, type_name: str, initial: str = "") -> str:
        name = f"t{next(self._numbers)}"
        self.line(f"{type_name} {name} = {initial};" if initial else f"{type_name} {name};")
        return name

    def varies(self, node: Expr | Index) -> bool:
        return not isinstance(node, int) and not self._varying.isdisjoint(node.free)

    def index(self, index: Index, lane: int = 0) -> str:
        if not isinstance(index, ix.Poly) or not index.free:
            return self._builder.size(index)
        factors: dict[ix.Monomial, ix.Terms] = {}
        for key, count in index.terms.items():
            on_device = tuple([atom for atom in key if atom.free])
            if len(on_device) > 1:
                on_device = tuple(sorted(on_device, key=_spelling))
            factors.setdefault(on_device, {})[tuple(atom for atom in key if not atom.free)] = count
        parts = []
        for on_device in sorted(factors, key=lambda key: (not key, [*map(self._spelling, key)])):
            factor = ix.from_terms(factors[on_device])
            names = [self._atom(atom, lane) for atom in on_device]
            if "0" not in names:
                scale = (
                    [] if factor == 1 and names else [self._builder.size(factor, Role.SIZE if names else Role.OFFSET)]
                )
                parts.append(" * ".join([*names, *scale]))
        code = " + ".join(parts) or "0"
        return self._temporary("int", code) if " " in code else code

    def _atom(self, atom: ix.Atom, lane: int) -> str:
        if atom is self._lane:
            return str(lane)
        if isinstance(atom, ix.Var):
            return self._known.get(atom) or atom.name
        key = (atom, lane if self.varies(atom) else 0)
        return self._known.get(key) or self._fill(self._known, key, self._new_atom, atom, lane)

    def _new_atom(self, atom: ix.Atom, lane: int) -> str:
        code = self.scalar(atom.expr, lane) if isinstance(atom, ix.Value) else self._operation(atom, lane)
        return self._temporary("int", code)

    def _operation(self, atom: Any, lane: int) -> str:
        left = self.index(atom.left, lane)
        if atom.kind in ("min", "max"):
            return f"{atom.kind}({left}, {self.index(atom.right, lane)})"
        is_div = atom.kind == "div"
        if isinstance(atom.right, int) and atom.right.bit_count() == 1:
            operand = self._builder.size(atom.right.bit_length() - 1 if is_div else atom.right - 1)
            return f"{left} {'>>' if is_div else '&'} {operand}"
        divisor = ix.maximum(atom.right, 1)
        right = self._builder.size(divisor, Role.DIVISOR) if isinstance(divisor, int) else self.index(divisor, lane)
        if ix.never_negative(atom.left):
            return f"(uint){left} {'/' if is_div else '%'} (uint){right}"
        return f"floor_div({left}, {right})" if is_div else f"{left} - floor_div({left}, {right}) * {right}"

    def value(self, expr: Expr) -> str:
        """`expr` for all lanes."""
        if self.width == 1:
            return self.scalar(expr)
        type_name = c_type(expr.dtype, self.width)
        if not self.varies(expr):
            return f"(({type_name})({'-(int)' * (expr.dtype == BOOL)}{self.scalar(expr)}))"
        key = (expr, VECTOR)
        if key not in self._known:
            if self._is_vector(expr):
                self._fill(self._known, key, self._emit, expr, VECTOR)
            else:
                self._known[key] = self._temporary(type_name, self._gathered(expr))
        return self._known[key]

    def _gathered(self, expr: Expr) -> str:
        """The vector of what no vector instruction computes."""
        lanes = ", ".join(self.scalar(expr, lane) for lane in range(self.width))
        return f"{'-' * (expr.dtype == BOOL)}({c_type(expr.dtype, self.width)})({lanes})"

    def scalar(self, expr: Expr, lane: int = 0) -> str:
        """`expr` for one lane."""
        if expr.op == "const":
            return c_literal(expr.attr)
        if expr in self._known:  # the state of a loop
            return self._known[expr]
        varies = self.varies(expr)
        key = (expr, lane if varies else 0)
        if key not in self._known:
            as_vector = (expr, VECTOR) in self._known or expr.op == "name" or not self._one_lane
            if varies and as_vector and self._is_vector(expr):
                component = f"{self.value(expr)}.s{lane:x}"
                return f"({component} != 0)" if expr.dtype == BOOL else component
            self._fill(self._known, key, self._emit, expr, lane)
        return self._known[key]

    def _is_vector(self, expr: Expr) -> bool:
        known = self._vectors.get(expr)
        return self._fill_vectors(self._vectors, expr, self._can_be_vector, expr) if known is None else known

    def _can_be_vector(self, expr: Expr) -> bool:
        if expr.op == "load":
            return self._is_dense(expr.args[0])
        if expr.op == "bitcast" or (expr.op == "call" and expr.attr == "add" and expr.dtype == INT32):
            return expr.dtype.itemsize == 4 and self.varies(expr.args[0]) and self._is_vector(expr.args[0])
        if expr.op == "call":
            return expr.args[0].dtype == FLOAT32 or (expr.args[0].dtype == BOOL and expr.attr in BITWISE)
        if expr.op in ("fold", "result"):
            loop = expr if expr.op == "fold" else expr.args[0]
            return _carries_floats(loop) and not self.varies(loop.args[-1])
        if expr.op == "guard":
            return expr.dtype == FLOAT32 and not self.varies(expr.args[0])
        if expr.op == "cast":
            source = expr.args[0]
            is_narrow = all(dtype.kind in "iu" and dtype.itemsize <= 4 for dtype in (source.dtype, expr.dtype))
            return (is_narrow or (expr.dtype == FLOAT32 and source.dtype != BOOL)) and self._is_vector(source)
        return expr.op == "name" or (expr.op == "where" and expr.dtype == FLOAT32)

    def needs_no_single_lanes(self, values: Sequence[Expr], stores: Sequence[Store] = ()) -> bool:
        """Whether every step is one vector instruction, so that the code is no longer than for a scalar."""
        nodes = walk(*values, *(store.value for store in stores))
        return all(self._is_vector(node) for node in nodes if self.varies(node)) and all(
            self._is_dense(store.offset) and store.condition is None for store in stores
        )

    def _is_dense(self, offset: Index) -> bool:
        return self._lane is not None and self.varies(offset) and not self.varies(offset - self._lane)

    def _operand(self, expr: Expr, lane: int) -> str:
        return self.value(expr) if lane == VECTOR else self.scalar(expr, lane)

    def _emit(self, expr: Expr, lane: int) -> str:
        width = self.width if lane == VECTOR else 1
        type_name = c_type(expr.dtype, width)
        match expr.op:
            case "name":
                return expr.attr
            case "guard":
                return self._guard(expr, lane, type_name)
            case "where" if expr.args[1].op == "result":
                return self._loop_if_chosen(expr, lane, type_name)
            case "result":
                loop = (expr.args[0], lane if self.varies(expr) else 0)
                if loop not in self._known:
                    self._known[loop] = self._fold(*loop)
                return self._known[loop].split()[expr.attr]
            case "load":
                code = self._load(expr, lane)
            case "index":
                index = expr.args[0]
                code = self.index(index, lane) if index.free else self._builder.scalar(index)
            case "test":
                slack = expr.args[0]
                code = f"{self.index(slack, lane) if slack.free else self._builder.scalar(slack)} >= 0"
            case _:
                code = self._compute(expr, [self._operand(arg, lane) for arg in expr.args], width)
        return self._temporary(type_name, code)

    def _compute(self, expr: Expr, args: list[str], width: int) -> str:
        source = expr.args[0].dtype
        if expr.op == "where":
            return f"{args[0]} ? {args[1]} : {args[2]}"
        if expr.op == "bitcast":
            return f"as_{c_type(expr.dtype, width)}(({c_type(source, width)}){args[0]})"
        if expr.op == "check":
            return f"checked({args[0]}, {args[1]}, {self._builder.error_arguments(expr.attr)})"
        if expr.op == "cast":
            if expr.dtype == BOOL:
                return f"{args[0]} != 0"
            if source.kind == "f" and expr.dtype.kind in "iu":
                return (
                    f"truncated_{'long' if expr.dtype.itemsize == 8 or expr.dtype == np.uint32 else 'int'}({args[0]})"
                )
            return args[0] if width == 1 else f"convert_{c_type(expr.dtype, width)}({args[0]})"
        if width > 1 and source == INT32 and expr.attr == "add":  # which must wrap
            return f"as_int{width}(as_uint{width}({args[0]}) + as_uint{width}({args[1]}))"
        function = FUNCTIONS[expr.attr]
        if function.helper:
            self._builder.define(function.helper, c_type(source, width), width)
        unsigned = "ulong" if source.itemsize == 8 else "uint"
        return function.code_for(source).format(*args, T=c_type(source, width), U=unsigned)

    def _vector_address(self, buffer: Buffer, offset: Index, written: bool) -> tuple[str, bool]:
        """Its C, and whether a pointer to a vector can hold it."""
        assert self._lane is not None
        start = offset - self._lane
        return f"{self._builder.buffer(buffer, written)} + {self.index(start)}", self._vector_may_start_at(start)

    def _vector_may_start_at(self, start: Index) -> bool:
        return ix.is_multiple(start, self.width)

    def _pointee(self, dtype: np.dtype, width: int) -> str:
        return c_type(dtype, width)

    def _load(self, load: Expr, lane: int) -> str:
        buffer, offset, dtype = load.attr, load.args[0], load.dtype
        width = self.width if lane == VECTOR else 1
        is_half = buffer.dtype in (FLOAT16, BFLOAT16) and dtype == FLOAT32
        moved = _HALF_BITS if is_half else in_memory(buffer.dtype) if width > 1 else dtype
        if width > 1:
            address, aligned = self._vector_address(buffer, offset, written=False)
            pointer = f"(global const {self._pointee(moved, width if aligned else 1)} *)({address})"
            code = f"*{pointer}" if aligned else f"vload{width}(0, {pointer})"
        elif moved == buffer.dtype:
            code = f"{self._builder.buffer(buffer)}[{self.index(offset, lane)}]"
        else:  # the bits of a half, or several elements as one word
            code = f"*(global const {c_type(moved)} *)({self._builder.buffer(buffer)} + {self.index(offset, lane)})"
        if is_half and buffer.dtype == BFLOAT16:
            return widened_bfloat16(code, width)
        if is_half:
            bits = self._temporary(c_type(moved, width), code)
            return f"vload_half{width if width > 1 else ''}(0, (const half *)&{bits})"
        return f"convert_int{width}({code}) != 0" if dtype == BOOL and width > 1 else code

    def _guard(self, expr: Expr, lane: int, type_name: str) -> str:
        condition = self.scalar(expr.args[0], max(lane, 0))
        result = self._variable(type_name)
        for opening, side in zip((f"if ({condition})", "else"), expr.args[1:], strict=True):
            with self.block(opening, one_lane=lane != VECTOR):
                self.line(f"{result} = {self._operand(side, lane)};")
        return result

    def _loop_if_chosen(self, expr: Expr, lane: int, type_name: str) -> str:
        condition, otherwise = (self._operand(arg, lane) for arg in expr.args[::2])
        result = self._variable(type_name, otherwise)
        with self.block(f"if (any({condition}))" if lane == VECTOR else f"if ({condition})"):
            self.line(f"{result} = {condition} ? {self._operand(expr.args[1], lane)} : {result};")
        return result

    def _fold(self, loop: Expr, lane: int) -> str:
        (var, *carried), count = loop.attr, self.index(loop.args[-1], max(lane, 0))
        initial, steps = loop.args[: len(carried)], loop.args[len(carried) : -1]
        width = self.width if lane == VECTOR else 1
        state = [self._variable(c_type(value.dtype, width), self._operand(value, lane)) for value in initial]
        counter = f"t{next(self._numbers)}"
        (self._varying.update if width > 1 else self._varying.difference_update)(carried)
        with self.block(f"for (int {counter} = 0; {counter} < {count}; {counter}++)", one_lane=width == 1):
            self._known[var] = counter
            self._known |= {
                (name, VECTOR) if width > 1 else name: code for name, code in zip(carried, state, strict=True)
            }
            updated = [self._variable(c_type(step.dtype, width), self._operand(step, lane)) for step in steps]
            for name, value in zip(state, updated, strict=True):
                self.line(f"{name} = {value};")
        return " ".join(state)

    def update(self, variable: Expr, function: str, operand: Expr) -> None:
        """variable = function(variable, operand), for a `named` variable that no other expression reads."""
        step = Expr("call", variable.dtype, (variable, operand), function)
        self.line(f"{variable.attr} = {self._compute(step, [variable.attr, self.value(operand)], self.width)};")

    def _half_bits(self, vector: str) -> str:
        bits = self._variable(c_type(_HALF_BITS, self.width))
        self.line(f"vstore_half{self.width}({vector}, 0, (half *)&{bits});")
        return bits

    def store(self, store: Store) -> None:
        if store.condition is not None:
            with self.block(f"if ({self.scalar(store.condition)})"):
                self.store(Store(store.buffer, store.offset, store.value))
            return
        buffer, value = store.buffer, store.value
        is_half, is_bfloat16 = buffer.dtype == FLOAT16, buffer.dtype == BFLOAT16
        value = call("round_to_bfloat16", value) if is_bfloat16 else value
        if self._is_dense(store.offset):
            vector, moved = self.value(value), in_memory(buffer.dtype)
            if is_bfloat16:
                vector, moved = f"convert_ushort{self.width}(as_uint{self.width}({vector}) >> 16)", _HALF_BITS
            if value.dtype == BOOL:
                vector = f"convert_uchar{self.width}(-{vector})"
            if is_half:
                vector, moved = self._half_bits(vector), _HALF_BITS
            address, aligned = self._vector_address(buffer, store.offset, written=True)
            pointer = f"(global {self._pointee(moved, self.width if aligned else 1)} *)({address})"
            self.line(f"*{pointer} = {vector};" if aligned else f"vstore{self.width}({vector}, 0, {pointer});")
            return
        name = self._builder.buffer(buffer, written=True)
        for lane in range(self.width if self.varies(store.offset) else 1):
            element, position = self.scalar(value, lane), self.index(store.offset, lane)
            element = f"as_uint({element}) >> 16" if is_bfloat16 else element
            self.line(f"vstore_half({element}, {position}, {name});" if is_half else f"{name}[{position}] = {element};")


def _carries_floats(loop: Expr) -> bool:
    return all(state.dtype == FLOAT32 for state in loop.attr[1:])


def runs_as_vectors(*values: Expr) -> bool:
    """Whether lanes gain anything: 64-bit values, and loops of integers, would only be repeated for each lane."""
    loops = (node for node in walk(*values) if node.op == "fold")
    return all(map(_carries_floats, loops)) and all(value.dtype.itemsize < 8 for value in values)
