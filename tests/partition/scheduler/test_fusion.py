import itertools

import numpy as np
import pytest
from onnx.helper import make_node

from support.helpers import assert_matches_cpu, build_model, parse_model, random_array

BLOCK = [
    make_node("LayerNormalization", ["x", "gain", "bias"], ["normal"]),
    *(make_node("MatMul", ["normal", f"w{name}"], [name]) for name in "qkv"),
    *(make_node("Reshape", [name, "heads"], [f"{name}_heads"]) for name in "qkv"),
    make_node("Transpose", ["q_heads"], ["queries"], perm=[0, 2, 1, 3]),
    make_node("Transpose", ["k_heads"], ["keys"], perm=[0, 2, 3, 1]),
    make_node("Transpose", ["v_heads"], ["values"], perm=[0, 2, 1, 3]),
    make_node("MatMul", ["queries", "keys"], ["products"]),
    make_node("Div", ["products", "root"], ["scores"]),
    make_node("Softmax", ["scores"], ["shares"]),
    make_node("MatMul", ["shares", "values"], ["mixed"]),
    make_node("Transpose", ["mixed"], ["by_token"], perm=[0, 2, 1, 3]),
    make_node("Reshape", ["by_token", "tokens"], ["merged"]),
    make_node("MatMul", ["merged", "wo"], ["attended"]),
    make_node("Add", ["attended", "x"], ["residual"]),
    make_node("LayerNormalization", ["residual", "gain", "bias"], ["normal_again"]),
    make_node("MatMul", ["normal_again", "up"], ["wide"]),
    make_node("Gelu", ["wide"], ["active"]),
    make_node("MatMul", ["active", "down"], ["narrow"]),
    make_node("Add", ["narrow", "residual"], ["logits"]),
    make_node("Softmax", ["logits"], ["chances"]),
    make_node("ArgMax", ["chances"], ["choice"], axis=-1),
]
BLOCK_WEIGHTS = {
    **{name: random_array(32, 32, seed=seed) / 6 for seed, name in enumerate(["wq", "wk", "wv", "wo"])},
    "up": random_array(32, 64) / 6,
    "down": random_array(64, 32) / 8,
    "gain": random_array(32),
    "bias": random_array(32, seed=1),
    "heads": np.array([0, 0, 2, 16]),
    "tokens": np.array([0, 0, 32]),
    "root": np.float32(4),
}


def run_block(length):
    """The first nodes of the block. Every value that none of them reads is an output."""
    nodes = BLOCK[:length]
    weights = {name: array for name, array in BLOCK_WEIGHTS.items() if any(name in node.input for node in nodes)}
    model = build_model(nodes, {"x": (np.float32, ["N", "L", 32])}, weights=weights)
    return assert_matches_cpu(model, [{"x": random_array(*sizes, 32)} for sizes in [(2, 7), (1, 1), (3, 21)]])


def test_a_chain_of_80_pointwise_nodes_is_one_launch():
    steps = itertools.cycle([("Add", "half"), ("Tanh",), ("Mul", "x"), ("Abs",), ("Sub", "x"), ("Neg",), ("Sigmoid",)])
    nodes, last = [], "x"
    for number, (operator, *operands) in enumerate(itertools.islice(steps, 80)):
        nodes.append(make_node(operator, [last, *operands], [f"value{number}"]))
        nodes.append(make_node("Identity", [f"value{number}"], [last := f"copy{number}"]))
    feeds = {"x": random_array(5, 32)}
    counters = assert_matches_cpu(build_model(nodes, feeds, weights={"half": np.float32(0.5)}), feeds, optimize=False)
    assert (counters.dispatches, counters.uploads, counters.downloads, counters.waits) == (1, 1, 1, 1)


def test_convolution_relu_flatten_and_layer_norm_are_two_launches():
    model = parse_model(
        """g (float[N,3,6,6] x) => (float[N,288] y) {
            c = Conv<pads=[1,1,1,1]>(x, w, b)  r = Relu(c)  f = Flatten(r)  y = LayerNormalization(f, gain, bias) }""",
        {"w": random_array(8, 3, 3, 3), "b": random_array(8), "gain": random_array(288), "bias": random_array(288)},
    )
    assert assert_matches_cpu(model, [{"x": random_array(batch, 3, 6, 6)} for batch in (1, 3)]).dispatches == 2


def test_a_transformer_block_ending_in_softmax_and_argmax():
    counters = run_block(len(BLOCK))
    assert counters.dispatches <= 9
    assert (counters.uploads, counters.downloads, counters.waits, counters.compilations) == (1, 1, 1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("length", range(1, len(BLOCK)))
def test_each_prefix_of_the_block(length):
    assert run_block(length).waits == 1


def test_branches_with_temporaries_of_equal_size_keep_their_own_memory():
    model = parse_model(
        """g (float[N,16] x) => (float[N,32] y) {
            a = MatMul(x, u)  n = Neg(x)  b = MatMul(n, v)  c = MatMul(a, v)  d = MatMul(b, u)
            y = Concat<axis=1>(c, d) }""",
        {"u": random_array(16, 16) / 4, "v": random_array(16, 16, seed=1) / 4},
    )
    assert_matches_cpu(model, [{"x": random_array(rows, 16)} for rows in (3, 40)])


@pytest.mark.slow
def test_what_a_depthwise_convolution_may_round_stays_exact_for_other_readers(use_profile):
    use_profile("gpu")
    model = parse_model(
        """g (float[1,8,6,6] x) => (float[1,8,6,6] y, float[1,8,6,6] normed) {
            big = Conv(x, w)  y = Conv<group=8, pads=[1,1,1,1]>(big, each)  normed = LpNormalization<axis=3>(big) }""",
        {"w": 1024 * np.eye(8, dtype=np.float32).reshape(8, 8, 1, 1), "each": random_array(8, 1, 3, 3)},
    )
    feeds = {"x": np.arange(288, dtype=np.float32).reshape(1, 8, 6, 6)}
    assert_matches_cpu(model, feeds, precision="fp16")
