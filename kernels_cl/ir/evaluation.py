"""The value of an index, and the atoms that it is computed from."""

import math
from collections.abc import Callable, Container, Iterable, Iterator
from operator import attrgetter
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.ir.index import Atom, Index, Op, Symbol, Value, rebuilt, terms_of
from onnxruntime_ep_opencl.kernels_cl.ir.weak_tables import Notes

_serial = attrgetter("serial")
_hints = Notes("hinted")


def atoms_under(index: Index, known: Container[Index] = ()) -> Iterator[Atom]:
    """Each atom that `index` is computed from, once. Those that are `known` are left out, with what is under them."""
    seen: set[Atom] = set()
    pending = [index]
    while pending:
        for key in terms_of(pending.pop()):
            for atom in key:
                if atom not in seen and atom not in known:
                    seen.add(atom)
                    yield atom
                    if isinstance(atom, (Op, Value)):
                        pending += atom.operands


def in_order(atoms: Iterable[Atom]) -> list[Atom]:
    """Operands first. Sizes can be nested as deeply as a graph is long, so nothing follows them by recursion."""
    return sorted(atoms, key=_serial)


def evaluate(index: Index, leaf: Callable[[Atom], int], known: dict[Atom, Any] | Notes | None = None) -> int:
    """The value of `index`, given those of its symbols, variables and values. `known` remembers what was computed."""
    if isinstance(index, int):
        return index
    values = {} if known is None else known

    def value(atom: Atom) -> int:
        if not isinstance(atom, (Op, Value)):
            return leaf(atom)
        if atom not in values:
            for part in in_order(atoms_under(atom, values)):
                values[part] = rebuilt(part, *map(summed, part.operands)) if isinstance(part, Op) else leaf(part)
        return values[atom]

    def summed(index: Index) -> int:
        return sum(count * math.prod(map(value, key)) for key, count in terms_of(index).items())

    return summed(index)


def size_hint(index: Index) -> int:
    """A size to plan for. It ignores the first run, so that a plan does not depend on which input came first."""
    if isinstance(index, int):
        return max(index, 1)
    return max(evaluate(index, lambda atom: atom.hint if isinstance(atom, Symbol) else 256, _hints), 1)
