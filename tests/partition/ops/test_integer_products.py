"""Integer products against int64 NumPy, bit for bit. The CPU provider saturates some of these on some processors."""

import itertools

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from support.helpers import run_on_device
from support.marks import seeds
from support.one_node import Weight, node_model, random_integers

TYPE_PAIRS = list(itertools.product([np.uint8, np.int8], repeat=2))


def wide(zero_point, shape=None):
    return 0 if zero_point is None else zero_point.astype(np.int64).reshape(shape or zero_point.shape)


def stored_if(is_stored, array):
    return Weight(array) if is_stored and array is not None else array


@pytest.mark.parametrize("seed", seeds(8, 16, 64))
def test_matmul_integer_sweep(seed):
    random = np.random.default_rng(seed)
    left_type, right_type = TYPE_PAIRS[seed % 4]
    rows, columns = random.choice([1, 3, 17, 64, 130], 2)
    depth = random.choice([1, 7, 32, 255, 257, 1100])
    left_batch, right_batch = [((), ()), ((3,), ()), ((2,), (2,)), ((2, 1), (3,))][random.integers(4)]
    left = random_integers(left_type, *left_batch, rows, depth, seed=seed)
    right = random_integers(right_type, *right_batch, depth, columns, seed=seed)
    per_row, per_column = (
        (*left_batch, rows, 1) if left_batch else (rows,),
        (*right_batch, 1, columns) if right_batch else (columns,),
    )
    left_zero = [None, random_integers(left_type, seed=seed), random_integers(left_type, *per_row)][seed % 3]
    right_zero = [random_integers(right_type, *per_column), None, random_integers(right_type, seed=seed)][seed // 2 % 3]
    is_stored = random.random() < 0.6
    inputs = left, stored_if(is_stored, right), left_zero, stored_if(is_stored, right_zero)
    result = run_on_device(*node_model("MatMulInteger", *inputs, dynamic=random.random() < 0.3))
    expected = (left.astype(np.int64) - wide(left_zero, (*left_batch, rows, 1) if seed % 3 == 2 else None)) @ (
        right.astype(np.int64) - wide(right_zero)
    )
    np.testing.assert_array_equal(result, expected.astype(np.int32), strict=True)


def convolved(x, weights, group, strides, dilations, pads):
    rank = x.ndim - 2
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(weights.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, axis=range(2, x.ndim))
    windows = windows[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]
    summed = ([1, *range(x.ndim, windows.ndim)], range(1, weights.ndim))
    parts = zip(np.split(windows, group, axis=1), np.split(weights, group), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(a, b, summed) for a, b in parts], axis=-1), -1, 1)


@pytest.mark.parametrize("seed", seeds(8, 16, 64))
def test_conv_integer_sweep(seed):
    random = np.random.default_rng(seed)
    x_type, weights_type = TYPE_PAIRS[seed % 4]
    rank = [2, 1, 2, 3][random.integers(4)]
    group, inputs, outputs = [(1, 3, 5), (2, 16, 8), (6, 1, 1), (1, 40, 33), (4, 1, 2), (1, 64, 64)][seed % 6]
    x = random_integers(x_type, random.integers(1, 4), group * inputs, *random.integers(7, 40 // rank, rank), seed=seed)
    weights = random_integers(weights_type, group * outputs, inputs, *random.integers(1, 4, rank), seed=seed)
    geometry = {
        "group": group,
        "strides": random.integers(1, 4, rank).tolist(),
        "dilations": random.integers(1, 4, rank).tolist(),
        "pads": random.integers(0, 4, 2 * rank).tolist(),
    }
    x_zero = random_integers(x_type, seed=seed) if seed % 5 else None
    weights_zero = [random_integers(weights_type, len(weights)), random_integers(weights_type), None][seed // 2 % 3]
    is_stored = random.random() < 0.7
    given = x, stored_if(is_stored, weights), x_zero, stored_if(is_stored, weights_zero)
    result = run_on_device(*node_model("ConvInteger", *given, **geometry))
    centred_weights = weights.astype(np.int64) - wide(weights_zero, (-1, *[1] * (rank + 1)))
    expected = convolved(x.astype(np.int64) - wide(x_zero), centred_weights, **geometry)
    np.testing.assert_array_equal(result, expected.astype(np.int32), strict=True)


def test_the_largest_terms_stay_exact_and_wrap_in_int32():
    depth = 40_001
    left, right = np.full((2, depth), 255, np.uint8), np.full((depth, 4), -128, np.int8)
    result = run_on_device(*node_model("MatMulInteger", left, Weight(right), np.uint8(0), Weight(np.int8(127))))
    np.testing.assert_array_equal(result, np.full((2, 4), -255 * 255 * depth).astype(np.int32))


@pytest.mark.parametrize(
    ("operator", "shapes"),
    [
        ("MatMulInteger", [(4, 6), (6, 5), (), (4,)]),
        ("MatMulInteger", [(4, 6), (6, 5), (4, 6), ()]),
        ("ConvInteger", [(1, 2, 5, 5), (4, 2, 3, 3), (), (3,)]),
    ],
)
def test_a_zero_point_of_the_wrong_shape_is_an_error(operator, shapes):
    with pytest.raises((Fail, InvalidArgument), match="zero point"):
        run_on_device(*node_model(operator, *(random_integers(np.uint8, *shape) for shape in shapes)))
