"""Matrix products."""

from onnxruntime_ep_opencl.partition import algebra
from onnxruntime_ep_opencl.partition.registry import Node, lowers
from onnxruntime_ep_opencl.partition.tensor import Tensor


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
