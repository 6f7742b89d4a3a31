"""Finds the integers behind a product of dequantised tensors, so that it can run as an exact one."""

from collections.abc import Sequence

from onnxruntime_ep_opencl.kernels_cl.ir.expr import Expr, Rewriter, guarded
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.tensor import Pointwise

_LONGEST_SAFE_SUM = 2**31 // 255**2
_MOST_VIEWS = 16


def _factors(operand: Expr, views: int = _MOST_VIEWS) -> tuple[Expr, Expr] | None:
    """The integer and its scale, seen through views and zero padding."""
    while operand.op == "read" and isinstance(operand.attr, Pointwise) and operand.attr.body.op in ("read", "call"):
        view, views = operand.attr, views - 1
        if views < 0 or (view.body.op == "call" and view.body.attr != "scaled_byte"):
            return None
        operand = Rewriter(dict(zip(view.vars, operand.args, strict=True))).expr(view.body)
    if operand.op == "guard" and operand.args[2].op == "const" and operand.args[2].attr == 0:
        inner = _factors(operand.args[1], views)
        if inner is None or not inner[1].free.isdisjoint(operand.args[0].free):  # there is no scale for the padding
            return None
        return guarded(operand.args[0], inner[0], 0), inner[1]
    return operand.args if operand.op == "call" and operand.attr == "scaled_byte" else None


def integer_operands(left: Expr, right: Expr, depth: Sequence[Index], terms: Index) -> tuple[Expr, Expr, Expr] | None:
    """Both integers and the scale of their sum, unless a scale changes along `depth` or the sum could overflow."""
    if not isinstance(terms, int) or terms > _LONGEST_SAFE_SUM:
        return None
    left_factors, right_factors = _factors(left), _factors(right)
    if left_factors is None or right_factors is None:
        return None
    scale = left_factors[1] * right_factors[1]
    return (left_factors[0], right_factors[0], scale) if scale.free.isdisjoint(depth) else None
