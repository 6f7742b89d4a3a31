"""Convolution, pooling and resizing."""

import itertools

import numpy as np
import pytest

from support.helpers import assert_matches_cpu, device_session, parse_model, random_array
from support.one_node import Weight
from support.operator_cases import case, comparing_with_cpu, floats, ints

LINE, IMAGE, VOLUME = random_array(2, 4, 19), random_array(2, 4, 7, 10), random_array(1, 4, 4, 5, 6)
SAME = ["SAME_UPPER", "SAME_LOWER", "VALID"]


def weights(*shape):
    return Weight(random_array(*shape))


test_convolution = comparing_with_cpu(
    case("Conv", LINE, weights(6, 2, 3), weights(6), group=2, dilations=[5], pads=[7, 2], dynamic=True),
    case("Conv", IMAGE, weights(8, 1, 3, 3), group=4, strides=[2, 1], pads=[1, 1, 1, 1]),
    case("Conv", VOLUME, random_array(5, 4, 2, 3, 2), strides=[1, 2, 3], pads=[1, 0, 1, 0, 2, 1]),
    case("Conv", IMAGE.astype(np.float16), Weight(random_array(3, 4, 2, 2, dtype=np.float16)), rtol=2e-3, atol=2e-3),
    *(case("Conv", IMAGE, weights(3, 4, 2, 3), strides=[2, 3], auto_pad=mode, dynamic=True) for mode in SAME),
    case("ConvTranspose", LINE, weights(4, 8, 16), weights(8), strides=[8], pads=[4, 4], dynamic=True, quick=True),
    case("ConvTranspose", LINE, weights(4, 1, 3), group=4, strides=[2], pads=[1, 1], output_padding=[1], quick=True),
    case("ConvTranspose", LINE, weights(4, 3, 2), weights(12), group=4, strides=[5], pads=[7, 0]),
    case("ConvTranspose", IMAGE, weights(4, 3, 3, 2), weights(6), group=2, strides=[2, 3], dilations=[2, 3]),
    case("ConvTranspose", IMAGE, random_array(4, 3, 3, 2), strides=[2, 3], dilations=[3, 2], pads=[3, 0, 1, 2]),
    case("ConvTranspose", VOLUME, weights(4, 2, 3, 2, 1), strides=[1, 2, 2], output_padding=[0, 1, 1]),
    *(case("ConvTranspose", IMAGE, weights(4, 2, 3, 4), strides=[2, 3], auto_pad=mode, dynamic=True) for mode in SAME),
    *(case("ConvTranspose", IMAGE, weights(4, 2, 3, 3), strides=[2, 2], output_shape=s) for s in ([14, 18], [16, 22])),
    case("Conv", random_array(1, 16, 9, 8), weights(16, 1, 9, 9), group=16, pads=[4] * 4, quick=True),
    case("Conv", random_array(2, 4, 70), weights(8, 1, 31), group=4, pads=[30, 0], strides=[2], dynamic=True),
    case("MaxPool", random_array(1, 16, 9, 20), kernel_shape=[13, 13], pads=[6] * 4, outputs=2, quick=True),
    case("LpPool", random_array(2, 3, 30, 31), kernel_shape=[9, 12], strides=[1, 2], dilations=[2, 1], p=3),
    case(
        "AveragePool", random_array(1, 4, 20, 21), kernel_shape=[11, 11], pads=[5, 2, 0, 3], ceil_mode=1, dynamic=True
    ),
    case("Col2Im", random_array(2, 144, 20), ints(12, 18), ints(9, 8), dilations=[1, 2], pads=[1, 0, 0, 0]),
    case("Col2Im", random_array(2, 12, 12), ints(6, 7), ints(2, 3), strides=[2, 2], pads=[0, 1, 0, 1]),
    case(
        "DeformConv",
        IMAGE,
        weights(6, 2, 2, 2),
        random_array(2, 16, 6, 9),
        weights(6),
        random_array(2, 8, 6, 9),
        group=2,
        offset_group=2,
        version=22,
    ),
)

RAGGED = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 2, 1], "version": 22}
test_pooling = comparing_with_cpu(
    case("MaxPool", IMAGE.round(), outputs=2, storage_order=1, ceil_mode=1, quick=True, **RAGGED),
    case("MaxPool", VOLUME.round(), outputs=2, kernel_shape=[2, 2, 3], dilations=[2, 1, 2]),
    case("MaxPool", (IMAGE * 40).astype(np.int8), **RAGGED),
    case("MaxPool", random_array(1, 2, 20, 20), kernel_shape=[13, 13], pads=[6] * 4),
    *(
        case("AveragePool", IMAGE, ceil_mode=ceil, count_include_pad=pad, dynamic=True, quick=ceil and pad, **RAGGED)
        for ceil, pad in itertools.product((0, 1), repeat=2)
    ),
    *(case("AveragePool", LINE, kernel_shape=[3], dilations=[2], pads=[2, 1], count_include_pad=n) for n in (0, 1)),
    *(case("AveragePool", IMAGE, kernel_shape=[2, 3], strides=[2, 2], auto_pad=mode) for mode in SAME),
    *(
        case(f"{kind}Pool", IMAGE[:, :, :1], kernel_shape=[2, 2], strides=[2, 2], dynamic=True)
        for kind in ("Max", "Average")
    ),
    case("AveragePool", IMAGE[:, :, :2], kernel_shape=[3, 2], strides=[3, 2], count_include_pad=1),
    case("LpPool", IMAGE, p=3, **RAGGED),
    case("GlobalLpPool", IMAGE),
    case("GlobalMaxPool", VOLUME),
)

TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
SCALES, SIZES = Weight(floats(1, 1, 0.6, 2.5)), Weight(ints(2, 4, 14, 3))


def resize(*inputs, transform="half_pixel", **arguments):
    return case("Resize", *inputs, coordinate_transformation_mode=transform, **arguments)


test_resizing = comparing_with_cpu(
    *(resize(IMAGE, None, SCALES, transform=t, nearest_mode=r) for t, r in itertools.product(TRANSFORMS, ROUNDINGS)),
    *(
        resize(IMAGE, None, SCALES, transform=t, mode=m, antialias=a, atol=1e-4)
        for t, m, a in itertools.product(TRANSFORMS, ("linear", "cubic"), (0, 1))
    ),
    resize(IMAGE, None, None, SIZES, mode="linear", dynamic=True, quick=True),
    resize(IMAGE, None, None, ints(2, 4, 1, 1), mode="cubic", transform="pytorch_half_pixel", exclude_outside=1),
    resize(IMAGE, None, None, ints(5, 20), axes=[2, 3], keep_aspect_ratio_policy="not_larger", mode="linear"),
    resize(
        IMAGE,
        floats(0, 0, -0.2, 0.1, 1, 1, 0.9, 1.3),
        None,
        SIZES,
        transform="tf_crop_and_resize",
        mode="linear",
        extrapolation_value=9.0,
    ),
    resize(LINE, None, Weight(floats(1, 1, 300)), mode="linear", dynamic=True),
    resize(VOLUME, None, floats(1, 1, 2, 1.5, 0.5), mode="linear", transform="align_corners"),
    resize((IMAGE * 9).astype(np.int32), None, Weight(floats(1, 1, 3, 2))),
    *(case("Resize", IMAGE, SCALES, mode=mode, version=10) for mode in ("nearest", "linear")),
    case("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5], version=7),
    case("Upsample", IMAGE, Weight(floats(1, 1, 2, 3)), mode="linear", version=9),
)


@pytest.mark.slow
@pytest.mark.parametrize(("transform", "rounding"), list(itertools.product(TRANSFORMS, ROUNDINGS)))
def test_nearest_picks_the_same_element_between_any_two_sizes(transform, rounding):
    model = parse_model(f"""g (float[N] x, int64[1] size) => (float[M] y) {{
        y = Resize<coordinate_transformation_mode="{transform}", nearest_mode="{rounding}">(x, , , size) }}""")
    pairs = itertools.product([*range(1, 24), 100, 333], repeat=2)
    assert_matches_cpu(model, [{"x": np.arange(old, dtype=np.float32), "size": ints(new)} for old, new in pairs])


GRID = random_array(2, 5, 6, 2)
REGIONS = floats(0, 0, 9, 6, 1.5, 2, 3, 2.5, -3, -2, 14, 9, 4, 4, 4, 4).reshape(4, 4)
test_sampling = comparing_with_cpu(
    *(
        case(
            "GridSample",
            IMAGE,
            GRID,
            mode=mode,
            padding_mode=padding,
            align_corners=corners,
            atol=1e-4,
            quick=(mode, padding, corners) == ("linear", "zeros", 0),
        )
        for mode, padding, corners in itertools.product(
            ("linear", "nearest", "cubic"), ("zeros", "border", "reflection"), (0, 1)
        )
    ),
    case("GridSample", VOLUME, random_array(1, 2, 3, 4, 3), padding_mode="reflection"),
    case("GridSample", IMAGE, GRID, mode="bilinear", version=16),
    case("MaxRoiPool", IMAGE, np.insert(REGIONS, 0, [0, 1, 1, 0], axis=1), pooled_shape=[2, 3], spatial_scale=0.9),
    case("AffineGrid", random_array(2, 2, 3), ints(2, 3, 4, 5)),
    *(
        case(
            "RoiAlign",
            IMAGE,
            REGIONS,
            ints(0, 1, 1, 0),
            output_height=2,
            output_width=3,
            mode=mode,
            sampling_ratio=ratio,
            version=version,
        )
        for mode, ratio, version in itertools.product(("avg", "max"), (0, 2), (10, 16))
    ),
)


@pytest.mark.parametrize("name", ["uint8", "int8"])
def test_bytes_are_interpolated(name):
    text = f'g ({name}[1,2,H,W] x, float[4] scales) => ({name}[1,2,?,?] y) {{ y = Resize<mode="linear">(x, , scales) }}'
    x = np.random.default_rng(0).integers(0, 256, (1, 2, 5, 7)).astype(name)
    assert_matches_cpu(parse_model(text), {"x": x, "scales": np.float32([1, 1, 2, 4])})
    level = {"x": np.full_like(x, 101), "scales": np.float32([1, 1, 3.3, 1.7])}
    assert (device_session(parse_model(text)).run(None, level)[0] == 101).all()
