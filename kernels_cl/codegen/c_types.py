"""How OpenCL C spells a type, and a value of it."""

import math
from typing import Any

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.ir.expr import BFLOAT16, BOOL

_C_TYPES = {"f2": "half", "f4": "float", "f8": "double", "b1": "uchar"}
_C_TYPES |= {f"i{size}": name for size, name in {1: "char", 2: "short", 4: "int", 8: "long"}.items()}
_C_TYPES |= {f"u{size}": "u" + _C_TYPES[f"i{size}"] for size in (1, 2, 4, 8)}


def c_type(dtype: np.dtype, width: int = 1) -> str:
    if width == 1:
        return "ushort" if dtype == BFLOAT16 else _C_TYPES[dtype.str[1:]]
    return f"int{width}" if dtype == BOOL else f"{c_type(dtype)}{width}"  # vector tests give masks


def in_memory(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.uint8) if dtype == BOOL else dtype


def widened_bfloat16(bits: str, width: int) -> str:
    lanes = width if width > 1 else ""
    return f"as_float{lanes}(convert_uint{lanes}({bits}) << 16)"


def c_literal(value: np.generic) -> str:
    number: Any = value.item()
    if value.dtype.kind != "f":
        suffix = ("u" if value.dtype.kind == "u" else "") + ("l" if value.itemsize == 8 else "")
        return f"({number + 1}{suffix} - 1)" if number < 0 else f"{int(number)}{suffix}"
    if not math.isfinite(number):
        return f"(({c_type(value.dtype)}){'NAN' if math.isnan(number) else '-' * (number < 0) + 'INFINITY'})"
    text = f"{number:.8e}f" if value.itemsize == 4 else repr(number)
    return f"({text})" if text[0] == "-" else text
