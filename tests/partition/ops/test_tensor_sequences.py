import numpy as np
import pytest

from onnxruntime_ep_opencl.partition.plan.plan import Plan
from support.helpers import assert_matches_cpu, assert_same, cpu_session, device_session, parse_model, random_array

NUMBERS = {"one": np.array(1), "four": np.array(4), "last": np.array(-1)}
FEEDS = [{"x": random_array(3, length)} for length in (10, 9, 12)]


def test_splitting_and_stacking_cost_no_launch():
    text = """g (float[3,L] x) => (float[3,?] y, float[?,3] z, int64 count) {
        blocks = SplitToSequence<axis=-1>(x, four)  rest = SequenceAt(blocks, last)  y = Tanh(rest)
        count = SequenceLength(blocks)
        rows = SplitToSequence<keepdims=0>(x)  second = SequenceAt(rows, one)  changed = Neg(second)
        fewer = SequenceErase(rows)  more = SequenceInsert(fewer, changed, last)
        z = ConcatFromSequence<axis=-1, new_axis=1>(more) }"""
    counters = assert_matches_cpu(parse_model(text, NUMBERS), FEEDS)
    assert (counters.dispatches, counters.compilations) == (3, 0)


def test_a_sequence_outlasts_a_read_back():
    text = """g (float[3,L] x) => (float[3,?] y) {
        a = Tanh(x)  parts = SequenceConstruct(a, x)
        found = NonZero(x)  sizes = Shape<start=1>(found)  zero = Sub(sizes, sizes)  place = Squeeze(zero)
        fewer = SequenceErase(parts, place)  longer = SequenceInsert(fewer, a)
        y = ConcatFromSequence<axis=1>(longer) }"""
    assert assert_matches_cpu(parse_model(text), FEEDS[0]).waits == 2


@pytest.mark.parametrize("cpu_nodes", ["Neg", "SequenceInsert"])
def test_a_sequence_never_crosses_to_the_cpu(cpu_nodes):
    text = """g (float[3,L] x) => (float[3,?] y) {
        a = Tanh(x)  parts = SequenceConstruct(a)  b = Neg(a)  longer = SequenceInsert(parts, b)
        joined = ConcatFromSequence<axis=1>(longer)  y = Abs(joined) }"""
    assert_matches_cpu(parse_model(text), FEEDS[0], whole=False, cpu_nodes=cpu_nodes)


def test_a_position_outside_the_sequence_is_an_error():
    text = "g (float[3,L] x) => (float[1,L] y) { rows = SplitToSequence(x)  y = SequenceAt(rows, four) }"
    with pytest.raises(Exception, match=r"SequenceAt node .* position 4 is outside a sequence of 3"):
        device_session(parse_model(text, NUMBERS)).run(None, FEEDS[0])


EDITS = {
    "none": "edited = SequenceErase(more)",
    "erased": "fewer = SequenceErase(more)  edited = SequenceErase(fewer, one)",
    "inserted": "edited = SequenceInsert(more, changed, one)",
}


@pytest.mark.parametrize(
    ("split", "concat", "edit"),
    [
        ("<axis=1>(x)", "axis=1", "none"),
        ("<axis=1, keepdims=0>(x)", "axis=0, new_axis=1", "inserted"),
        ("<axis=1>(x, four)", "axis=2", "erased"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("<axis=1>(x, four)", "axis=1", "inserted"),
                ("<axis=1>(x, four)", "axis=-1, new_axis=1", "none"),
                ("<axis=1, keepdims=0>(x)", "axis=1", "erased"),
                ("<axis=1>(x)", "axis=0", "inserted"),
            ]
        ),
    ],
)
def test_a_new_length_needs_no_new_plan(split, concat, edit, monkeypatch):
    text = f"""g (float[2,L,3] x) => (y) {{
        parts = SplitToSequence{split}  end = SequenceAt(parts, last)  changed = Neg(end)
        more = SequenceInsert(parts, changed)  {EDITS[edit]}  y = ConcatFromSequence<{concat}>(edited) }}"""
    model = parse_model(text, NUMBERS)
    session, reference = device_session(model), cpu_session(model)
    for length in (12, 16, 40, 5000):
        feeds = {"x": random_array(2, length, 3)}
        assert_same(session.run(None, feeds), reference.run(None, feeds))
        monkeypatch.setattr(Plan, "__init__", None)


@pytest.mark.parametrize("axis", [0, 1])
def test_listed_lengths_build_nothing_for_a_new_count(axis):
    text = f"""g (float[3,L] x, int64[K] lengths) => (float[?,?] y) {{
        parts = SplitToSequence<axis=1>(x, lengths)
        joined = ConcatFromSequence<axis={axis}>(parts)  y = Neg(joined) }}"""
    runs = [{"x": random_array(3, 2 * count), "lengths": np.full(count, 2)} for count in (3, 4, 37)]
    assert assert_matches_cpu(parse_model(text), runs).compilations == 0


def test_a_position_may_be_an_input_and_the_last_part_shorter():
    text = """g (float[3,L] x, int64 place) => (float[3,?] y, float[3,?] z) {
        parts = SplitToSequence<axis=1>(x, four)  more = SequenceInsert(parts, x, place)  y = SequenceAt(more, place)
        fewer = SequenceErase(parts, place)  z = ConcatFromSequence<axis=1>(fewer) }"""
    assert_matches_cpu(parse_model(text, NUMBERS), [FEEDS[0] | {"place": np.array(place)} for place in range(-3, 3)])
