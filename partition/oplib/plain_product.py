"""Large products of float64 or of integers."""

from collections.abc import Callable, Sequence

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.generic.plain_matmul import plain_matmul_kernel
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Expr, Rewriter, Store
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.partition.ir.tensor import TemplateOp, Tensor, bound, extents, reads_in

_FEWEST_ROWS, _FEWEST_TERMS = 4, 1 << 14


def tiled_product(
    shape: Sequence[Index],
    position: Sequence[Index],
    loops: Sequence[Sequence[Index]],
    left: Expr,
    right: Expr,
    profile: Profile,
) -> Tensor | None:
    """`loops` are the variables of the batch, the rows, the columns and the depth. None if tiles would not pay."""
    batch, rows, columns, depth = loops
    sizes = [ix.product(extents(variables)) for variables in loops]
    is_thin = any(ix.always_below(size, _FEWEST_ROWS) for size in sizes[1:3])
    if is_thin or ix.always_below(ix.product(sizes), _FEWEST_TERMS):
        return None

    def generate(read: Callable[..., Expr], stores: Callable[..., list[Store]]) -> list[Kernel]:
        def operand(value: Expr, own: Sequence[Index]) -> Callable[..., Expr]:
            return lambda member, line, k: Rewriter(bound((batch, member), (own, line), (depth, k)), read).expr(value)

        def store(member: Index, row: Index, column: Index, total: Expr) -> list[Store]:
            place = Rewriter(bound((batch, member), (rows, row), (columns, column))).index
            return stores([place(at) for at in position], total)

        return [plain_matmul_kernel(sizes, operand(left, rows), operand(right, columns), store, profile)]

    return TemplateOp(shape, left.dtype, list(dict.fromkeys(source for source, _ in reads_in(left, right))), generate)
