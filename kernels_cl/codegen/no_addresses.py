"""Rewrites a source for compilers that keep a private value in scratch memory once its address is taken."""

import re

_LOAD = re.compile(r"vload_half(\d*)\(0, \(const half \*\)&(\w+)\)")
_STORE = re.compile(r"vstore_half(\d*)(?:_rte)?\((.+), 0, \(half \*\)&(\w+)\);")


def with_half_conversions(code: str) -> str:
    """Converts the bits of halves in place. It needs `cl_khr_fp16`."""
    converted = _STORE.sub(r"\3 = as_ushort\1(convert_half\1(\2));", _LOAD.sub(r"convert_float\1(as_half\1(\2))", code))
    return code if converted == code else f"#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n{converted}"


def with_unpacked_sizes(code: str, buffers: dict[str, str], count: int) -> str:
    """The whole source, whose hooks take the sizes one by one. `buffers` are declarations by name."""
    sizes = [f"size{number}" for number in range(count)]
    unpacking = ", ".join(f"{name} = sizes.at[{number}]" for number, name in enumerate(sizes))
    code = re.sub(r"\bsizes\.at\[(\d+)\]", r"size\1", code)
    code = code.replace("run(PARAMS)", f"run({', '.join(buffers.values())}, const Sizes sizes)")
    code = code.replace("KERNEL {", f"KERNEL {{\n    const long {unpacking};")
    parameters = ", ".join([*buffers.values(), *(f"long {name}" for name in sizes)])
    return f"#define PARAMS {parameters}\n#define ARGS {', '.join([*buffers, *sizes])}\n{code}"
