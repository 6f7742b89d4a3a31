"""The portable back end's tiles. An instruction that this device lacks is emulated."""

from dataclasses import replace

import numpy as np
import pytest

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.common.compare import distance
from onnxruntime_ep_opencl.kernels_cl.backends.portable.backend import BACKEND
from onnxruntime_ep_opencl.kernels_cl.backends.portable.direct import DirectTile
from onnxruntime_ep_opencl.kernels_cl.backends.portable.matmul import _NARROW, _SHAPES, PortableTile
from onnxruntime_ep_opencl.kernels_cl.backends.portable.matrix import MatrixTile, matrix_tiles
from onnxruntime_ep_opencl.kernels_cl.backends.portable.tile import run_length
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.dispatch import matmul
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Problem
from onnxruntime_ep_opencl.kernels_cl.target import instructions
from onnxruntime_ep_opencl.kernels_cl.target.device_info import DeviceInfo
from onnxruntime_ep_opencl.kernels_cl.target.profiles import profile_for
from scripts.vendors.targets import TARGETS
from support import emulated_instructions as emulated
from support.helpers import assert_matches_cpu, cpu_session, device_session, parse_model, random_array, relative_error

SLICED = PortableTile(32, 32, 32, 1, 4, 4, sliced_k=4)
DIRECT = DirectTile(32, 64, 4, 1, 4, 8)
BROADCASTING = DirectTile(32, 64, 8, 1, 8, 4, broadcasts=True)
DOT = DirectTile(32, 32, 16, 1, 4, 4, "int")
HALVES = [replace(tile, halves=True) for tile in (SLICED, _NARROW[0])]
HALVES += [replace(tile, multiplied_as="half") for tile in (DIRECT, BROADCASTING)]
MATRIX_INSTRUCTIONS = [getattr(instructions, name) for name in ("DPAS8", "DPAS16", "WMMA_RDNA3", "WMMA_RDNA4", "MFMA")]
GPU = DeviceInfo("GPU", "Intel(R) Corporation", False, 96, 512, 65536, 2**31, 2**33)
LARGE = Problem(1, 4096, 4096, 4096, "fp32")


@pytest.fixture
def use_tile(use_profile, device, monkeypatch):
    def use(tile, **changes):
        if ("half" in tile.variant or tile.variant == "matrix") and "cl_khr_fp16" not in device.info.extensions:
            pytest.skip("this device has no float16 arithmetic")
        if (
            tile.group_size > device.info.max_group_size
            or 4 * getattr(tile, "local_floats", 0) > device.info.local_bytes
        ):
            pytest.skip("this tile is too large for the device")
        dot = instructions.integer_dot_of(device.info) or emulated.INTEGER_DOT
        use_profile(
            "gpu",
            **{"sub_groups": emulated.sub_groups(16), "integer_dot": dot, "longest_launch_seconds": None} | changes,
        )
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
    [PortableTile(64, 48, 32, 1, 8, 12, sliced_k=4, puts=range(4, 8)), DIRECT, replace(BROADCASTING, split_k=2)],
    ids=repr,
)
@pytest.mark.parametrize("registers", [128, 255])
@pytest.mark.slow
def test_a_tile_handles_ragged_edges_groups_and_an_epilogue(use_tile, tile, registers):
    use_tile(tile, registers=registers)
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


@pytest.mark.parametrize("tile", [PortableTile(32, 32, 16, 1, 4, 4), DIRECT], ids=repr)
def test_one_long_sum_is_as_accurate_as_float32(use_tile, tile):
    use_tile(tile)
    assert relative_error(*multiplier(64, 4096, 32)(random_array(64, 4096), random_array(4096, 32))) < 2e-6


@pytest.mark.parametrize("tile", HALVES, ids=repr)
@pytest.mark.parametrize("flushes", [False, True])
def test_halves_give_way_to_float32_outside_their_range(use_tile, device, monkeypatch, tile, flushes):
    use_tile(tile, info=replace(device.info, has_ieee_half=not flushes))
    if flushes:
        build = KernelBuilder.build
        monkeypatch.setattr(KernelBuilder, "build", lambda *a, **k: emulated.flushing_halves(build(*a, **k)))
    multiply = multiplier(40, 4100, 36, precision="fp16")
    x, w = random_array(40, 4100), random_array(4100, 36)
    assert 1e-4 < relative_error(*multiply(x, w)) < 1e-3
    assert relative_error(*multiply(abs(x) * 30, abs(w) * 30)) < 1e-3  # only the totals pass 65504
    for scale in 10.0 ** np.arange(-8, 9):
        assert relative_error(*multiply(x * np.float32(scale), w * np.float32(scale))) < 1e-3, scale
    for scale in np.float32([1e-4, 1e4] if flushes else []):  # the totals are large, but one operand is lost
        assert relative_error(*multiply(x * scale, w / scale)) < 1e-3, scale

    x[1, 3], x[2, 0], x[35, 4099] = np.inf, -np.inf, np.nan
    result, expected = multiply(x, w)
    assert distance(result.astype(np.float64), expected) < 1e-3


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
    assert matmul._choose(LARGE._replace(arithmetic="fp16"), capable, may_split=True).variant.endswith("half")
    for arithmetic, profile in [("fp32", capable), ("tf32", capable), ("exact", capable), ("fp16", profile_for(GPU))]:
        assert not any(
            "half" in tile.variant for tile in BACKEND.matmul_tiles(LARGE._replace(arithmetic=arithmetic), profile)
        )


@pytest.mark.parametrize("name", TARGETS)
def test_every_tile_keeps_its_runs_short_enough(name):
    profile = profile_for(TARGETS[name].info)
    for arithmetic, multiplied_as, suffix in [
        ("exact", "float", ("local", "direct", "cast")),
        ("fp16", "half", "half"),
    ]:
        tiles = [
            t
            for t in BACKEND.matmul_tiles(LARGE._replace(arithmetic=arithmetic), profile)
            if t.variant.endswith(suffix)
        ]
        runs = {tile.flush_every(arithmetic, multiplied_as) * tile.K // getattr(tile, "sliced_k", 1) for tile in tiles}
        assert runs == {run_length(arithmetic, multiplied_as)}


@pytest.mark.slow
@pytest.mark.parametrize("tile", _SHAPES, ids=repr)
def test_every_listed_tile_multiplies_correctly(use_tile, tile):
    use_tile(tile)
    assert relative_error(*multiplier(130, 200, 132)(random_array(130, 200), random_array(200, 132))) < 2e-6


@pytest.mark.slow
@pytest.mark.oclgrind
@pytest.mark.parametrize("tile", [*_NARROW, DirectTile(128, 4, 4, 1, 2, 4), DirectTile(128, 8, 4, 1, 4, 4)], ids=repr)
@pytest.mark.parametrize("groups", [1, 2])
def test_a_narrow_tile_convolves(use_tile, tile, groups):
    use_tile(replace(tile, split_k=groups))
    model = parse_model(
        f"g (float[2,12,9,9] x) => (float[2,C,9,9] y) {{ y = Conv<group={groups}, pads=[1,1,1,1]>(x, w) }}",
        {"w": random_array(groups * (tile.N - 2 + groups), 12 // groups, 3, 3) / 8},
    )
    assert_matches_cpu(model, {"x": random_array(2, 12, 9, 9)})


@pytest.mark.parametrize("name", ["gfx1100", "mali"])
def test_few_columns_get_a_narrow_tile(name):
    assert matmul._choose(Problem(1, 1 << 18, 3, 576, "fp32"), profile_for(TARGETS[name].info), True).N == 4


@pytest.mark.parametrize(
    ("name", "special"),
    [
        ("tgllp", {"broadcast", "direct dot"}),
        ("bmg", {"broadcast", "direct dot", "matrix"}),
        ("gfx90c", {"broadcast"}),
        ("gfx1100", {"broadcast", "direct dot", "matrix"}),
        ("mali", {"direct dot"}),
    ],
)
def test_a_device_is_offered_the_variants_that_it_has_instructions_for(name, special):
    profile = profile_for(TARGETS[name].info)
    problems = [LARGE._replace(arithmetic=arithmetic) for arithmetic in ("fp32", "fp16", "exact")]
    offered = {tile.variant for problem in problems for tile in BACKEND.matmul_tiles(problem, profile)}
    assert offered & {"broadcast", "direct dot", "matrix"} == special


@pytest.mark.oclgrind
@pytest.mark.parametrize("tile", [DIRECT, DOT], ids=repr)
def test_a_convolution_of_changing_size_finds_its_rows(use_tile, tile):
    use_tile(tile)
    model = parse_model(
        """g (uint8[N,8,H,W] x) => (int32[N,12,P,Q] y) {
            a = QLinearConv<pads=[1,1,1,1]>(x, s, p, v, s, q, t, p)
            y = ConvInteger<pads=[2,0,1,1], strides=[2,1], dilations=[1,2]>(a, w, p) }""",
        {"v": random_bytes(np.int8, 16, 8, 3, 3) // 2, "w": random_bytes(np.uint8, 12, 16, 3, 2)}
        | {"s": np.float32(1), "t": np.float32(2048), "p": np.uint8(131), "q": np.int8(0)},
    )
    assert_matches_cpu(model, [{"x": random_bytes(np.uint8, *shape)} for shape in [(2, 8, 7, 5), (3, 8, 4, 9)]])


def random_bytes(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


@pytest.mark.parametrize(
    ("left", "right", "depth"), [("uint8", "int8", 48), ("int8", "int8", 301), ("uint8", "uint8", 300)]
)
def test_integer_dot_products_are_exact_with_any_zero_points(use_tile, monkeypatch, left, right, depth):
    use_tile(replace(DOT, split_k=2))
    sources, build = [], KernelBuilder.build
    monkeypatch.setattr(KernelBuilder, "build", lambda *a, **k: sources.append(build(*a, **k)) or sources[-1])
    w, q = random_bytes(right, depth, 37), random_bytes(right, 37)
    model = parse_model(
        f"g ({left}[35,{depth}] x, {left} p) => (int32[35,37] y) {{ y = MatMulInteger(x, w, p, q) }}", {"w": w, "q": q}
    )
    session, x = device_session(model), random_bytes(left, 35, depth)
    for p in np.array([0, 127, 128, 255]).astype(left):
        (result,) = session.run(None, {"x": x, "p": np.array(p)})
        np.testing.assert_array_equal(result, (x.astype(int) - int(p)) @ (w.astype(int) - q))
    assert any("dot_bytes" in kernel.code for kernel in sources)


@pytest.mark.parametrize("instruction", MATRIX_INSTRUCTIONS, ids=lambda instruction: instruction.name)
@pytest.mark.parametrize("place", [2, *(pytest.param(place, marks=pytest.mark.slow) for place in (0, 1, 3))])
def test_a_matrix_instruction_is_fed_as_its_specification_says(use_tile, instruction, place):
    offered = {"matrix_instructions": (emulated.matrix_instruction(instruction),)}
    tile = list(matrix_tiles("fp16", replace(profile_for(GPU), **offered)))[place]
    assert isinstance(tile, MatrixTile)
    use_tile(replace(tile, split_k=2), **offered)
    x, w = (random_array(*shape).astype(np.float16).astype(np.float32) for shape in [(70, 100), (100, 67)])
    assert relative_error(*multiplier(70, 100, 67, precision="fp16")(x, w)) < 1e-6


def test_a_compiler_that_avoids_addresses_gets_the_same_answers(use_profile, device):
    use_profile("mali", avoids_addresses=True, info=replace(device.info, has_fma=False, rounds_division=False))
    model = parse_model(
        """g (float16[N,8,9,9] x, float[N] a, float[N] b) => (float16[N,8,9,9] y, float[N] q) {
            d = Conv<group=8, pads=[2,2,2,2]>(x, v)  y = Conv(d, w)  q = Div(a, b) }""",
        {"v": random_array(8, 1, 5, 5, dtype=np.float16) / 5, "w": random_array(8, 8, 1, 1, dtype=np.float16) / 3},
    )
    feeds = {"x": random_array(50, 8, 9, 9, dtype=np.float16), "a": random_array(50), "b": random_array(50, seed=1)}
    (y, q), (expected, _) = device_session(model).run(None, feeds), cpu_session(model).run(None, feeds)
    assert relative_error(y, expected) < 1e-3
    np.testing.assert_array_equal(q, feeds["a"] / feeds["b"])


@pytest.mark.parametrize(("multiplied_as", "tolerance"), [("float", 2e-6), ("half", 1e-3)])
def test_the_device_s_own_sub_groups_broadcast(use_tile, own_sub_groups, multiplied_as, tolerance):
    width = own_sub_groups.size
    use_tile(DirectTile(16, 4 * width, width // 2, 1, 8, 4, multiplied_as, broadcasts=True), sub_groups=own_sub_groups)
    multiply = multiplier(45, 203, 150, precision="fp16" if multiplied_as == "half" else "fp32")
    assert relative_error(*multiply(random_array(45, 203), random_array(203, 150))) < tolerance


def test_mesa_s_cpu_driver_gets_the_kernels_of_a_gpu():
    llvmpipe = replace(GPU, vendor="Mesa", is_cpu=True, is_mesa=True)
    assert [profile_for(replace(llvmpipe, is_mesa=each)).name for each in (True, False)] == ["gpu", "cpu"]


@pytest.mark.parametrize(("precision", "pixels"), [("fp32", None), ("fp16", None), ("fp32", 1000)])
def test_weights_are_read_as_an_image_if_they_fit_one(use_tile, device, monkeypatch, precision, pixels):
    if not device.info.image_pixels:
        pytest.skip("this device has no images")
    use_tile(replace(DIRECT, reads_image=True), image_pixels=pixels or device.info.image_pixels)
    kernels, build = [], KernelBuilder.build
    monkeypatch.setattr(KernelBuilder, "build", lambda *a, **k: kernels.append(build(*a, **k)) or kernels[-1])
    weights = {"w": random_array(72, 15, 3, 3, dtype=np.float16).astype(np.float32) / 8, "b": random_array(72)}
    model = parse_model("g (float[N,15,9,9] x) => (float[N,72,9,9] y) { y = Conv<pads=[1,1,1,1]>(x, w, b) }", weights)
    assert_matches_cpu(model, [{"x": random_array(batch, 15, 9, 9)} for batch in (2, 3)], precision=precision)
    assert any("read_imagef" in kernel.code for kernel in kernels) == (pixels is None)
