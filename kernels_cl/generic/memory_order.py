"""Finds how an operand lies in memory, for kernels that may walk over it in any order."""

from collections.abc import Callable, Sequence

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import evaluate, size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Expr, walk
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index


def stride(offset: Index, var: Index) -> int:
    """How far the first step of `var` moves `offset`, at the size hints."""

    def at(step: int) -> int:
        return evaluate(offset, lambda atom: atom.hint if isinstance(atom, ix.Symbol) else step * (atom is var))

    return abs(at(1) - at(0))


def memory_order(shape: Sequence[Index], element: Callable[[Sequence[Index]], Expr]) -> list[int]:
    """The axes, slowest first, as they lie in the largest buffer that is read."""
    position = [ix.Var(extent) for extent in shape]
    loads = [node for node in walk(element(position)) if node.op == "load"]
    offset = max(loads, key=lambda node: size_hint(node.attr.size)).args[0] if loads else 0
    return sorted(range(len(shape)), key=lambda axis: stride(offset, position[axis]), reverse=True)
