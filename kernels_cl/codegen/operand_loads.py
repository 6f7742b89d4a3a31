"""Splits an operand into the load that a kernel starts early and the arithmetic that it does when the value is due.

A warp stalls at the first instruction that uses a load, so a prologue next to the load would undo any prefetching.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.c_types import c_type, widened_bfloat16
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    BFLOAT16,
    FALSE,
    FLOAT16,
    FLOAT32,
    INT32,
    TRUE,
    Buffer,
    Expr,
    Rewriter,
    from_index,
    guarded,
    named,
    walk,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index


def _guards_around(value: Expr, target: Expr) -> list[Expr] | None:
    """The conditions under which `value` evaluates `target`, outermost first; None if that is not simple."""
    if value is target:
        return []
    holders = [arg for arg in value.args if isinstance(arg, Expr) and any(node is target for node in walk(arg))]
    if value.op == "fold" or not holders:
        return None
    if value.op == "guard":
        inner = _guards_around(value.args[1], target) if len(holders) == 1 and holders[0] is value.args[1] else None
        return None if inner is None else [value.args[0], *inner]
    found = [_guards_around(holder, target) for holder in holders]
    return [] if [] in found else found[0] if len(found) == 1 else None


def _is_dense(source: Expr, lane: ix.Var) -> bool:
    start = source.args[0] - lane
    return lane not in ix.free_in(start) and ix.is_multiple(start, ix.static(lane.extent))


def is_gathered(value: Expr, lane: ix.Var) -> bool:
    """Whether each lane has an address of its own in some load."""
    return any(node.op == "load" and lane in node.free and not _is_dense(node, lane) for node in walk(value))


def _streamed_load(value: Expr, line: ix.Var, lane: ix.Var) -> tuple[Expr, list[Expr]] | None:
    """The one load that changes with both, and its guards. Only whole words may be gathered from several places."""
    loads = [node for node in walk(value) if node.op == "load" and {line, lane} <= node.free]
    if len(loads) != 1 or loads[0].dtype.itemsize > 4 or loads[0].dtype.kind == "b":
        return None
    guards = _guards_around(value, loads[0])
    if guards is None or any(lane in guard.free for guard in guards):
        return None
    return (loads[0], guards) if _is_dense(loads[0], lane) or loads[0].attr.dtype == FLOAT32 else None


def _copied_load(value: Expr, line: ix.Var, lane: ix.Var) -> tuple[Expr, list[Expr]] | None:
    streamed = _streamed_load(value, line, lane)
    if streamed is None or not _is_dense(streamed[0], lane):
        return None
    source, guards = streamed
    is_indirect = "load" in ix.free_in(source.args[0])  # its place may then be readable only under the guards
    return None if guards and is_indirect else streamed


def copied_bytes(value: Expr, line: ix.Var, lane: ix.Var) -> int:
    """For each element, if fetching the lanes is one plain copy; else 0."""
    copied = _copied_load(value, line, lane)
    return copied[0].attr.dtype.itemsize if copied else 0


def _bare(value: Expr) -> Expr:
    """Without the guards that give zero."""
    while value.op == "guard" and value.args[2].op == "const" and value.args[2].attr == 0:
        value = value.args[1]
    return value


def is_plain_halves(value: Expr, line: ix.Var, lane: ix.Var) -> bool:
    """Whether the lanes are a copy of float16 values, with no arithmetic after it."""
    copied = _copied_load(value, line, lane)
    return copied is not None and copied[0] is _bare(value) and copied[0].attr.dtype == FLOAT16


@dataclass(frozen=True)
class Copy:
    """A fetch that needs no registers, because it only copies."""

    buffer: Buffer
    quads: int


def define_copy(
    builder: KernelBuilder, name: str, parameters: Sequence[ix.Var], value: Expr, lane: ix.Var
) -> Copy | None:
    """Define `locate_NAME(batch, line, ...)`, where the lanes start, and `has_NAME`, false if they are zeros."""
    copied = _copied_load(value, parameters[1], lane)
    if copied is None:
        return None
    source, guards = copied
    builder.load_hook(f"locate_{name}", parameters, from_index(source.args[0] - lane, INT32))
    present = TRUE
    for condition in reversed(guards):
        present = guarded(condition, present, FALSE)
    builder.load_hook(f"has_{name}", parameters, present)
    return Copy(source.attr, ix.static(lane.extent) // 4)


@dataclass(frozen=True)
class Operand:
    type: str = "float4"
    """Of what is fetched."""
    is_half: bool = False
    """Whether what is fetched is the value itself, as halves."""
    itemsize: int = 4


def define_operand(
    builder: KernelBuilder, name: str, parameters: Sequence[ix.Var], line: ix.Var, value: Expr, lane: Index
) -> Operand:
    """Define `fetch_NAME(parameters...)`, and `NAME(parameters..., fetched)`, which gives four floats.

    `line` is the row or column.
    """
    assert isinstance(lane, ix.Var)
    streamed = _streamed_load(value, line, lane)
    if streamed is None:
        raw = named("raw", FLOAT32, lane)
        builder.load_hook(f"fetch_{name}", parameters, value, lane)
        builder.load_hook(name, parameters, raw, lane, [raw])
        return Operand()
    source, guards = streamed
    buffer, start = source.attr, source.args[0] - lane
    if buffer.dtype.itemsize == 4:
        fetched = source
        arrived = raw = named("raw", source.dtype, lane)
    else:
        # Narrow values travel as one word, which nothing has to unpack on arrival.
        word = np.dtype(f"u{4 * buffer.dtype.itemsize}")
        fetched, raw = Expr("load", word, (start,), buffer), named("raw", word)
        is_half = buffer.dtype == FLOAT16
        code = "vload_half4(0, (const half *)&raw)" if is_half else f"as_{c_type(buffer.dtype, 4)}(raw)"
        code = widened_bfloat16("as_ushort4(raw)", 4) if buffer.dtype == BFLOAT16 else code
        arrived = named(code, source.dtype, lane)
    for condition in reversed(guards):
        fetched = guarded(condition, fetched, 0)
    bare = _bare(value)
    builder.load_hook(f"fetch_{name}", parameters, fetched, lane if raw is arrived else 0)
    builder.load_hook(
        name, parameters, arrived if bare is source else Rewriter({source: arrived}).expr(value), lane, [raw]
    )
    raw_type = c_type(raw.dtype, 4 if raw is arrived else 1)
    return Operand(raw_type, bare is source and buffer.dtype == FLOAT16, buffer.dtype.itemsize)
