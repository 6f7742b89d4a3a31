"""Integer polynomials over sizes known to the host and loop variables known to the device.

Views cost nothing at run time only if their divisions and remainders cancel, so these simplify with the help of bounds.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.ir.weak_tables import Interned

type Monomial = tuple[Atom, ...]
type Terms = dict[Monomial, int]
NOTHING: frozenset[Any] = frozenset()
_serials, _serial = itertools.count(), attrgetter("serial")


class Poly:
    """A sum of products of atoms. Plain integers are never wrapped."""

    __slots__ = ("__weakref__", "_bounds", "_divided", "_hash", "free", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        free = NOTHING
        for monomial in terms:
            for atom in monomial:
                free = free | atom.free if free else atom.free
        self.free: frozenset[Any] = free
        """What only the device knows: empty for an index that the host can evaluate."""
        self._hash: int | None = None
        self._bounds: tuple[Index | None, Index | None] | None = None
        self._divided: dict[tuple[Index, str], Index] | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError("a symbolic index has no truth value")

    def __add__(self, other: Index) -> Index:
        if type(other) is not int:
            return total((self, other))
        return from_terms({**self.terms, (): self.terms.get((), 0) + other}) if other else self

    def __mul__(self, other: Index) -> Index:
        if not isinstance(other, Poly):
            factor = int(other)
            if factor in (0, 1):
                return self if factor else 0
            return from_terms({key: count * factor for key, count in self.terms.items()})
        product: Terms = {}
        for left, left_count in self.terms.items():
            for right, right_count in other.terms.items():
                key = tuple(sorted(left + right, key=_serial)) if left and right else left or right
                product[key] = product.get(key, 0) + left_count * right_count
        return from_terms(product)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return _difference(self, other) if isinstance(other, Poly) else self + -int(other)

    def __rsub__(self, other: Index) -> Index:
        return _difference(other, self)

    def __floordiv__(self, divisor: Index) -> Index:
        return self._divide(divisor, "div")

    def __rfloordiv__(self, dividend: int) -> Index:
        return _divide(int(dividend), self, "div")

    def __mod__(self, divisor: Index) -> Index:
        return self._divide(divisor, "mod")

    def __rmod__(self, dividend: int) -> Index:
        return _divide(int(dividend), self, "mod")

    def _divide(self, divisor: Index, kind: str) -> Index:
        """Remembered, since every read through a view takes the same offset apart again."""
        if self._divided is None:
            self._divided = {}
        if (result := self._divided.get((divisor, kind))) is None:
            result = self._divided[divisor, kind] = _divide(self, divisor, kind)
        return result

    def __repr__(self) -> str:
        return " + ".join("*".join([str(count), *map(repr, key)]) for key, count in self.terms.items())


type Index = int | Poly


class Atom(Poly):
    """A polynomial that has no parts. Atoms are equal only to themselves."""

    __slots__ = ("hinted", "serial")
    __hash__, __eq__ = object.__hash__, object.__eq__

    def __init__(self, free: frozenset[Any], low: Index | None, high: Index | None) -> None:
        self.terms = {(self,): 1}
        self.free = free
        self.serial = next(_serials)
        self._bounds = (low, high) if free else (self, self)
        self._divided = None

    def __repr__(self) -> str:
        return f"{type(self).__name__.lower()}{self.serial}"


class Symbol(Atom):
    """A number that the host learns before a launch: a dimension, or with `signed` any value."""

    __slots__ = ("hint", "signed")

    def __init__(self, hint: int = 256, signed: bool = False) -> None:
        super().__init__(NOTHING, None, None)
        self.hint, self.signed = hint, signed


class Var(Atom):
    """A loop variable in [0, extent). `name` is the C variable that holds it, if a template declares one."""

    __slots__ = ("extent", "name")

    def __init__(self, extent: Index, name: str = "") -> None:
        super().__init__(frozenset((self,)), 0, extent - 1)
        self.extent, self.name = extent, name


class Value(Atom):
    """An integer computed by an expression, and promised to be in [0, extent) if that is given."""

    __slots__ = ("expr", "extent")

    def __init__(self, expr: Any, extent: Index | None) -> None:
        super().__init__(expr.free, *((None, None) if extent is None else (0, extent - 1)))
        self.expr, self.extent = expr, extent

    @property
    def operands(self) -> Sequence[Index]:
        return self.expr.indices()


class Op(Atom):
    """div and mod (rounding down), min, max; `size` is its left operand, promised not to be negative."""

    __slots__ = ("kind", "least", "left", "right")

    def __init__(self, kind: str, left: Index, right: Index) -> None:
        self.kind, self.left, self.right = kind, left, right
        free = free_in(left) | free_in(right)
        self.least = -math.inf if free else _least_result(kind, left, right)
        super().__init__(free, *(_op_bounds(kind, left, right) if free else (None, None)))

    @property
    def operands(self) -> Sequence[Index]:
        return self.left, self.right

    def __repr__(self) -> str:
        return f"{self.kind}({self.left}, {self.right})"


_interned = Interned(Op, attrgetter("kind", "left", "right"))


def operation(kind: str, left: Index, right: Index = 0) -> Op:
    return _interned.get(kind, left, right)


def free_in(index: Index) -> frozenset[Any]:
    return index.free if isinstance(index, Poly) else NOTHING


def terms_of(index: Index) -> Terms:
    return index.terms if isinstance(index, Poly) else {(): int(index)}


def from_terms(terms: Terms) -> Index:
    if 0 in terms.values():
        terms = {key: count for key, count in terms.items() if count}
    if len(terms) > 1:
        return Poly(terms)
    for key, count in terms.items():
        if not key:
            return count
        return key[0] if count == 1 and len(key) == 1 else Poly(terms)
    return 0


def total(parts: Iterable[Index]) -> Index:
    terms: Terms = {}
    for part in parts:
        for key, count in terms_of(part).items():
            terms[key] = terms.get(key, 0) + count
    return from_terms(terms)


def _difference(left: Index, right: Index, constant: int = 0) -> Index:
    terms = dict(terms_of(left))
    for key, count in terms_of(right).items():
        terms[key] = terms.get(key, 0) - count
    if constant:
        terms[()] = terms.get((), 0) + constant
    return from_terms(terms)


def product(factors: Iterable[Index]) -> Index:
    return math.prod(factors)


def ceil_div(dividend: Index, divisor: Index) -> Index:
    return (dividend + divisor - 1) // divisor


def is_multiple(index: Index, factor: int) -> bool:
    return all(count % factor == 0 for count in terms_of(index).values())


def bounds(index: Index) -> tuple[Index | None, Index | None]:
    """The least and the greatest value over all loop variables, in terms of what the host knows."""
    if not isinstance(index, Poly) or not index.free:
        return index, index
    if index._bounds is None:
        index._bounds = (_extreme(index, 0), _extreme(index, 1))
    return index._bounds


def _extreme(index: Poly, side: int) -> Index | None:
    terms: Terms = {}
    constant = 0
    for key, count in index.terms.items():
        if len(key) > 1 and any(atom.free for atom in key) and not all(map(never_negative, key)):
            return None
        part: Index = 1
        for atom in key:
            if (limit := atom._bounds[side if count > 0 else 1 - side]) is None:  # type: ignore[index]
                return None
            part = limit * part
        if isinstance(part, Poly):
            for monomial, times in part.terms.items():
                terms[monomial] = terms.get(monomial, 0) + count * times
        else:
            constant += count * int(part)
    return from_terms(terms) + constant if terms else constant


def _op_bounds(kind: str, left: Index, right: Index) -> tuple[Index | None, Index | None]:
    (low, high), (right_low, right_high) = bounds(left), bounds(right)
    if kind == "mod":
        return 0, None if right_high is None else right_high - 1
    if kind == "div":
        if free_in(right):
            return None, None
        least = 0 if never_negative(left) else None if low is None else low // right
        return least, None if high is None else high // right
    if kind == "min":
        least = 0 if never_negative(left) and never_negative(right) else None
        return least, _either(minimum, high, right_high)
    return _either(maximum, low, right_low), None if high is None or right_high is None else maximum(high, right_high)


def _either(tighter: Callable[[Index, Index], Index], left: Index | None, right: Index | None) -> Index | None:
    if isinstance(left, int) and isinstance(right, int):
        return tighter(left, right)
    return left if right is None else right


def _least(index: Index) -> float:
    """A lower bound of an index that the host can evaluate."""
    result: float = 0
    for key, count in terms_of(index).items():
        floors = [_least_atom(atom) for atom in key]
        if key and (count < 0 or (len(key) > 1 and min(floors) < 0)):
            return -math.inf
        result += count * math.prod(floors)
    return result


def _least_atom(atom: Atom) -> float:
    if isinstance(atom, Symbol):
        return -math.inf if atom.signed else 0
    if isinstance(atom, Op):
        return atom.least
    return 0 if isinstance(atom, Value) and atom.extent is not None else -math.inf


def _least_result(kind: str, left: Index, right: Index) -> float:
    if kind == "mod":
        return 0
    least = _least(left)
    if kind == "div":
        return least // right if isinstance(right, int) and least > -math.inf else min(least, 0)
    return min(least, _least(right)) if kind == "min" else max(least, _least(right))


def never_negative(index: Index) -> bool:
    if isinstance(low := bounds(index)[0], Poly):
        return _least(low) >= 0 or _least(unwrapped(low)) >= 0
    return low is not None and low >= 0


def always_below(index: Index, limit: Index) -> bool:
    high = bounds(index)[1]
    if type(high) is int and type(limit) is int:
        return high < limit
    if free_in(limit):
        return never_negative(limit - index - 1)
    return high is not None and never_negative(_difference(limit, high, -1))


def minimum(left: Index, right: Index) -> Index:
    if never_negative(right - left):
        return left
    return right if never_negative(left - right) else operation("min", left, right)


def maximum(left: Index, right: Index) -> Index:
    if never_negative(left - right):
        return left
    return right if never_negative(right - left) else operation("max", left, right)


def at_least(left: Index, right: Index) -> Index:
    """1 where left >= right, else 0."""
    return minimum(maximum(left - right + 1, 0), 1)


def unwrapped(index: Index) -> Index:
    """`index` with its `size` atoms opened, so that sums can cancel."""
    if not isinstance(index, Poly):
        return index
    return map_atoms(index, lambda atom: atom.left if isinstance(atom, Op) and atom.kind == "size" else atom)


def as_size(index: Index) -> Index:
    """A non-negative index as a single product, the only form that division can cancel."""
    if not isinstance(index, Poly):
        return int(index)
    if len(index.terms) > 1:
        index = unwrapped(index)
    terms = terms_of(index)
    if isinstance(index, int) or (len(terms) == 1 and all(_least_atom(a) >= 0 for key in terms for a in key)):
        return index
    common = math.gcd(*terms.values())
    return operation("size", from_terms({key: count // common for key, count in terms.items()})) * common


def without(key: Monomial, removed: Monomial) -> Monomial | None:
    rest = list(key)
    for atom in removed:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _split(index: Index, atoms: Monomial, factor: int) -> tuple[Index, Index]:
    """(q, r) with index = q * factor * atoms + r, where q takes every term that divides exactly."""
    quotient: Terms = {}
    rest: Terms = {}
    for key, count in terms_of(index).items():
        reduced = without(key, atoms) if atoms else key
        if not key and not atoms:
            quotient[()], rest[()] = divmod(count, factor)
        elif reduced is None or count % factor:
            rest[key] = count
        else:
            quotient[reduced] = count // factor
    return from_terms(quotient), from_terms(rest)


def _divide(dividend: Index, divisor: Index, kind: str) -> Index:
    """Division by a positive divisor. A divisor of 0 only arises for empty tensors, where the result is not used."""
    if not isinstance(divisor, Poly):
        divisor = int(divisor)
        if divisor == 0:
            return 0
        if divisor == 1:
            return dividend if kind == "div" else 0
    elif len(divisor.terms) > 1 or divisor.free:
        return operation(kind, dividend, divisor)
    ((atoms, factor),) = terms_of(divisor).items()
    quotient, rest = _split(dividend, atoms, factor)
    if rest == 0 or (never_negative(rest) and always_below(rest, divisor)):
        return quotient if kind == "div" else rest
    result = _divide_rest(rest, divisor, atoms, factor, kind)
    return quotient + result if kind == "div" else result


def _divide_rest(rest: Index, divisor: Index, atoms: Monomial, factor: int, kind: str) -> Index:
    """`divisor` is `factor` times `atoms`."""
    shared = {
        (atoms and tuple(atom for atom in dict.fromkeys(atoms) if atom in key), math.gcd(count, factor)): None
        for key, count in terms_of(rest).items()
        if key
    }
    for part_atoms, part_factor in sorted(shared, key=lambda part: (-len(part[0]), -part[1])):
        if part_atoms or part_factor != 1:
            part = from_terms({part_atoms: part_factor})
            high, low = _split(rest, part_atoms, part_factor)
            if low == 0 or (never_negative(low) and always_below(low, part)):
                return high // (divisor // part) if kind == "div" else high % (divisor // part) * part + low
    if isinstance(rest, Op) and not free_in(rest.right):
        if rest.kind == "div" and kind == "div":
            return rest.left // (rest.right * divisor)
        if rest.kind == "mod" and _split(rest.right, atoms, factor)[1] == 0:
            return rest.left % divisor if kind == "mod" else rest.left // divisor % (rest.right // divisor)
    return operation(kind, rest, divisor)


def map_atoms(index: Poly, replace: Callable[[Atom], Index]) -> Index:
    terms: Terms = {}
    for key, count in index.terms.items():
        for new_key, times in terms_of(replace(key[0]) if len(key) == 1 else product(map(replace, key))).items():
            terms[new_key] = terms.get(new_key, 0) + count * times
    return from_terms(terms)


def rebuilt(atom: Op, left: Index, right: Index) -> Index:
    """The operation of `atom` on other operands."""
    if atom.kind in ("div", "mod"):
        return 0 if right == 0 else left // right if atom.kind == "div" else left % right
    if atom.kind in ("min", "max"):
        return minimum(left, right) if atom.kind == "min" else maximum(left, right)
    return left


def static(index: Index) -> int:
    """A size that is the same in every run. Unlike a hint, it may size an allocation or an array in a kernel."""
    if isinstance(index, Poly):
        raise TypeError(f"the size {index} changes from run to run")
    return index
