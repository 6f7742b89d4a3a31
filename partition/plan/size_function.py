"""Generates the Python function that checks a plan's shape guards and computes its sizes for one run."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import atoms_under, in_order
from onnxruntime_ep_opencl.kernels_cl.ir.expr import evaluated
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index

_OPERATIONS = {
    "div": "{0} // {1} if {1} else 0",
    "mod": "{0} % {1} if {1} else 0",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
    "size": "{0}",
}
_LONGEST_CHAIN = 16  # Python's compiler follows a + b + ... by recursion
_FEWEST_CACHED = 50
_NAME = re.compile(r"\b[tu]\d+")


class _Writer:
    """Only numbers and generated names reach the source."""

    def __init__(self, places: Mapping[ix.Atom, int]) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {"lru_cache": lru_cache}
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
        terms = ["*".join([str(count), *map(self.name, key)]).removeprefix("1*") for key, count in index.terms.items()]
        return " + ".join(terms) if len(terms) <= _LONGEST_CHAIN else f"sum(({', '.join(terms)}))"

    def nested(self, results: Any) -> str:
        if isinstance(results, list | tuple):
            code = f"({''.join(self.nested(part) + ', ' for part in results)})"
            if code not in self._tuples:  # layers repeat their sizes
                self._tuples[code] = f"u{len(self._tuples)}"
                self.lines.append(f"{self._tuples[code]} = {code}")
            return self._tuples[code]
        return self.name(results)


def _with_common_part(lines: Sequence[str]) -> tuple[list[str], list[str]]:
    """The lines, and a cached function that takes over most of them, if they follow from only some of the numbers.

    From one token to the next, only the sizes of attention change.
    """
    needs: dict[str, frozenset[str]] = {}
    codes = {name: code for name, is_assignment, code in (line.partition(" = ") for line in lines) if is_assignment}
    for name, code in codes.items():
        is_given = code.startswith(("numbers", "value"))
        needs[name] = frozenset([name] if is_given else ()).union(*map(needs.__getitem__, _NAME.findall(code)))
    counts = Counter(needs.values())
    everything = frozenset[str]().union(*counts)
    given = {name for name in everything if codes[name].startswith("numbers")}

    def covered(some: frozenset[str]) -> int:
        return sum(count for need, count in counts.items() if need <= some)

    some = max((need for need, _ in counts.most_common(4) if need < given), key=covered, default=frozenset[str]())
    if covered(some) < max(len(codes) // 2, _FEWEST_CACHED):
        return list(lines), []
    moved = {name: code for name, code in codes.items() if needs[name] <= some}
    kept = [line for line in lines if line.partition(" = ")[0] not in moved]
    wanted = "".join(f"{name}, " for name in dict.fromkeys(_NAME.findall(" ".join(kept))) if name in moved)
    parameters = sorted(some)
    call = f"[{wanted}] = common({', '.join(map(codes.__getitem__, parameters))})"
    body = [f"{name} = {code}" for name, code in moved.items() if name not in some]
    return [call, *kept], [f"@lru_cache(8)\ndef common({', '.join(parameters)}):", *body, f"return ({wanted})"]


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
    # A decoder has hundreds of numbers that are constants or repeats, and one comparison does for them all.
    unchecked = list(enumerate(pattern))[checked:]
    plain = [
        writer.name(size) if isinstance(size, int | ix.Symbol) else f"numbers[{place}]" for place, size in unchecked
    ]
    writer.lines.append(f"if tuple(numbers[{checked}:]) != ({''.join(name + ', ' for name in plain)}): return None")
    for place, expected in unchecked:
        if not isinstance(expected, int | ix.Symbol):
            writer.lines.append(f"if numbers[{place}] != {writer.name(expected)}: return None")
    for index, relation in guards:
        writer.lines.append(f"if not {writer.name(index)} {relation} 0: return None")
    writer.lines.append(f"return {writer.nested(results)}")
    lines, common = _with_common_part(writer.lines)
    main = ["def sizes(numbers):", f"if len(numbers) != {len(pattern)}: return None", *lines]
    exec("\n".join(map("\n    ".join, [common, main])), writer.namespace)
    return writer.namespace["sizes"]
