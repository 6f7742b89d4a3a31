"""Generates the Python function that checks a plan's shape guards and computes its sizes for one run."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import HostRewriter
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index

_OPERATIONS = {
    "div": "{0} // {1} if {1} else 0",
    "mod": "{0} % {1} if {1} else 0",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
    "size": "{0}",
}


class _Writer:
    """Only numbers and generated names reach the source."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Index, str] = {}
        self.namespace: dict[str, Any] = {}
        self._tuples: dict[str, str] = {}

    def name(self, index: Index) -> str:
        if not isinstance(index, ix.Poly):
            return f"({int(index)})"
        if index not in self.names:
            code = self._code(index)
            self.names[index] = f"t{len(self.names)}"
            self.lines.append(f"{self.names[index]} = {code}")
        return self.names[index]

    def _code(self, index: ix.Poly) -> str:
        if isinstance(index, ix.Op):
            return _OPERATIONS[index.kind].format(self.name(index.left), self.name(index.right))
        if isinstance(index, ix.Value):
            symbols = [symbol for symbol in self.names if isinstance(symbol, ix.Symbol)]
            function = f"value{len(self.namespace)}"
            self.namespace[function] = lambda *values: int(
                HostRewriter(dict(zip(symbols, values, strict=True))).expr(index.expr).attr
            )
            return f"{function}({', '.join(map(self.name, symbols))})"
        assert not isinstance(index, ix.Atom), f"{index} is not known to the host"
        return " + ".join("*".join([str(count), *map(self.name, key)]) for key, count in index.terms.items())

    def nested(self, results: Any) -> str:
        if isinstance(results, list | tuple):
            code = f"({''.join(self.nested(part) + ', ' for part in results)})"
            if code not in self._tuples:  # layers repeat their sizes
                self._tuples[code] = f"u{len(self._tuples)}"
                self.lines.append(f"{self._tuples[code]} = {code}")
            return self._tuples[code]
        return self.name(results)


def size_function(
    pattern: Sequence[Index], guards: Iterable[tuple[Index, str]], results: Sequence[Any]
) -> Callable[[Sequence[int]], Any]:
    """The function gives `results`, nested indices, as nested tuples of numbers; or None if the run does not fit."""
    writer = _Writer()
    writer.lines += [f"if len(numbers) != {len(pattern)}: return None"]
    for place, expected in enumerate(pattern):
        if isinstance(expected, ix.Symbol) and expected not in writer.names:
            writer.names[expected] = f"t{len(writer.names)}"
            writer.lines.append(f"{writer.names[expected]} = numbers[{place}]")
        else:
            writer.lines.append(f"if numbers[{place}] != {writer.name(expected)}: return None")
    for index, relation in guards:
        writer.lines.append(f"if not {writer.name(index)} {relation} 0: return None")
    writer.lines.append(f"return {writer.nested(results)}")
    exec("\n    ".join(["def sizes(numbers):", *writer.lines]), writer.namespace)
    return writer.namespace["sizes"]
