import numpy as np
import pytest

from support.helpers import assert_matches_cpu, device_session, parse_model, random_array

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
