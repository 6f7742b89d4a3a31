import gc
from dataclasses import replace

import numpy as np
import pytest

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.kernels_cl.backends.cpu.matmul import CPU_BLOCK
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia import tile as tensor_core_tile
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.mma import MmaTile
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.wgmma import WgmmaTile
from onnxruntime_ep_opencl.kernels_cl.backends.portable.backend import BACKEND
from onnxruntime_ep_opencl.kernels_cl.backends.portable.direct import DirectTile
from onnxruntime_ep_opencl.kernels_cl.backends.portable.matmul import PortableTile
from onnxruntime_ep_opencl.kernels_cl.dispatch import matmul
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Problem
from support.helpers import (
    assert_matches_cpu,
    cpu_session,
    device_session,
    parse_model,
    random_array,
    relative_error,
    run_on_device,
)
from support.marks import RELEASE

PROFILES = ["cpu", "gpu", "tensor"]
TILES = [
    ("gpu", PortableTile(128, 128, 8, 1, 8, 8)),
    ("gpu", PortableTile(64, 32, 16, 2, 4, 4)),
    ("gpu", PortableTile(32, 32, 32, 1, 4, 4, sliced_k=4)),
    ("tensor", MmaTile(16, 32, 16, 1, 1, 16, 32, 4)),
    ("tensor", MmaTile(64, 32, 16, 2, 2, 32, 32, 2)),
    ("tensor", WgmmaTile(128, 96, 32, 2, 1)),
    ("tensor", WgmmaTile(64, 32, 32, 1, 3)),
    ("tensor", WgmmaTile(128, 48, 32, 2, 1, True, has_producers=True)),
    ("tensor", WgmmaTile(64, 32, 32, 1, 3, True)),
    ("gpu", DirectTile(32, 64, 4, 2, 4, 8)),
]


def product_model(rows, weights):
    depth, columns = weights.shape
    return parse_model(
        f"g (float[{rows},{depth}] x) => (float[{rows},{columns}] y) {{ y = MatMul(x, w) }}", {"w": weights}
    )


@pytest.fixture
def use_tile(use_profile, monkeypatch):
    def use(profile, tile):
        if isinstance(tile, WgmmaTile) and not use_profile(profile).has_instruction("wgmma"):
            pytest.skip("these tensor cores have no warp groups")
        use_profile(profile)
        monkeypatch.setattr(matmul, "_choose", lambda *_, **__: tile)

    return use


# Split tensor tiles hand their sums to the last group through an atomic counter, which Oclgrind takes for a race.
@pytest.mark.slow
@pytest.mark.oclgrind
@pytest.mark.parametrize(("profile", "tile"), TILES, ids=repr)
def test_each_tile_handles_a_product_small_enough_to_simulate(use_tile, profile, tile):
    use_tile(profile, replace(tile, split_k=1) if profile == "tensor" else tile)
    assert_matches_cpu(product_model(19, random_array(100, 21) / 8), {"x": random_array(19, 100)})


@pytest.mark.parametrize(
    ("profile", "tile"),
    [pytest.param(*case, marks=pytest.mark.slow) if case[0] == "tensor" else case for case in TILES],
    ids=repr,
)
def test_each_tile_handles_ragged_edges_groups_and_an_epilogue(use_tile, profile, tile):
    use_tile(profile, tile)
    model = parse_model(
        """g (float[2,30,9,9] x) => (float[2,70,9,9] y) {
            c = Conv<group=2, pads=[1,1,1,1]>(x, w, b)  y = Relu(c) }""",
        {"w": random_array(70, 15, 3, 3) / 8, "b": random_array(70)},
    )
    assert_matches_cpu(model, [{"x": random_array(2, 30, 9, 9, seed=seed)} for seed in range(2)])


@pytest.mark.parametrize("profile", ["amd", "intel", "mali", "adreno"])
def test_each_vendor_profile_stays_within_its_limits(use_profile, profile):
    limits = use_profile(profile)
    model = parse_model(
        "g (float[N,72] x) => (float[N,40] y) { a = MatMul(x, w)  y = Softmax(a) }", {"w": random_array(72, 40) / 8}
    )
    assert_matches_cpu(model, [{"x": random_array(rows, 72)} for rows in (3, 3000)])
    problem = Problem(1, 4096, 4096, 4096, "fp32")
    for tile in BACKEND.matmul_tiles(problem, limits):
        assert tile.group_size <= limits.group_size
        assert 4 * getattr(tile, "local_floats", 0) <= limits.local_bytes


@pytest.mark.parametrize(("profile", "tile"), [("cpu", CPU_BLOCK), TILES[2], TILES[3], TILES[6]], ids=repr)
def test_a_long_product_is_as_accurate_as_float32_at_any_scale(use_tile, profile, tile):
    use_tile(profile, tile)
    session = device_session(
        parse_model("g (float[16,4096] x, float[4096,32] w) => (float[16,32] y) { y = MatMul(x, w) }")
    )
    mixed = np.float32(10) ** np.random.default_rng(0).uniform(-6, 6, (16, 4096)).astype(np.float32)
    for left_scale, right_scale in [(1e-15, 1e-15), (1, 1), (1e15, 1e15), (mixed, 1)]:
        feeds = {"x": random_array(16, 4096) * left_scale, "w": random_array(4096, 32) * right_scale}
        (result,) = session.run(None, feeds)
        assert relative_error(result, feeds["x"].astype(np.float64) @ feeds["w"].astype(np.float64)) < 2e-6
        np.testing.assert_array_equal(session.run(None, feeds)[0], result)


@pytest.mark.oclgrind
@pytest.mark.parametrize("profile", PROFILES)
def test_values_that_are_not_finite_come_out_as_on_the_cpu(use_profile, profile):
    use_profile(profile)
    x = random_array(20, 24)
    x[1, 3], x[2, 0], x[3, 23], x[4, 5] = np.inf, -np.inf, np.nan, np.finfo(np.float32).min
    assert_matches_cpu(product_model(20, np.clip(random_array(24, 12), -0.9, 0.9)), {"x": x})


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize(
    "tile", [TILES[3][1], WgmmaTile(128, 32, 64, 1, 1), WgmmaTile(64, 32, 64, 1, 1, True)], ids=repr
)
def test_reduced_precision_is_one_rounded_product(use_tile, precision, tile):
    use_tile("tensor", tile)
    model = parse_model(
        "g (float[40,200] x) => (float[40,36] y) { a = MatMul(x, v)  b = Relu(a)  y = MatMul(b, w) }",
        {"v": random_array(200, 456), "w": random_array(456, 36)},
    )
    feeds = {"x": random_array(40, 200)}
    error = relative_error(run_on_device(model, feeds, precision=precision), cpu_session(model).run(None, feeds)[0])
    assert 1e-5 < error < 2**-11 * 2**0.5  # two products in a row, on operands of 11 bits


@pytest.mark.oclgrind
@pytest.mark.parametrize("profile", PROFILES)
def test_products_of_one_input_share_a_launch(use_profile, profile):
    use_profile(profile)
    model = parse_model(
        """g (float[5,24] x) => (float[5,32] q, float[16,5] k, float[5,48] v) {
            a = MatMul(x, wq)  q = Tanh(a)  b = MatMul(x, wk)  k = Transpose(b)  v = MatMul(x, wv) }""",
        {"wq": random_array(24, 32), "wk": random_array(24, 16), "wv": random_array(24, 48)},
    )
    assert assert_matches_cpu(model, {"x": random_array(5, 24)}).dispatches == 1


@pytest.mark.parametrize(("ending", "dispatches"), [("Identity", 1), ("Transpose", 2)])
def test_a_small_product_also_does_the_norm_that_follows_its_rows(use_tile, ending, dispatches):
    use_tile("tensor", MmaTile(16, 16, 16, 1, 1, 16, 16, 4))
    model = parse_model(
        f"""g (float[N,40] x, float[N,40] r) => (float[N,40] y) {{
            a = MatMul(x, w)  b = Add(a, r)  c = {ending}(b)  y = LayerNormalization(c, gain) }}""",
        {"w": random_array(40, 40), "gain": random_array(40)},
    )
    for rows in (40, 3, 600) if ending == "Identity" else (40,):
        feeds = {"x": random_array(rows, 40), "r": random_array(rows, 40, seed=1)}
        assert assert_matches_cpu(model, feeds).dispatches == dispatches + (rows > 512)


FED = WgmmaTile(64, 32, 32, 1, 1, copies_weights=True, has_producers=True)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-15, 1, 1e15])
def test_weights_prepacked_as_fragments_are_as_accurate_as_float32(use_tile, scale):
    use_tile("tensor", FED)
    weights = random_array(4096, 24) * np.float32(scale)
    x = random_array(16, 4096) * np.float32(scale)
    x[8:] *= np.float32(10) ** np.random.default_rng(0).uniform(-6, 0, (8, 4096)).astype(np.float32)
    result = run_on_device(product_model(16, weights), {"x": x})
    assert relative_error(result, x.astype(np.float64) @ weights.astype(np.float64)) < 2e-6


@pytest.mark.slow
def test_weights_prepacked_as_fragments_keep_what_is_not_finite(use_tile):
    use_tile("tensor", FED)
    weights, x = random_array(40, 12), np.clip(random_array(20, 40), -0.9, 0.9)
    weights[3, 1], weights[0, 2], weights[39, 3] = np.inf, -np.inf, np.finfo(np.float32).min
    weights[5, 4] = np.uint32(0x7FFFFFFF).view(np.float32)
    assert_matches_cpu(product_model(20, weights), {"x": x})


@pytest.mark.slow
@pytest.mark.parametrize("tile", [FED, WgmmaTile(192, 48, 64, 1, 1, True, True), TILES[-1][1]], ids=repr)
def test_dense_patches_are_copied_with_their_padding_at_any_size(use_tile, tile):
    use_tile("tensor", tile)
    model = parse_model(
        """g (float[N,H,W,40] x) => (float[N,20,A,B] y) {
            t = Transpose<perm=[0,3,1,2]>(x)  r = LeakyRelu(t)  y = Conv<pads=[2,1,0,1], strides=[2,1]>(r, w) }""",
        {"w": random_array(20, 40, 3, 3) / 16},
    )
    assert_matches_cpu(model, [{"x": random_array(*sizes, 40)} for sizes in [(2, 9, 11), (1, 3, 2)]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("depth", "tile"),
    [
        (204, WgmmaTile(128, 48, 128, 1, 1, True, has_producers=True)),
        pytest.param(2056, WgmmaTile(128, 32, 64, 1, 1, True, has_producers=True), marks=RELEASE),
        pytest.param(4104, WgmmaTile(192, 32, 128, 2, 1, True, has_producers=True), marks=RELEASE),
    ],
    ids=repr,
)
def test_halves_are_multiplied_where_they_were_copied_to(use_tile, depth, tile):
    use_tile("tensor", tile)
    weights = random_array(depth, 40, dtype=np.float16) / 16
    session = device_session(
        parse_model(f"g (float16[M,{depth}] x) => (float16[M,40] y) {{ y = MatMul(x, w) }}", {"w": weights})
    )
    for rows in (200, 3):
        x = random_array(rows, depth, dtype=np.float16)
        assert relative_error(session.run(None, {"x": x})[0], x.astype(np.float64) @ weights) < 2**-11


@pytest.mark.slow
def test_the_variants_of_a_changing_size_share_one_packing_of_their_weights(use_profile, device):
    if not use_profile("tensor", info=replace(device.info, compute_units=132)).has_instruction("wgmma"):
        pytest.skip("these tensor cores have no warp groups")
    gc.collect()
    weights, before = random_array(512, 256) / 16, opencl.device_bytes()
    model, feeds = product_model("N", weights), {"x": random_array(3, 512)}
    session = device_session(model)
    assert relative_error(session.run(None, feeds)[0], feeds["x"] @ weights) < 2e-6
    assert 2 * weights.nbytes <= opencl.device_bytes() - before < 2.5 * weights.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("depth", [3, 16, 128])
@pytest.mark.parametrize("tile", [TILES[3][1], TILES[6][1], FED], ids=repr)
def test_short_sums_that_cancel_are_as_close_as_in_plain_float32(use_tile, tile, depth):
    use_tile("tensor", tile)
    weights, x = random_array(depth, 48), random_array(64, depth)
    error = run_on_device(product_model(64, weights), {"x": x}) - x.astype(np.float64) @ weights
    # One rounding of each term and one of each partial sum would be allowed twice as much at a depth of 3.
    assert np.sqrt(np.mean(error**2 / (np.abs(x) @ np.abs(weights)) ** 2)) < 1.5 * 2.0**-24


def test_tiles_that_run_in_bands_cover_every_result(use_tile, monkeypatch):
    use_tile("tensor", MmaTile(16, 16, 16, 2, 1, 16, 16, 2))
    monkeypatch.setattr(tensor_core_tile, "_CACHED_WEIGHT_BYTES", 0)
    assert_matches_cpu(product_model(170, random_array(72, 40) / 8), {"x": random_array(170, 72)})


@pytest.mark.slow
@pytest.mark.parametrize("channels", [22, 24])
@pytest.mark.parametrize("tile", [TILES[4][1], TILES[7][1]], ids=repr)
def test_tensor_tiles_store_results_that_lie_column_after_column(use_tile, monkeypatch, tile, channels):
    use_tile("tensor", tile)
    seen, kernels = [], type(tile).kernels
    monkeypatch.setattr(type(tile), "kernels", lambda *given: seen.append(given[1].stores_by_column) or kernels(*given))
    model = parse_model(
        f"g (float[2,80,9,7] x) => (float[2,{channels},9,7] y) {{ y = Conv(x, w, b) }}",
        {"w": random_array(channels, 80, 1, 1) / 8, "b": random_array(channels)},
    )
    assert_matches_cpu(model, {"x": random_array(2, 80, 9, 7)})
    assert seen == [True]
