"""The scatter: writes to places that the data names."""

from collections.abc import Callable

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.generic.pointwise import pointwise_kernel
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT32, Buffer, Expr, Store, call, from_index, load
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_BUSY_ITEMS, _MOST_OWNERS = 32768, 256


def scatter_kernel(
    target: Buffer,
    turns: Index,
    lines: Index,
    update: Callable[[Index, Index], tuple[Index, Index, Expr]],
    combine: str | None,
    profile: Profile,
) -> Kernel:
    """`update(turn, line)` gives an index from the data, the offset in `target` that follows from it, and a value.

    Updates can meet only if they share the line and the index. With `combine`, those are applied turn by turn, so
    the result is the same on every run and needs no atomic operation.
    """
    if combine is None:
        return pointwise_kernel((turns, lines), lambda at: [Store(target, *update(*at)[1:])], profile)
    builder = KernelBuilder(profile)
    turn, line = ix.Var(turns, "turn"), ix.Var(lines, "line")
    index, offset, value = update(turn, line)
    builder.load_hook("index_of", [turn, line], from_index(index, INT32))
    builder.store_hook("apply", [turn, line], [], [Store(target, offset, call(combine, load(target, offset), value))])
    owners = 1 if profile.is_cpu else min(max(_BUSY_ITEMS // ix.size_hint(lines), 1), _MOST_OWNERS)
    group_size = min(profile.group_size, 64)
    groups = ix.ceil_div(lines * owners, group_size)
    return builder.build("generic/scatter", groups, group_size, turns=turns, lines=lines, owners=owners)
