"""The CPU tile step's ways of finding its operands, for each width of vector."""

from dataclasses import replace

import pytest

from support.helpers import assert_matches_cpu, parse_model, random_array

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
