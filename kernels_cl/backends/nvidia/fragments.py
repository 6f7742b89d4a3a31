"""The formats of MMA fragments. A fragment holds four neighbouring k of one row or column, as 32-bit words."""

from typing import Any, NamedTuple

from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.ptx import DEFER_BEGIN, DEFER_END
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Arithmetic
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index

FRAGMENT_WORDS = {"fp32": 8, "tf32": 4, "fp16": 2, "exact": 2}
_LONGEST_SHORT_SUM = 128
"""Up to here, plain float32 is clearly closer than bfloat16 cross terms, which shows when the terms cancel."""


class Instruction(NamedTuple):
    """One matrix instruction, on two words of each operand."""

    type: str
    left: int
    right: int


class FragmentFormat(NamedTuple):
    name: str
    words: int
    main: tuple[Instruction, ...]
    corrections: tuple[Instruction, ...] = ()
    """The cross terms of split operands. They are added first, while the accumulators are small."""


def _pairs(kind: str, left: int, right: int) -> tuple[Instruction, ...]:
    return Instruction(kind, left, right), Instruction(kind, left + 2, right + 2)


_F16 = FragmentFormat("f16", 2, (Instruction("f16", 0, 0),))
_TF32 = FragmentFormat("tf32", 4, _pairs("tf32", 0, 0))
_TF32_BF16 = FragmentFormat("tf32+bf16", 8, _TF32.main, _pairs("bf16", 4, 4))
_3XTF32 = FragmentFormat("3xtf32", 8, _TF32.main, _pairs("tf32", 4, 0) + _pairs("tf32", 0, 4))


def fragment_format(arithmetic: Arithmetic, K: Index | None = None) -> FragmentFormat:
    """`K` is the length of the sums, where one that cancels would be seen."""
    if arithmetic != "fp32":
        return _TF32 if arithmetic == "tf32" else _F16
    return _TF32_BF16 if K is None or ix.always_below(_LONGEST_SHORT_SUM, K) else _3XTF32


def template_values(fragment: FragmentFormat) -> dict[str, Any]:
    """What mma.cl needs."""
    return {"fragment": fragment, "words": fragment.words, "defer": (DEFER_BEGIN, DEFER_END)}
