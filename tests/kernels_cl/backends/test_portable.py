"""The portable step's tiles, and its sub-group and native-half variations."""

import os
from dataclasses import replace

import numpy as np
import pytest

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.kernels_cl.backends.portable.matmul import _SHAPES, PortableTile, portable_tiles
from onnxruntime_ep_opencl.kernels_cl.dispatch import matmul
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import EXACT_RUN, Problem
from onnxruntime_ep_opencl.kernels_cl.target.device_info import DeviceInfo
from onnxruntime_ep_opencl.kernels_cl.target.profiles import profile_for
from support.helpers import assert_matches_cpu, cpu_session, device_session, parse_model, random_array, relative_error

BROADCASTING = PortableTile(64, 32, 16, 1, 4, 8, broadcasts=True)
SLICED = PortableTile(32, 32, 32, 1, 4, 4, sliced_k=4)
SUB_GROUP_EXTENSIONS = frozenset({"cl_intel_subgroups", "cl_intel_required_subgroup_size"})
GPU = DeviceInfo("GPU", "Intel(R) Corporation", False, 96, 512, 65536, 2**31, 2**33)
LARGE = Problem(1, 4096, 4096, 4096, "fp32")


@pytest.fixture
def use_tile(use_profile, device, monkeypatch):
    def use(tile):
        if tile.halves and "cl_khr_fp16" not in device.info.extensions:
            pytest.skip("this device has no float16 arithmetic")
        if tile.broadcasts and not device.info.extensions >= SUB_GROUP_EXTENSIONS:
            pytest.skip("this device has no sub-groups of a fixed size")
        if tile.broadcasts and os.environ.get("CL_CONFIG_USE_VECTORIZER") == "False":
            pytest.skip("Intel's CPU runtime makes sub-groups with its vectoriser")
        if tile.group_size > device.info.max_group_size or 4 * tile.local_floats > device.info.local_bytes:
            pytest.skip("this tile is too large for the device")
        use_profile("gpu")
        monkeypatch.setattr(matmul, "_choose", lambda *_, **__: tile)

    return use


def multiplier(rows, depth, columns, **options):
    """A function that multiplies two matrices on the device, and returns the float64 product too."""
    text = (
        f"g (float[{rows},{depth}] x, float[{depth},{columns}] w) => (float[{rows},{columns}] y) {{ y = MatMul(x, w) }}"
    )
    session = device_session(parse_model(text), **options)

    def multiply(x, w):
        with opencl.trace() as counters:
            (result,) = session.run(None, {"x": x, "w": w})
        assert counters.dispatches > 0
        return result, x.astype(np.float64) @ w.astype(np.float64)

    return multiply


@pytest.mark.parametrize(
    "tile",
    [PortableTile(64, 48, 32, 1, 8, 12, sliced_k=4, puts=range(4, 8)), BROADCASTING, replace(BROADCASTING, split_k=2)],
    ids=repr,
)
def test_a_tile_handles_ragged_edges_groups_and_an_epilogue(use_tile, tile):
    use_tile(tile)
    model = parse_model(
        """g (float[2,30,9,9] x) => (float[2,70,9,9] y) {
            c = Conv<group=2, pads=[1,1,1,1]>(x, w, b)  y = Relu(c) }""",
        {"w": random_array(70, 15, 3, 3) / 8, "b": random_array(70)},
    )
    assert_matches_cpu(model, {"x": random_array(2, 30, 9, 9)})


@pytest.mark.oclgrind
@pytest.mark.parametrize("puts", [range(0), range(4, 8)])
def test_the_depth_may_leave_a_split_with_one_step_or_none(use_tile, puts):
    use_tile(replace(SLICED, split_k=4, puts=puts))
    assert relative_error(*multiplier(32, 160, 32)(random_array(32, 160), random_array(160, 32))) < 2e-6


@pytest.mark.parametrize("tile", [PortableTile(32, 32, 16, 1, 4, 4), BROADCASTING], ids=repr)
def test_one_long_sum_is_as_accurate_as_float32(use_tile, tile):
    use_tile(tile)
    assert relative_error(*multiplier(64, 4096, 32)(random_array(64, 4096), random_array(4096, 32))) < 2e-6


@pytest.mark.parametrize("tile", [SLICED, BROADCASTING], ids=repr)
def test_halves_give_way_to_float32_outside_their_range(use_tile, tile):
    use_tile(replace(tile, halves=True))
    multiply = multiplier(40, 4100, 36, precision="fp16")
    x, w = random_array(40, 4100), random_array(4100, 36)
    assert 1e-4 < relative_error(*multiply(x, w)) < 1e-3
    assert relative_error(*multiply(abs(x) * 30, abs(w) * 30)) < 1e-3  # only the totals pass 65504
    for scale in 10.0 ** np.arange(-8, 9):
        assert relative_error(*multiply(x * np.float32(scale), w * np.float32(scale))) < 1e-3, scale

    x[1, 3], x[2, 0], x[35, 4099] = np.inf, -np.inf, np.nan
    np.testing.assert_allclose(*multiply(x, w), rtol=1e-3, atol=1e-2)


def test_a_model_at_fp16_runs_on_halves_where_the_profile_allows_them(use_profile, device):
    if "cl_khr_fp16" not in device.info.extensions:
        pytest.skip("this device has no float16 arithmetic")
    model = parse_model(
        """g (float[2,32,12,12] x) => (float[2,64,12,12] y) {
            a = Conv<pads=[1,1,1,1]>(x, v)  b = Relu(a)  y = Conv<pads=[1,1,1,1]>(b, w) }""",
        {"v": random_array(64, 32, 3, 3) / 16, "w": random_array(64, 64, 3, 3) / 16},
    )
    feeds, errors = {"x": random_array(2, 32, 12, 12)}, []
    for halves in (False, True):
        use_profile("amd", halves=halves)
        (result,) = device_session(model, precision="fp16").run(None, feeds)
        errors.append(relative_error(result, cpu_session(model).run(None, feeds)[0]))
    assert errors[0] < errors[1] < 2**0.5 * 1e-3  # two products in a row


def test_halves_are_offered_only_at_fp16_on_a_device_that_has_them():
    capable = profile_for(replace(GPU, has_ieee_half=True))
    assert matmul._choose(LARGE._replace(arithmetic="fp16"), capable, may_split=True).halves
    for arithmetic, profile in [("fp32", capable), ("tf32", capable), ("exact", capable), ("fp16", profile_for(GPU))]:
        assert not any(tile.halves for tile in portable_tiles(LARGE._replace(arithmetic=arithmetic), profile))


@pytest.mark.parametrize("name", ["gpu", "amd", "intel", "mali", "adreno", "nvidia-portable"])
def test_every_tile_keeps_its_runs_short_enough(name):
    profile = profile_for(replace(GPU, has_ieee_half=True, extensions=SUB_GROUP_EXTENSIONS), name)
    for arithmetic, multiplied_as, run in [("exact", "float", EXACT_RUN), ("fp16", "half", 16)]:
        for tile in portable_tiles(LARGE._replace(arithmetic=arithmetic), profile):
            assert tile.flush_every(arithmetic, multiplied_as) * tile.K // tile.sliced_k == run


@pytest.mark.slow
@pytest.mark.parametrize("tile", _SHAPES, ids=repr)
def test_every_listed_tile_multiplies_correctly(use_tile, tile):
    use_tile(tile)
    assert relative_error(*multiplier(130, 200, 132)(random_array(130, 200), random_array(200, 132))) < 2e-6


def test_sub_groups_are_chosen_by_the_device_s_extensions():
    assert matmul._choose(LARGE, profile_for(replace(GPU, extensions=SUB_GROUP_EXTENSIONS)), may_split=True).broadcasts
    assert not any(tile.broadcasts for tile in portable_tiles(LARGE, profile_for(GPU)))
