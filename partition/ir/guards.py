"""Shape guards: what a plan assumed about sizes and values. A run that breaks a guard gets another plan."""

from collections.abc import Mapping

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import evaluate
from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT64, Expr, cast, evaluated, to_index
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index


class ShapeGuards:
    """Answers questions about symbols from the run being planned, and records each answer that could differ."""

    def __init__(self, values: Mapping[ix.Symbol, int]) -> None:
        self.values = dict(values)
        self._peeked: dict[ix.Atom, int] = {}
        self.recorded: dict[tuple[Index, str], None] = {}
        """An index, and how it must compare with 0."""

    def symbol(self, value: int, hint: int = 256, signed: bool = False) -> ix.Symbol:
        symbol = ix.Symbol(hint, signed)
        self.values[symbol] = value
        return symbol

    def peek(self, index: Index) -> int:
        """The value in this run, for a message or an estimate. Nothing is recorded."""
        return evaluate(index, self._leaf, self._peeked)

    def _leaf(self, atom: ix.Atom) -> int:
        if isinstance(atom, ix.Value):
            return int(evaluated(atom.expr, self.peek).attr)
        assert isinstance(atom, ix.Symbol)
        return self.values[atom]

    def equal(self, left: Index, right: Index) -> bool:
        difference = 0 if left == right else ix.unwrapped(left - right)
        if isinstance(difference, int):
            return difference == 0
        holds = self.peek(difference) == 0
        self.recorded[difference, "==" if holds else "!="] = None
        return holds

    def at_least(self, left: Index, right: Index) -> bool:
        if ix.never_negative(left - right):
            return True
        if ix.always_below(left, right):
            return False
        holds = self.peek(left - right) >= 0
        self.recorded[left - right, ">=" if holds else "<"] = None
        return holds

    def holds(self, condition: Expr) -> bool:
        """Whether a host expression is true. Only the answer is recorded, not the sizes that led to it."""
        if condition.op == "const":
            return bool(condition.attr)
        if condition.op == "call" and all(arg.op in ("index", "const") for arg in condition.args):
            left, *right = (to_index(arg) for arg in condition.args)
            if condition.attr == "equal":
                return self.equal(left, right[0])
            if condition.attr in ("less", "less_equal"):
                return self.at_least(right[0] - (condition.attr == "less"), left)
        return self.equal(ix.Value(cast(condition, INT64), 2), 1)

    def fixed(self, index: Index) -> int:
        """The value in this run. Another value needs another plan."""
        value = self.peek(index)
        self.equal(index, value)
        return value

    def fixed_expr(self, expr: Expr) -> Expr:
        """Like `fixed`, for a host expression of any type; the result is a constant."""
        for index in expr.indices():
            self.fixed(index)
        return evaluated(expr, self.peek)
