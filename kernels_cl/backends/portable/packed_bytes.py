"""The operands of an exact product as words of four signed bytes, for integer dot products."""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, INT32, Expr, Rewriter, below, call, cast, const, guarded
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul
from onnxruntime_ep_opencl.kernels_cl.specs.tile import Tile
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import WeightLayout

_LAYOUT = WeightLayout(32, 4)
_WORD = np.dtype(np.uint32)
_EACH_BYTE = 0x01010101


def _is_byte(value: Expr) -> bool:
    return value.op == "cast" and value.args[0].dtype.kind in "iu" and value.args[0].dtype.itemsize == 1


def _split(value: Expr, along_k: Sequence[object]) -> tuple[list[Expr], Expr, Expr] | None:
    """If `value` is a byte less a zero point, or else 0: the conditions, the byte, and the zero point as an int."""
    conditions, zero = [], const(0, FLOAT32)
    while value.op == "guard" and value.args[2].op == "const" and value.args[2].attr == 0:
        conditions.append(value.args[0])
        value = value.args[1]
    if value.op == "call" and value.attr == "subtract":
        value, zero = value.args
    if not _is_byte(value) or not zero.free.isdisjoint(along_k):
        return None
    byte, limits = value.args[0], np.iinfo(value.args[0].dtype)
    if zero.op == "const" and zero.attr in range(limits.min, limits.max + 1):
        return conditions, byte, cast(zero, INT32)
    return (
        (conditions, byte, cast(zero.args[0], INT32)) if _is_byte(zero) and zero.args[0].dtype == byte.dtype else None
    )


def _word(conditions: Sequence[Expr], byte: Expr, zero: Expr, lane: ix.Var) -> Expr:
    """The bytes of the four lanes. One that is absent holds the zero point."""

    def present(value: Expr, absent: Expr, tests: Sequence[Expr]) -> Expr:
        return functools.reduce(lambda inner, test: guarded(test, inner, absent), reversed(tests), value)

    padding = cast(zero, _WORD) & 255
    shared = next((place for place, test in enumerate(conditions) if lane in test.free), len(conditions))
    start = byte.args[0] - lane if byte.op == "load" else lane
    if shared == len(conditions) and lane not in ix.free_in(start) and ix.is_multiple(start, 4):
        word = Expr("load", _WORD, (start,), byte.attr)
    else:
        one = present(cast(byte, _WORD) & 255, padding, conditions[shared:])
        word = functools.reduce(
            operator.or_, (call("shift_left", Rewriter({lane: n}).expr(one), 8 * n) for n in range(4))
        )
    return present(word, padding * _EACH_BYTE, conditions[:shared])


def define_words(
    builder: KernelBuilder,
    name: str,
    parameters: Sequence[ix.Var],
    value: Expr,
    lane: ix.Var,
    terms: Sequence[Expr] = (),
) -> bool:
    """Define `NAME_word(batch, line, k_tile, unit, terms...)` and `NAME_zero(batch, line)`, if `value` is of bytes."""
    found = _split(value, [*parameters[2:], lane, *terms])
    if found:
        _, byte, zero = found
        shift = 128 if byte.dtype.kind == "u" else 0
        builder.load_hook(f"{name}_word", parameters, _word(*found, lane) ^ shift * _EACH_BYTE, values=terms)
        builder.load_hook(f"{name}_zero", parameters[:2], zero - shift)
    return found is not None


def define_right_words(builder: KernelBuilder, tile: Tile, matmul: Matmul) -> bool:
    parameters, k, lane = tile.operand_position(matmul, 4 * ix.ceil_div(matmul.N, 4), 4)
    value = matmul.right(parameters[0], ix.minimum(parameters[1], matmul.N - 1), k, _LAYOUT)
    return define_words(builder, "right", parameters, guarded(below(k, matmul.K), value, 0), lane)
