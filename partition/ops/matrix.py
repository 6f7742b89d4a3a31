"""Matrix products."""

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.generic.determinant import determinant_kernel
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Buffer
from onnxruntime_ep_opencl.partition.ir.tensor import OpaqueOp, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers


@lowers("MatMul")
def matmul(node: Node, left: Tensor, right: Tensor) -> Tensor:
    return algebra.matmul(node, left, right)


@lowers("Gemm")
def gemm(
    node: Node,
    left: Tensor,
    right: Tensor,
    addend: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    node.require(left.rank == right.rank == 2, "the operands {} and {} are not matrices", left.shape, right.shape)
    left, right = algebra.swap_last(left) if transA else left, algebra.swap_last(right) if transB else right
    result = algebra.matmul(node, left, right)
    if alpha != 1:
        result = algebra.pointwise(node, lambda value: value * alpha, result)
    if addend is None or beta == 0:
        return result
    addend = algebra.aligned(node, addend, result.shape)
    return algebra.pointwise(node, lambda value, other: value + (other if beta == 1 else other * beta), result, addend)


@lowers("Det")
def determinant(node: Node, x: Tensor) -> Tensor:
    is_square = x.rank > 1 and node.guards.equal(x.shape[-1], x.shape[-2])
    node.require(is_square, "the matrices of {} are not square", x.shape)

    def generate(_: object, buffers: list[Buffer]) -> list[Kernel]:
        return [determinant_kernel(buffers[0], x.shape[-1], buffers[1], node.profile)]

    return OpaqueOp([], [x, (x.shape[:-2], x.dtype)], generate).results[1]
