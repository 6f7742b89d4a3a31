"""Indices that differ from lane to lane by constants, which a CPU need not take lane by lane."""

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, Expr, Rewriter
from onnxruntime_ep_opencl.kernels_cl.ir.functions import FUNCTIONS
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index


def steps_of(index: Index, lane: ix.Var) -> list[int] | None:
    """How much more it is in each lane than in the first."""
    first, steps = Rewriter({lane: 0}).index(index), [0]
    for number in range(1, ix.static(lane.extent)):
        if not isinstance(step := Rewriter({lane: number}).index(index) - first, int):
            return None
        steps.append(step)
    return steps


def follows_from_steps(expr: Expr, lane: ix.Var, levels: int = 3) -> bool:
    """Whether it is such an index, or is made from one by comparing or by converting to float."""
    if lane not in expr.free:
        return True
    if expr.op in ("index", "test"):
        return steps_of(expr.args[0], lane) is not None
    is_float = expr.op == "cast" and expr.dtype == FLOAT32
    is_test = expr.op == "call" and FUNCTIONS[expr.attr].is_test and expr.args[0].dtype.kind == "i"
    return levels > 0 and (is_float or is_test) and all(follows_from_steps(arg, lane, levels - 1) for arg in expr.args)


def holds_between_its_ends(condition: Expr, lane: ix.Var) -> bool:
    """Whether it is true for every lane if it is for the first and the last."""
    if condition.op == "call" and condition.attr == "and":
        return all(holds_between_its_ends(part, lane) for part in condition.args)
    if lane not in condition.free:
        return True
    steps = steps_of(condition.args[0], lane) if condition.op == "test" else None
    return steps is not None and min(steps) in (steps[0], steps[-1])
