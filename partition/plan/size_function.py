"""Generates the Python function that checks a plan's shape guards and computes its sizes for one run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import atoms_under, in_order
from onnxruntime_ep_opencl.kernels_cl.ir.expr import evaluated
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index

_OPERATIONS = {
    "div": "{0} // {1} if {1} else 0",
    "mod": "{0} % {1} if {1} else 0",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
    "size": "{0}",
}
_LONGEST_CHAIN = 16  # Python's compiler follows a + b + ... by recursion


class _Writer:
    """Only numbers and generated names reach the source."""

    def __init__(self, places: Mapping[ix.Atom, int]) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {}
        self._places = places
        self._names: dict[Index, str] = {}
        self._tuples: dict[str, str] = {}

    def name(self, index: Index) -> str:
        if not isinstance(index, ix.Poly):
            return f"({int(index)})"
        if index not in self._names:
            for part in dict.fromkeys([*in_order(atoms_under(index, self._names)), index]):
                code = self._code(part)
                self._names[part] = f"t{len(self._names)}"
                self.lines.append(f"{self._names[part]} = {code}")
        return self._names[index]

    def _code(self, index: ix.Poly) -> str:
        if isinstance(index, ix.Op):
            return _OPERATIONS[index.kind].format(self.name(index.left), self.name(index.right))
        if isinstance(index, ix.Value):
            operands, function = index.operands, f"value{len(self.namespace)}"
            self.namespace[function] = lambda *values: int(
                evaluated(index.expr, (dict(zip(operands, values, strict=True)).__getitem__)).attr
            )
            return f"{function}({', '.join(map(self.name, operands))})"
        if isinstance(index, ix.Atom):
            return f"numbers[{self._places[index]}]"
        terms = ["*".join([str(count), *map(self.name, key)]) for key, count in index.terms.items()]
        return " + ".join(terms) if len(terms) <= _LONGEST_CHAIN else f"sum(({', '.join(terms)}))"

    def nested(self, results: Any) -> str:
        if isinstance(results, list | tuple):
            code = f"({''.join(self.nested(part) + ', ' for part in results)})"
            if code not in self._tuples:  # layers repeat their sizes
                self._tuples[code] = f"u{len(self._tuples)}"
                self.lines.append(f"{self._tuples[code]} = {code}")
            return self._tuples[code]
        return self.name(results)


def size_function(
    pattern: Sequence[Index], checked: int, guards: Iterable[tuple[Index, str]], results: Sequence[Any]
) -> Callable[[Sequence[int]], Any]:
    """The function gives `results`, nested indices, as nested tuples of numbers; or None if the run does not fit.

    Earlier plans have `checked` so many of the numbers against the pattern.
    """
    places: dict[ix.Atom, int] = {}
    for place, expected in enumerate(pattern):
        if isinstance(expected, ix.Symbol):
            places.setdefault(expected, place)
    writer = _Writer(places)
    writer.lines += [f"if len(numbers) != {len(pattern)}: return None"]
    for place, expected in enumerate(pattern[checked:], checked):
        if not isinstance(expected, ix.Symbol) or places[expected] != place:
            writer.lines.append(f"if numbers[{place}] != {writer.name(expected)}: return None")
    for index, relation in guards:
        writer.lines.append(f"if not {writer.name(index)} {relation} 0: return None")
    writer.lines.append(f"return {writer.nested(results)}")
    exec("\n    ".join(["def sizes(numbers):", *writer.lines]), writer.namespace)
    return writer.namespace["sizes"]
