"""Greedy selection: each candidate in turn is kept, unless it clashes with one that was kept before."""

from collections.abc import Callable

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Buffer, Expr
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile


def nms_kernel(
    kept: Buffer,
    rows: Index,
    length: Index,
    most_kept: Expr,
    is_candidate: Callable[[Index, Index], Expr],
    clash: Callable[[Index, Index, Index], Expr],
    profile: Profile,
) -> Kernel:
    """Fills `kept[row, rank]` with flags."""
    builder = KernelBuilder(profile)
    row, rank, other = ix.Var(rows, "row"), ix.Var(length, "rank"), ix.Var(length, "other")
    builder.load_hook("most_kept", [], most_kept)
    builder.load_hook("is_candidate", [row, rank], is_candidate(row, rank))
    builder.load_hook("clash", [row, rank, other], clash(row, rank, other))
    return builder.build("generic/nms", rows, profile.group_size, name="suppression", length=length, kept=kept)
