"""Kernels that differ only in a few integers take those as arguments, so that they are built once."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.codegen.literals import Role, marked, taken_apart

_MOST_USES = 16
"""Of integers that are no longer compiled in. Windows have more, and need them as constants to be fast."""
_MANY_KERNELS = 8
"""So many share a build however often their offsets are used."""
_DIVISION = re.compile(r"\(uint\)(\w+) ([/%]) \(uint\)$")


class _Text(NamedTuple):
    kernel: Kernel
    pieces: tuple[str, ...]
    numbers: tuple[int, ...]

    def role(self, place: int) -> Role:
        return Role(self.pieces[place][-1])

    @property
    def sizes(self) -> Hashable:
        return tuple(number for place, number in enumerate(self.numbers) if self.role(place) is not Role.OFFSET)


def _grouped(texts: Iterable[_Text], key: Callable[[_Text], Hashable]) -> list[list[_Text]]:
    groups = defaultdict(list)
    for text in texts:
        groups[key(text)].append(text)
    return [group for group in groups.values() if len(group) > 1]


def _uses(family: Sequence[_Text]) -> int:
    return sum(len(set(column)) > 1 for column in zip(*(text.numbers for text in family), strict=True))


def _families(texts: Iterable[_Text]) -> Iterator[list[_Text]]:
    for alike in _grouped(texts, lambda text: (text.pieces, len(text.kernel.scalars))):
        if alike[0].kernel.is_memory_bound and _uses(alike) <= _MOST_USES:
            yield alike
            continue
        for family in _grouped(alike, lambda text: text.sizes):
            if len(family) >= _MANY_KERNELS or _uses(family) <= _MOST_USES:
                yield family


def _reciprocal(divisor: int) -> tuple[int, int]:
    """m and s for which x // divisor is mul_hi(2 * x, m) >> s, for x below 2**31."""
    shift = (divisor - 1).bit_length()
    return -(-(1 << 31 + shift) // divisor), shift


def _generalised(family: Sequence[_Text]) -> tuple[str, list[tuple[int, ...]]]:
    """The code that they share, and the further scalars of each."""
    first, code = family[0], []
    columns: dict[tuple[int, ...], str] = {}

    def argument(column: tuple[int, ...]) -> str:
        return columns.setdefault(column, f"sizes.at[{len(first.kernel.scalars) + len(columns)}]")

    for piece, column in zip(first.pieces, zip(*(text.numbers for text in family), strict=True), strict=False):
        before, role = piece[:-1], Role(piece[-1])
        if len(set(column)) == 1:
            code += [before, marked(column[0], role)]
        elif role is Role.DIVISOR and (division := _DIVISION.search(before)):
            (x, operator), (factor, shift) = division.groups(), zip(*map(_reciprocal, column), strict=True)
            quotient = f"(int)(mul_hi(2 * (uint){x}, (uint){argument(factor)}) >> (int){argument(shift)})"
            code += [
                before[: division.start()],
                quotient if operator == "/" else f"{x} - {quotient} * (int){argument(column)}",
            ]
        else:
            code += [before, f"(int){argument(column)}"]
    return "".join([*code, first.pieces[-1]]), list(zip(*columns, strict=True))


def with_shared_code(kernels: Sequence[Kernel]) -> list[Kernel]:
    distinct = {kernel.code: kernel for kernel in kernels}
    shared: dict[str, tuple[str, tuple[int, ...]]] = {}
    for family in _families(_Text(kernel, *taken_apart(code)) for code, kernel in distinct.items()):
        code, scalars = _generalised(family)
        shared |= {text.kernel.code: (code, own) for text, own in zip(family, scalars, strict=True)}
    return [
        replace(kernel, code=change[0], scalars=kernel.scalars + change[1])
        if (change := shared.get(kernel.code))
        else kernel
        for kernel in kernels
    ]
