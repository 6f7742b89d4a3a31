"""Operators that pick, place, order or count elements."""

import numpy as np
import pytest

from support.helpers import assert_matches_cpu, parse_model, random_array
from support.one_node import Weight, node_model
from support.operator_cases import case, comparing_with_cpu, floats, ints

X = random_array(3, 6, 40)
LONG = random_array(2, 40_000)
PLACES = np.random.default_rng(0).integers(-6, 6, (2, 9, 40))
COMBINATIONS = ["add", "mul", "max", "min"]

test_views = comparing_with_cpu(
    *(
        case("Pad", X, ints(0, 2, 5, 1, 3, -4), mode=mode, dynamic=True)
        for mode in ("constant", "edge", "reflect", "wrap")
    ),
    case("Pad", X, Weight(ints(4, 20)), None, Weight(ints(1)), mode="wrap"),
    case("Pad", X, pads=[0, 1, 2, 0, 1, 0], value=2.5, version=10),
    case("Pad", X[:, :0], ints(0, 1, 0, 0, 1, 0), np.float32(7)),
    case("Tile", X, ints(2, 1, 3), dynamic=True),
    case("Slice", X, ints(-1, 100), ints(-100, 2), ints(1, 2), ints(-2, -3), dynamic=True),
    case("DepthToSpace", random_array(2, 18, 3, 4), blocksize=3, mode="CRD", dynamic=True),
    case("SpaceToDepth", random_array(2, 3, 4, 6), blocksize=2, dynamic=True),
    case("Trilu", X, np.int64(-1), upper=0),
    case("EyeLike", X[0], k=2, dtype=7),
    case("OneHot", ints(0, -1, 7, 3, -9).reshape(5, 1), np.int64(5), floats(2, 3), axis=1),
    case("ReverseSequence", X, ints(6, 1, 3), batch_axis=0, time_axis=1),
    case("Range", np.float32(0.5), np.float32(-3), np.float32(-0.25)),
    case("Range", np.int64(2**40), np.int64(2**40 + 10), np.int64(3)),
)

test_gathering_and_scattering = comparing_with_cpu(
    case("GatherElements", X, PLACES, axis=1),
    case("GatherND", X, ints(1, -1, 5, 39, 0, 0).reshape(3, 1, 2), batch_dims=1),
    case("ScatterND", X, ints(2, -1, 0, 3).reshape(2, 2), random_array(2, 40), dynamic=True, quick=True),
    case("ScatterND", X > 0, ints(1).reshape(1, 1), X[:1] < 0),
    case("ScatterElements", X, np.argsort(X, axis=2)[:2, :, :7], random_array(2, 6, 7), axis=-1),
    *(
        case("ScatterElements", X, PLACES, random_array(2, 9, 40), axis=1, reduction=how, quick=how == "add")
        for how in COMBINATIONS
    ),
    *(
        case("ScatterND", PLACES, ints(1, 0, 1, -1).reshape(4, 1), np.tile(PLACES, (2, 1, 1)), reduction=how)
        for how in COMBINATIONS
    ),
)

test_scans = comparing_with_cpu(
    case("CumSum", random_array(3, 700), Weight(np.int64(1)), rtol=0, atol=0, quick=True),
    case("CumSum", PLACES, np.int32(-1), exclusive=1, reverse=1, dynamic=True),
    case("CumSum", (LONG * 9).astype(np.int32), np.int64(1), reverse=1),
    case("CumSum", LONG.T.copy(), np.int64(0), atol=1e-2),
    case("NonZero", X > 1, dynamic=True, quick=True),
    case("NonZero", LONG.round()),
    case("NonZero", floats(0, -0.0, np.nan, 2)),
    case("Compress", X, random_array(30) > 0, axis=-1),
    case("Compress", X, random_array(100) > 0),
)

BOXES = np.concatenate([random_array(2, 300, 2), np.abs(random_array(2, 300, 2, seed=1)) + 1], axis=2)
test_ordering = comparing_with_cpu(
    case("TopK", X.round(), ints(7), outputs=2, quick=True),
    case("TopK", PLACES, ints(9), outputs=2, axis=1, largest=0, dynamic=True),
    case("TopK", (LONG * 20).round(), Weight(ints(50)), outputs=2),
    case("TopK", LONG[:, :3001], ints(3001), outputs=2),
    case("TopK", X, k=3, axis=0, outputs=2, version=9),
    *(case("Unique", (X * 3).round() + 0.0, outputs=4, sorted=order) for order in (0, 1)),
    *(
        case(
            "NonMaxSuppression",
            BOXES,
            random_array(2, 3, 300),
            ints(most),
            floats(0.3),
            floats(-1),
            center_point_box=centred,
            quick=not centred,
        )
        for most, centred in ((20, 0), (2**62, 1))
    ),
)


@pytest.mark.slow
def test_non_zero_compiles_nothing_for_another_count():
    model, _ = node_model("NonZero", X, dynamic=True)
    feeds = [{"in0": X * (limit < X)} for limit in (0, 1, 9, 2)]
    assert assert_matches_cpu(model, feeds).compilations == 0


def test_a_backward_slice_to_the_greatest_integer_reaches_the_first_element():
    numbers = {"start": np.array([-2]), "end": np.array([2**63 - 1]), "axis": np.array([0]), "step": np.array([-1])}
    model = parse_model("g (float[N] x) => (float[?] y) { y = Slice(x, start, end, axis, step) }", numbers)
    assert_matches_cpu(model, {"x": random_array(5)})


def test_padding_to_a_multiple_of_a_window():
    text = """g (float[N] x) => (float[?] y) {
        size = Shape(x)  rest = Mod(size, window)  gap = Sub(window, rest)  after = Mod(gap, window)
        pads = Concat<axis=0>(zero, after)  y = Pad(x, pads) }"""
    model = parse_model(text, {"window": np.array([4]), "zero": np.array([0])})
    assert assert_matches_cpu(model, [{"x": random_array(length)} for length in (9, 8, 3)]).compilations == 0
