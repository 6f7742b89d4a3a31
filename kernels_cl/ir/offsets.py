"""From a position in a shape to its offset, and back."""

from collections.abc import Sequence

from onnxruntime_ep_opencl.kernels_cl.ir.index import Index, Op, Poly, from_terms, terms_of, total, without


def flatten(position: Sequence[Index], shape: Sequence[Index]) -> Index:
    offset: Index = 0
    for coordinate, extent in zip(position, shape, strict=True):
        offset = coordinate if type(offset) is int and not offset else offset * extent + coordinate
    return recombined(offset)


def unflatten(offset: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    outermost = next((axis for axis, extent in enumerate(shape) if extent != 1), 0)
    position: list[Index] = [0] * len(shape)
    for axis in reversed(range(outermost, len(shape))):
        extent = shape[axis]
        if extent not in (0, 1):
            position[axis], offset = (offset, 0) if axis == outermost else (offset % extent, offset // extent)
    return tuple(position)


def _divisions(index: Index) -> int:
    return sum(isinstance(atom, Op) and bool(atom.free) for key in terms_of(index) for atom in key)


def recombined(index: Index) -> Index:
    """`index` with every (x // d) * d + x % d turned back into x, and neighbouring digits of x joined."""
    if not isinstance(index, Poly) or len(index.terms) < 2 or (divisions := _divisions(index)) < 2:
        return index
    for key, count in index.terms.items():
        for atom in key:
            if isinstance(atom, Op) and atom.kind == "mod" and atom.free:
                scale = from_terms({without(key, (atom,)) or (): count})
                covered = terms_of(atom.left // atom.right * atom.right * scale)
                if all(index.terms.get(term) == times for term, times in covered.items() if term):
                    candidate = total((index, scale * (atom.left - atom), -from_terms(covered)))
                    if _divisions(candidate) < divisions + _divisions(atom.left):
                        return recombined(candidate)
                if (joined := _with_next_digit(index, atom, scale)) is not None:
                    return recombined(joined)
    return index


def _with_next_digit(index: Poly, low: Op, scale: Index) -> Index | None:
    """`index` with (x // d % m) * d + x % d turned into x % (d * m), where `low` is x % d."""
    for key, count in index.terms.items():
        if len(key) != 1 or not isinstance(high := key[0], Op) or high.kind != "mod":
            continue
        if isinstance(high.right, int) and count == scale * low.right and high.left == low.left // low.right:
            joined = total((index, scale * (low.left % (low.right * high.right) - low), -count * high))
            return joined if _divisions(joined) < _divisions(index) else None
    return None
