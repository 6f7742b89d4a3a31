"""Products that gate one another share a matmul, whose epilogue has both sums."""

import pytest

from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.wgmma import WgmmaTile
from onnxruntime_ep_opencl.kernels_cl.dispatch import matmul
from support.helpers import assert_matches_cpu, parse_model, random_array

WEIGHTS = {
    "a": random_array(24, 20) / 5,
    "b": random_array(24, 20, seed=1) / 5,
    "both": random_array(24, 40) / 5,
    "bias": random_array(40),
    "filters": random_array(40, 5, 3) / 4,
}
HALVES = "wide = MatMul(x, both)  biased = Add(wide, bias)  p, q = Split<axis=-1, num_outputs=2>(biased)"
GATE = "open = Sigmoid(q)  y = Mul(p, open)"
FEEDS = {"x": random_array(2, 5, 24)}


def model_of(nodes, outputs="float[2,5,20] y", shape="2,5,24"):
    weights = {name: array for name, array in WEIGHTS.items() if f" {name})" in nodes}
    return parse_model(f"g (float[{shape}] x) => ({outputs}) {{ {nodes} }}", weights)


@pytest.mark.parametrize(
    "profile", ["gpu", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mali", "tensor"))]
)
@pytest.mark.parametrize("nodes", ["p = MatMul(x, a)  q = MatMul(x, b)", HALVES], ids=["two matrices", "two halves"])
def test_a_gated_product_is_one_launch(use_profile, profile, nodes):
    use_profile(profile)
    assert assert_matches_cpu(model_of(f"{nodes}  {GATE}"), FEEDS).dispatches == 1


def test_so_is_a_gated_convolution_of_any_length(use_profile):
    use_profile("gpu")
    nodes = f"wide = Conv<pads=[1,1]>(x, filters)  p, q = Split<axis=1, num_outputs=2>(wide)  {GATE}"
    feeds = [{"x": random_array(2, 5, length)} for length in (1, 37)]
    assert assert_matches_cpu(model_of(nodes, "float[2,20,L] y", "2,5,L"), feeds).dispatches == 1


@pytest.mark.parametrize("output", ["float[2,5,20] q", "float[2,5,40] biased"])
def test_what_leads_to_the_gate_can_also_be_an_output(use_profile, output):
    use_profile("gpu")
    assert_matches_cpu(model_of(f"{HALVES}  {GATE}", f"float[2,5,20] y, {output}"), FEEDS)


def test_halves_along_another_axis_are_not_taken_for_columns(use_profile):
    use_profile("gpu")
    nodes = f"wide = MatMul(x, both)  p, q = Split<axis=0, num_outputs=2>(wide)  {GATE}"
    assert_matches_cpu(model_of(nodes, "float[1,5,40] y"), FEEDS)


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["gpu", "tensor"])
def test_split_k_adds_up_both_sums(use_profile, monkeypatch, profile):
    use_profile(profile)

    def split(problem, profile, **_):
        return next(tile for tile in matmul.ranked_tiles(problem, profile, True) if tile.split_k > 1)

    monkeypatch.setattr(matmul, "_choose", split)
    weights = {name: random_array(2048, 12, seed=seed) / 45 for seed, name in enumerate("ab")}
    model = parse_model(
        f"g (float[3,2048] x) => (float[3,12] y) {{ p = MatMul(x, a)  q = MatMul(x, b)  {GATE} }}", weights
    )
    assert_matches_cpu(model, {"x": random_array(3, 2048)})


@pytest.mark.slow
def test_the_device_interleaves_the_weights_that_it_packs(use_profile, monkeypatch):
    if not use_profile("tensor").has_instruction("wgmma"):
        pytest.skip("these tensor cores have no warp groups")
    monkeypatch.setattr(matmul, "_choose", lambda *_, **__: WgmmaTile(64, 32, 32, 1, 1, True))
    monkeypatch.setattr("onnxruntime_ep_opencl.runtime.prepack._SHARE_BYTES", 24 * 4 * 7)
    assert assert_matches_cpu(model_of(f"{HALVES}  {GATE}"), FEEDS).dispatches == 1
