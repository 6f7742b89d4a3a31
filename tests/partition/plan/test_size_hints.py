"""A size hint may only choose between kernels that are all right for every size."""

import numpy as np
import pytest

from onnxruntime_ep_opencl.partition.ir.guards import ShapeGuards
from support.helpers import assert_matches_cpu, parse_model, random_array
from support.operator_cases import ints

TEXT = """g (float[N,3,H,W] image, float[R,L] rows, float[L,M] matrix, int64[R,K] places) =>
    (float[N,8,H,W] features, float[R,M] product, float[R,L] sums, float[R,1] best, int64[R,1] where,
     float[R,L] scattered, float[1,1] mean, float[R,8] attended) {
    convolved = Conv<pads=[1,1,1,1]>(image, w)  features = InstanceNormalization(convolved, gain, gain)
    shares = Softmax(rows)  product = MatMul(shares, matrix)  sums = CumSum(shares, axis)
    best, where = TopK(rows, one)  mean = ReduceMean(rows)
    taken = GatherElements<axis=1>(rows, places)
    scattered = ScatterElements<axis=1, reduction="add">(rows, places, taken)
    queries = Slice(rows, zero, eight, one)  keys = Transpose(queries)  scores = MatMul(queries, keys)
    weights = Softmax(scores)  attended = MatMul(weights, queries) }"""


@pytest.mark.slow
@pytest.mark.parametrize("hint", [1, 20_000])
@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_results_do_not_depend_on_hints(profile, hint, use_profile, monkeypatch):
    use_profile(profile)
    symbol = ShapeGuards.symbol
    monkeypatch.setattr(
        ShapeGuards, "symbol", lambda self, value, *_, signed=False, **__: symbol(self, value, hint, signed)
    )
    weights = {"w": random_array(8, 3, 3, 3), "gain": random_array(8), "axis": np.array(1)}
    model = parse_model(TEXT, weights | {"zero": ints(0), "one": ints(1), "eight": ints(8)})
    runs = [
        {
            "image": random_array(batch, 3, side, side + 1),
            "rows": random_array(rows, length),
            "matrix": random_array(length, side),
            "places": np.arange(rows * 5).reshape(rows, 5) % length,
        }
        for batch, side, rows, length in [(1, 3, 2, 9), (3, 37, 70, 1100)]
    ]
    assert_matches_cpu(model, runs, atol=1e-4)


def test_a_window_of_unknown_length_is_read_no_further_than_the_frame():
    text = "g (float[1,L,1] x, float[W] window) => (float[1,?,?,2] y) { y = STFT(x, step, window, length) }"
    model = parse_model(text, {"step": np.array(4), "length": np.array(16)})
    assert_matches_cpu(model, {"x": random_array(1, 90, 1), "window": random_array(16)}, atol=1e-4)
