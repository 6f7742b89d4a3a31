"""Kernels write straight into their place in a Concat."""

import itertools

import numpy as np
import pytest
from onnx.helper import make_node

from support.helpers import assert_matches_cpu, build_model, parse_model, random_array
from support.operator_cases import ints

IMAGES = [{"x": random_array(*shape)} for shape in [(1, 8, 5, 6), (3, 8, 9, 4)]]


def convolutions(text, **channels):
    """Each keyword gives the output and input channels of a 3x3 filter."""
    weights = {name: random_array(*pair, 3, 3, seed=n) / 12 for n, (name, pair) in enumerate(channels.items())}
    return parse_model("g (float[N,8,H,W] x) => " + text.replace("Conv(", "Conv<pads=[1,1,1,1]>("), weights)


@pytest.mark.parametrize("nested", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_dense_block_is_its_convolutions(nested):
    model = convolutions(
        f"""(float[N,8,H,W] y) {{
            a = Conv(x, wa)  r = Conv(a, wb)  b = Relu(r)  ab = Concat<axis=1>(a, b)
            c = Conv(ab, wc)  abc = Concat<axis=1>({"ab" if nested else "a, b"}, c)
            d = Conv(abc, wd)  abcd = Concat<axis=1>({"abc" if nested else "a, b, c"}, d)
            e = Conv(abcd, we)  y = Add(e, a) }}""",
        wa=(8, 8), wb=(4, 8), wc=(4, 12), wd=(4, 16), we=(8, 20),
    )  # fmt: skip
    assert assert_matches_cpu(model, IMAGES).dispatches == 5


def test_an_input_is_copied_into_a_dense_block_once():
    model = convolutions(
        """(float[N,8,H,W] y) {
            b = Conv(x, wb)  xb = Concat<axis=1>(x, b)  c = Conv(xb, wc)  xbc = Concat<axis=1>(x, b, c)
            d = Conv(xbc, wd)  xbcd = Concat<axis=1>(x, b, c, d)  y = Conv(xbcd, we) }""",
        wb=(4, 8), wc=(4, 12), wd=(4, 16), we=(8, 20),
    )  # fmt: skip
    assert assert_matches_cpu(model, IMAGES).dispatches == 5


@pytest.mark.slow
def test_the_halves_of_a_split_are_already_in_place():
    model = convolutions(
        """(float[N,8,H,W] y) {
            s = Conv(x, wa)  a, b = Split<axis=1, num_outputs=2>(s)  c = Conv(b, wb)  d = Conv(c, wc)
            all = Concat<axis=1>(a, b, c, d)  y = Conv(all, wd) }""",
        wa=(16, 8), wb=(8, 8), wc=(8, 8), wd=(8, 32),
    )  # fmt: skip
    assert assert_matches_cpu(model, IMAGES).dispatches == 4


def test_a_part_may_be_an_output_and_in_unrelated_concats():
    shapes = {"wa": (8, 9), "wb": (9, 11), "wc": (11, 10), "wd": (30, 8)}
    model = parse_model(
        """g (float[5,8] x) => (float[5,9] a, float[5,8] y, float[5,19] z) {
            a = MatMul(x, wa)  b = MatMul(a, wb)  c = MatMul(b, wc)  first = Concat<axis=1>(c, a, b)
            y = MatMul(first, wd)  z = Concat<axis=1>(a, c) }""",
        {name: random_array(*shape) / 3 for name, shape in shapes.items()},
    )
    assert assert_matches_cpu(model, {"x": random_array(5, 8)}).dispatches == 4


def test_a_concat_outlasts_a_read_back():
    model = parse_model(
        """g (float[N,8] x) => (float[?,16] y, float[?,16] z) {
            a = MatMul(x, w)  b = MatMul(a, w)  both = Concat<axis=1>(a, b)
            found = NonZero(x)  count = Shape<start=1>(found)  y = Slice(both, zero, count)
            some = Slice(b, zero, count)  more = MatMul(some, w)  z = Concat<axis=1>(some, more) }""",
        {"w": random_array(8, 8), "zero": ints(0)},
    )
    assert_matches_cpu(model, [{"x": np.eye(rows, 8, 5, np.float32)} for rows in (6, 2)])


def random_concats(seed):
    """Products, maps and reductions, joined in any order along either axis."""
    generator, nodes, weights = np.random.default_rng(seed), [], {}
    shapes, names = {"x": (1, 8)}, (f"v{n}" for n in itertools.count())
    while len(nodes) < 16:
        source = str(generator.choice(list(shapes)[-5:]))
        name, (rows, columns) = next(names), shapes[source]
        kind = generator.choice(["MatMul", "Concat", "Tanh", "Softmax"], p=[0.35, 0.45, 0.1, 0.1])
        if kind == "MatMul":
            shapes[name] = rows, int(generator.choice([3, 8, 8, 16]))
            weights[f"w{name}"] = random_array(columns, shapes[name][1], seed=len(nodes)) / columns**0.5
            nodes.append(make_node(kind, [source, f"w{name}"], [name]))
        elif kind == "Concat":
            axis = int(generator.random() < 0.75)
            others = [other for other, shape in shapes.items() if shape[1 - axis] == shapes[source][1 - axis]]
            parts = [str(part) for part in generator.choice(others, min(len(others), 3), replace=False)]
            total = sum(shapes[part][axis] for part in parts)
            shapes[name] = (rows, total) if axis else (total, columns)
            nodes.append(make_node(kind, parts, [name], axis=axis))
        else:
            shapes[name] = rows, columns
            nodes.append(make_node(kind, [source], [name]))
    return build_model(nodes, {"x": (np.float32, ["N", 8])}, weights=weights)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_concats(seed):
    assert_matches_cpu(random_concats(seed), [{"x": random_array(rows, 8)} for rows in (5, 0, 18)])


@pytest.mark.slow
@pytest.mark.parametrize("upsampled", ["ConvTranspose<strides=[2,2]>(b, t)", 'Resize(b, "", twice)'])
def test_a_skip_connection_is_written_where_the_decoder_reads_it(upsampled):
    model = parse_model(
        f"""g (float[N,8,6,10] x) => (float[N,8,6,10] y) {{
            skip = Conv<pads=[1,1,1,1]>(x, v)  b = Conv<pads=[1,1,1,1], strides=[2,2]>(skip, v)  up = {upsampled}
            both = Concat<axis=1>(up, skip)  y = Conv<pads=[1,1,1,1]>(both, w) }}""",
        {"v": random_array(8, 8, 3, 3) / 8, "w": random_array(8, 16, 3, 3) / 12}
        | ({"twice": np.float32([1, 1, 2, 2])} if "twice" in upsampled else {"t": random_array(8, 8, 2, 2) / 3}),
    )
    assert assert_matches_cpu(model, {"x": random_array(2, 8, 6, 10)}).dispatches <= 4


@pytest.mark.slow
def test_a_part_that_is_also_added_keeps_its_precision_beside_halves(use_profile):
    use_profile("gpu")
    model = parse_model(
        """g (float[N,16] x) => (float[N,16] y, float[N,16] exact) {
            a = MatMul(x, eye)  big = Add(a, offset)  b = MatMul(a, eye)  both = Concat<axis=1>(big, b)
            y = MatMul(both, w)  exact = Sub(big, y) }""",
        {"eye": np.eye(16, dtype=np.float32), "w": np.eye(32, 16, -16, np.float32), "offset": np.float32(1000.01)},
    )
    feeds = {"x": np.arange(80, dtype=np.float32).reshape(5, 16)}
    assert assert_matches_cpu(model, feeds, rtol=1e-6, precision="fp16").dispatches == 3
