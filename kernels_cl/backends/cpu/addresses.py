"""Addresses instead of values: a CPU's tile reads its left operand where it lies, and asks for memory ahead of use."""

from collections.abc import Sequence

from onnxruntime_ep_opencl.kernels_cl.codegen.emitter import Emitter
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, Buffer, Expr, Store, walk
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import EXACT_RUN, Matmul

LONGEST_SEGMENT = min(128, EXACT_RUN)  # also the longest running sum: longer ones round more, and are no faster
_SHORTEST_SEGMENT = 8
_ZEROS = Buffer(FLOAT32, LONGEST_SEGMENT, zeroed=True)
"""What a row reads where its window lies in the padding."""


def _lies_in_memory(value: Expr, k: Index) -> bool:
    """Whether, for all `k` at once, `value` is either zero or one float after another."""
    if value.op == "guard":
        return k not in value.args[0].free and all(_lies_in_memory(side, k) for side in value.args[1:])
    if value.op == "load":
        return value.attr.dtype == FLOAT32 and k not in ix.free_in(value.args[0] - k)
    return value.op == "const" and value.attr == 0


def _emit_address(value: Expr, k: Index, emitter: Emitter, builder: KernelBuilder) -> None:
    if value.op == "guard":
        with emitter.block(f"if ({emitter.scalar(value.args[0])})"):
            _emit_address(value.args[1], k, emitter, builder)
        _emit_address(value.args[2], k, emitter, builder)
    elif value.op == "load":
        emitter.line(f"return {builder.buffer(value.attr)} + {emitter.index(value.args[0] - k)};")
    else:
        emitter.line(f"return {builder.buffer(_ZEROS)};")


def left_in_place(matmul: Matmul, builder: KernelBuilder) -> tuple[int, str] | None:
    """If the left operand lies in memory in segments: their length, and the function that finds one."""
    depth = matmul.K
    if not isinstance(depth, int):
        return None
    batch, row = ix.Var(matmul.batch, "batch"), ix.Var(matmul.M, "row")
    for length in range(min(depth, LONGEST_SEGMENT), _SHORTEST_SEGMENT - 1, -1):
        if depth % length == 0:
            segment, k = ix.Var(depth // length, "segment") if length < depth else 0, ix.Var(length)
            value = matmul.left(batch, row, segment * length + k)
            if _lies_in_memory(value, k):
                emitter = builder.emitter()
                with emitter.block("INLINE global const float *find_segment(PARAMS, int batch, int row, int segment)"):
                    _emit_address(value, k, emitter, builder)
                return length, emitter.take()
    return None


def prefetches(builder: KernelBuilder, values: Sequence[Expr], stores: Sequence[Store], lane: Index, key: Index) -> str:
    """Code that asks for the vectors that are loaded or stored, if their place follows from `key` and no other data."""
    places = [(node.attr, node.args[0]) for node in walk(*values) if node.op == "load"]
    places += [(store.buffer, store.offset) for store in stores if store.condition is None]
    emitter = builder.emitter()
    for buffer, offset in dict.fromkeys(places):
        free = ix.free_in(offset - lane)
        if key in free and lane not in free and all(isinstance(var, ix.Var) and var.name for var in free):
            emitter.line(f"PREFETCH({builder.buffer(buffer)} + {emitter.index(offset - lane)});")
    return emitter.take()
