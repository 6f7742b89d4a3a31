"""Moves what the left operand's indices owe to the row out of the main loop, which not every compiler does."""

from collections.abc import Sequence

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT32, Expr, Rewriter, from_index, named
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index

_MOST_TERMS = 4  # each takes a register for each row


class RowTerms(Rewriter):
    """Replaces each sum that divides the row, as a convolution's coordinates do, by a parameter."""

    def __init__(self, batch: ix.Var, row: ix.Var) -> None:
        super().__init__({row: row})
        self._batch, self._row = batch, row
        self._terms: dict[Index, tuple[Expr, Index]] = {}

    def index(self, index: Index) -> Index:
        terms = ix.terms_of(index).items()
        own = {
            key: count
            for key, count in terms
            if {*(v for atom in key for v in atom.free)} - {self._batch} == {self._row}
        }
        if not any(
            isinstance(atom, ix.Op) and atom.free and atom.kind in ("div", "mod") for key in own for atom in key
        ):
            return index
        part = ix.from_terms(own)
        factor = -1 if -part in self._terms else 4 if ix.is_multiple(part, 4) else 1
        term = -part if factor < 0 else part // factor
        if term not in self._terms and len(self._terms) < _MOST_TERMS:
            name = named(f"term{len(self._terms)}", INT32)
            self._terms[term] = name, ix.Value(name, None)
        return index - part + factor * self._terms[term][1] if term in self._terms else index

    def define(self, builder: KernelBuilder) -> Sequence[Expr]:
        """Define `row_termN(batch, row)` for each parameter, and return them."""
        for term, (name, _) in self._terms.items():
            builder.load_hook(f"row_{name.attr}", [self._batch, self._row], from_index(term, INT32))
        return [name for name, _ in self._terms.values()]
