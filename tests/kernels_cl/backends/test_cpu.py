"""The CPU back end's ways of finding operands and storing results, for each width of vector."""

from dataclasses import replace

import numpy as np
import pytest
from onnx.helper import make_node

from support.helpers import (
    assert_matches_cpu,
    assert_same,
    build_model,
    parse_model,
    random_array,
    run_on_device,
)
from support.one_node import Weight, assert_node_matches_cpu, node_model, random_integers

pytestmark = pytest.mark.oclgrind
each_width = pytest.mark.parametrize("lanes", [pytest.param(4, marks=pytest.mark.slow), 8, 16])


@pytest.mark.parametrize("depth", [3, 128])
def test_a_product_with_one_column(use_profile, depth):
    use_profile("cpu")
    model = parse_model(
        f"g (float[N,{depth},L] x) => (float[N,1,L] y) {{ c = Conv(x, w)  y = Sigmoid(c) }}",
        {"w": random_array(1, depth, 1)},
    )
    assert_matches_cpu(model, [{"x": random_array(batch, depth, length)} for batch, length in [(1, 1), (2, 9)]])


@each_width
def test_blocks_cover_sizes_that_are_all_dynamic(use_profile, device, lanes):
    use_profile("cpu", lanes=lanes, info=replace(device.info, compute_units=3))
    model = parse_model("g (float[M,K] a, float[K,N] b) => (float[M,N] y) { y = MatMul(a, b) }")
    sizes = [(1, 1, 1), (7, 257, 19), (3, 5, 530), (440, 2, 33)]
    assert_matches_cpu(model, [{"a": random_array(m, k) / 8, "b": random_array(k, n, seed=1)} for m, k, n in sizes])


@each_width
def test_padded_patches_of_joined_images_are_read_in_place(use_profile, lanes):
    use_profile("cpu", lanes=lanes)
    model = parse_model(
        """g (float[1,H,W,16] a, float[1,H,W,16] b) => (float[1,27,H,W] y) {
            joined = Concat<axis=3>(a, b)  x = Transpose<perm=[0,3,1,2]>(joined)  y = Conv<pads=[1,1,1,1]>(x, w) }""",
        {"w": random_array(27, 32, 3, 3) / 16},
    )
    feeds = [{name: random_array(1, *size, 16, seed=ord(name)) for name in "ab"} for size in [(1, 1), (5, 3)]]
    assert assert_matches_cpu(model, feeds).dispatches == 1


def test_a_colour_image_is_padded_once_and_a_depthwise_layer_joins_the_next(use_profile):
    use_profile("cpu")
    model = parse_model(
        """g (float[1,3,H,W] x) => (float[1,20,?,?] y) {
            a = Conv<pads=[1,2,0,1], strides=[2,1], dilations=[2,1]>(x, first)
            b = Conv<group=16, pads=[1,1,1,1]>(a, each)  c = Relu(b)  y = Conv(c, last) }""",
        {"first": random_array(16, 3, 3, 3) / 4, "each": random_array(16, 1, 3, 3), "last": random_array(20, 16, 1, 1)},
    )
    assert assert_matches_cpu(model, [{"x": random_array(1, 3, *size)} for size in [(4, 1), (9, 6)]]).dispatches == 3


@each_width
def test_few_columns_take_vectors_along_k(use_profile, lanes):
    use_profile("cpu", lanes=lanes)
    model = parse_model(
        """g (float[N,H,W,32] image) => (y) {
            x = Transpose<perm=[0,3,1,2]>(image)  c = Conv<pads=[1,1,1,1]>(x, w)  y = Tanh(c) }""",
        {"w": random_array(max(lanes // 4 - 1, 1), 32, 3, 3) / 16},
    )
    assert_matches_cpu(model, [{"image": random_array(*size, 32)} for size in [(1, 1, 1), (2, 9, 11)]])


@each_width
def test_channel_first_results_are_stored_down_the_rows(use_profile, lanes):
    use_profile("cpu", lanes=lanes)
    for shape in [(1, 130, 7, 23), (2, 5, 4, 8)]:
        assert_node_matches_cpu("Conv", random_array(*shape), Weight(random_array(19, shape[1], 1, 1) / 8))


@each_width
@pytest.mark.parametrize("depth", [1, 131])
def test_bytes_are_multiplied_in_pairs(use_profile, lanes, depth):
    use_profile("cpu", lanes=lanes)
    left, right = random_integers(np.uint8, 7, depth), random_integers(np.int8, depth, 19)
    model, feeds = node_model("MatMulInteger", left, Weight(right), np.uint8(255), Weight(np.int8(-128)))
    # Without VNNI, the CPU provider saturates.
    assert_same([run_on_device(model, feeds)], [(left.astype(np.int32) - 255) @ (right.astype(np.int32) + 128)])


@each_width
@pytest.mark.parametrize("inputs", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_thin_groups_share_a_vector_and_keep_a_nan_to_themselves(use_profile, lanes, inputs):
    use_profile("cpu", lanes=lanes)
    x = random_array(1, 8 * inputs, 4, 5)
    x[0, inputs, 1, 1] = np.nan
    assert_node_matches_cpu("Conv", x, Weight(random_array(32, inputs, 3, 3)), group=8, pads=[1] * 4)


@each_width
def test_vectors_of_indices_of_strides_and_of_padding(use_profile, lanes):
    use_profile("cpu", lanes=lanes)
    model = parse_model(
        """g (float[5,95] x) => (upper, eye, odd, padded) {
            padded = Pad(x, margins)  upper = Trilu(padded)  eye = EyeLike<k=3>(padded)
            odd = Slice(x, start, end, one, step) }""",
        {"margins": [0, 7, 0, 10], "start": [93], "end": [-200], "one": [1], "step": [-3]},
    )
    assert_matches_cpu(model, {"x": random_array(5, 95)})


@pytest.mark.parametrize("dtype", [np.int8, np.int32])
def test_bitwise_operators_on_whole_vectors(use_profile, dtype):
    use_profile("cpu")
    a, b = (random_integers(dtype, 3, 32, seed=seed) for seed in (1, 2))
    nodes = [
        make_node("BitwiseAnd", ["a", "b"], ["both"]),
        make_node("BitwiseNot", ["a"], ["others"]),
        make_node("BitwiseOr", ["others", "mask"], ["either"]),
        make_node("BitwiseXor", ["both", "either"], ["y"]),
    ]
    feeds = {"a": a, "b": b, "mask": np.array(-86, dtype)}
    assert_matches_cpu(build_model(nodes, feeds), feeds)
