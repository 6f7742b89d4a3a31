"""The emitter for CPUs, which gather a wide vector slowly, and load one from anywhere."""

from functools import cache
from typing import override

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.c_types import c_type
from onnxruntime_ep_opencl.kernels_cl.codegen.emitter import BITWISE, VECTOR, Declarations, Emitter
from onnxruntime_ep_opencl.kernels_cl.codegen.lane_steps import follows_from_steps, holds_between_its_ends, steps_of
from onnxruntime_ep_opencl.kernels_cl.codegen.swizzles import Swizzle, swizzle_of
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import BOOL, FLOAT32, Expr
from onnxruntime_ep_opencl.kernels_cl.ir.functions import FUNCTIONS
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index


class CpuEmitter(Emitter):
    def __init__(self, builder: Declarations, lane: Index = 0) -> None:
        super().__init__(builder, lane)
        self._swizzle_of = cache(swizzle_of)

    def _stepping_lane(self, expr: Expr) -> ix.Var | None:
        """The lane, unless `expr` also varies with the state of a loop."""
        return self._lane if self._varying.intersection(expr.free) == {self._lane} else None

    @override
    def _gathered(self, expr: Expr) -> str:
        lane = None if self._one_lane else self._stepping_lane(expr)
        if lane is not None and expr.op == "guard" and expr.dtype == FLOAT32:
            condition, inside, _ = expr.args
            if inside.op == "load" and self._is_dense(inside.args[0]) and holds_between_its_ends(condition, lane):
                return self._guard_at_ends(expr)
        elif lane is not None and follows_from_steps(expr, lane):
            return self._by_steps(expr, lane)
        return super()._gathered(expr)

    def _by_steps(self, expr: Expr, lane: ix.Var) -> str:
        """The vector of an index, or of a comparison or a float made from that."""
        type_name = c_type(expr.dtype, self.width)
        if expr.op == "cast" and expr.args[0].op == "index":
            expr = expr.args[0]  # not by way of 64 bits, which only AVX-512 converts as a vector
        if expr.op in ("index", "test"):
            steps = ", ".join(map(str, steps_of(expr.args[0], lane) or ()))
            vector = f"({self.index(expr.args[0])} + (int{self.width})({steps}))"
            return f"{vector} >= 0" if expr.op == "test" else f"convert_{type_name}{vector}"
        args = [self.value(arg) for arg in expr.args]
        if expr.op == "cast":
            return f"convert_{type_name}({'-' * (expr.args[0].dtype == BOOL)}{args[0]})"
        return f"convert_{type_name}({FUNCTIONS[expr.attr].code_for(expr.args[0].dtype).format(*args)})"

    def _guard_at_ends(self, expr: Expr) -> str:
        """Only a vector that reaches into the padding is taken lane by lane."""
        ends = " && ".join(self.scalar(expr.args[0], lane) for lane in (0, self.width - 1))
        result = self._variable(c_type(expr.dtype, self.width))
        with self.block(f"if ({ends})"):
            self.line(f"{result} = {self.value(expr.args[1])};")
        with self.block("else"):
            self.line(f"{result} = {super()._gathered(expr)};")
        return result

    def _swizzle(self, load: Expr) -> Swizzle | None:
        lane, offset = self._stepping_lane(load), load.args[0]
        if lane is None or load.attr.dtype != FLOAT32 or self._is_dense(offset):
            return None
        return self._swizzle_of(load.attr, offset, lane)

    @override
    def _can_be_vector(self, expr: Expr) -> bool:
        if expr.op == "call" and expr.attr in BITWISE and expr.dtype.kind in "iu":
            return all(self._is_vector(arg) for arg in expr.args if self.varies(arg))
        return super()._can_be_vector(expr) or (expr.op == "load" and self._swizzle(expr) is not None)

    @override
    def _load(self, load: Expr, lane: int) -> str:
        if lane != VECTOR or (swizzle := self._swizzle(load)) is None:
            return super()._load(load, lane)

        def dense(start: Index) -> str:
            address = f"{self._builder.buffer(load.attr)} + {self.index(start)}"
            pointer = f"(global const {self._pointee(FLOAT32, swizzle.width)} *)({address})"
            return self._temporary(c_type(FLOAT32, swizzle.width), f"*{pointer}")

        lanes = ", ".join(f"{dense(start)}.s{place:x}" for start, place in swizzle.lanes)
        return f"({c_type(FLOAT32, self.width)})({lanes})"

    @override
    def _vector_may_start_at(self, start: Index) -> bool:
        return True  # as in the caller's own arrays

    @override
    def _pointee(self, dtype: np.dtype, width: int) -> str:
        if width == 1:
            return c_type(dtype)
        self._builder.define("unaligned", c_type(dtype, width), width)
        return f"unaligned_{c_type(dtype, width)}"
