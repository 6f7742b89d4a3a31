"""Whatever the index algebra simplifies must equal plain integer arithmetic."""

import math
import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import evaluate
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Rewriter, below
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten, recombined, unflatten

N, M, SIGNED = ix.Symbol(), ix.Symbol(), ix.Symbol(signed=True)
LOOPS = [ix.Var(extent) for extent in (4, 6, 16, N, 4 * N, N * M)]
OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "min": (ix.minimum, min),
    "max": (ix.maximum, max),
}
thorough = settings(max_examples=400, deadline=None, derandomize=True)

positives = st.sampled_from([1, 2, 3, 4, 6, 8, 16, 24, N, M, 4 * N, N * M, N + 1])
trees = st.recursive(
    st.sampled_from([*LOOPS, N, M, SIGNED]) | st.integers(-9, 24),
    lambda parts: (
        st.tuples(st.sampled_from(["+", "+", "-", "*", "min", "max"]), parts, parts)
        | st.tuples(st.sampled_from(["*", "//", "%"]), parts, positives)
    ),
    max_leaves=8,
)


@st.composite
def valuations(draw):
    values = {N: draw(st.integers(1, 7)), M: draw(st.integers(1, 7)), SIGNED: draw(st.integers(-9, 9))}
    for loop in LOOPS:
        last = evaluate(loop.extent, values.get) - 1
        values[loop] = draw(st.just(last) | st.integers(0, last))
    return values


def symbolic(tree):
    if not isinstance(tree, tuple):
        return tree
    return OPERATIONS[tree[0]][0](symbolic(tree[1]), symbolic(tree[2]))


def plain(tree, values):
    if not isinstance(tree, tuple):
        return evaluate(tree, values.get)
    return OPERATIONS[tree[0]][1](plain(tree[1], values), plain(tree[2], values))


@thorough
@given(trees, valuations())
def test_simplifying_keeps_the_value_and_bounds_hold(tree, values):
    index, expected = symbolic(tree), plain(tree, values)
    assert evaluate(index, values.get) == expected
    assert evaluate(recombined(index), values.get) == expected
    low, high = ix.bounds(index)
    assert low is None or evaluate(low, values.get) <= expected
    assert high is None or evaluate(high, values.get) >= expected
    assert expected >= 0 or not ix.never_negative(index)


@thorough
@given(trees, trees, valuations())
def test_a_comparison_keeps_its_truth(left, right, values):
    test = below(symbolic(left), symbolic(right))
    truth = bool(test.attr) if test.op == "const" else evaluate(test.args[0], values.get) >= 0
    assert truth == (plain(left, values) < plain(right, values))


@thorough
@given(trees, trees, st.sampled_from(LOOPS), valuations())
def test_substituting_a_variable_keeps_the_value(tree, other, loop, values):
    replacement = ("%", other, loop.extent)
    index = Rewriter({loop: symbolic(replacement)}).index(symbolic(tree))
    assert evaluate(index, values.get) == plain(tree, values | {loop: plain(replacement, values)})


@thorough
@given(st.lists(st.sampled_from([1, 2, 3, 8, N, M, 4 * N]), min_size=1, max_size=4), valuations(), st.data())
def test_positions_are_row_major_and_a_round_trip_cancels(shape, values, data):
    offset = ix.Var(ix.product(shape))
    extents = [evaluate(extent, values.get) for extent in shape]
    values[offset] = data.draw(st.integers(0, math.prod(extents) - 1))
    position = unflatten(offset, shape)
    assert tuple(evaluate(at, values.get) for at in position) == np.unravel_index(values[offset], extents)
    assert offset.extent == 1 or flatten(position, shape) == offset


def test_neighbouring_digits_of_one_number_are_joined():
    x = ix.Var(N) * 496 + ix.Var(496)
    assert recombined(x % 56 + x // 56 % 56 * 56) == x % 3136


def test_an_index_is_divided_once_for_each_divisor(monkeypatch):
    offset = 7 * LOOPS[2] + LOOPS[3]

    def divisions():
        return [offset // 4, offset % 4, offset // (4 * N), offset % (4 * N)]

    first = divisions()
    monkeypatch.delattr(ix, "_divide")
    assert divisions() == first
    assert len(set(first)) == 4
