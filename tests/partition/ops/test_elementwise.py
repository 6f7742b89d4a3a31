"""Pointwise operators and reductions, on the values where implementations differ."""

import numpy as np
import pytest
from onnx.helper import make_node

from support.helpers import assert_matches_cpu, build_model, random_array
from support.one_node import Weight, random_integers
from support.operator_cases import case, comparing_with_cpu, floats, ints

SPECIAL = floats(
    np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-20, 30, -30, 1e20, -1e20, 100, -100, 7
)
UNARY = ["Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Sqrt", "Reciprocal", "Exp", "Log", "Erf", "Tanh", "Sigmoid"]
UNARY += [
    "Asin",
    "Acos",
    "Atan",
    "Sinh",
    "Cosh",
    "Asinh",
    "Acosh",
    "Atanh",
    "IsNaN",
    "IsInf",
    "Relu",
    "LeakyRelu",
    "Elu",
]
UNARY += ["Selu", "Celu", "HardSigmoid", "Softplus", "Softsign", "ThresholdedRelu", "Shrink"]


def test_functions_of_special_values():
    nodes = [make_node(op_type, ["x"], [op_type]) for op_type in UNARY]
    assert_matches_cpu(build_model(nodes, {"x": SPECIAL}), {"x": SPECIAL}, atol=1e-6)


@pytest.mark.parametrize(
    "dtype",
    [
        np.int64,
        np.uint8,
        *(
            pytest.param(t, marks=pytest.mark.slow)
            for t in (np.int8, np.int16, np.int32, np.uint16, np.uint32, np.uint64)
        ),
    ],
)
def test_integers_wrap_and_divide_as_on_the_cpu(dtype):
    left, right = random_integers(dtype, 64), random_integers(dtype, 64, seed=1)
    right[::2] = right[::2] % 7 + 1
    right[right == 0] = 1
    operators = ["Add", "Sub", "Mul", "Div", "Mod", "Less", "GreaterOrEqual", "Equal", "BitwiseAnd", "BitwiseXor"]
    nodes = [make_node(op_type, ["a", "b"], [op_type]) for op_type in operators]
    nodes += [
        make_node("Abs", ["a"], ["abs"]),
        make_node("Sign", ["a"], ["sign"]),
        make_node("BitwiseNot", ["a"], ["not"]),
    ]
    feeds = {"a": left, "b": right}
    assert_matches_cpu(build_model(nodes, feeds), feeds)


def test_a_whole_quotient_is_whole():
    divisors = np.arange(1, 257, dtype=np.float32)
    nodes = [make_node("Div", ["a", "b"], ["q"]), make_node("Floor", ["q"], ["y"])]
    feeds = {"a": divisors[:, None] * divisors, "b": divisors}
    assert_matches_cpu(build_model(nodes, feeds), feeds, rtol=0, atol=0)


X = random_array(3, 5, 20)
REDUCTIONS = ["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "LogSumExp", "SumSquare"]
test_one_node = comparing_with_cpu(
    case("Pow", ints(2, -3, 5, 1, -1, 0, 7), ints(10, 3, -1, -5, -3, 0, 1), quick=True),
    case("Pow", ints(2, 9, 10, 3), floats(0.5, 0.5, 3, 4)),
    case("Pow", floats(-2, 3, 0.5), ints(3, -2, 5)),
    case("Mod", floats(5.5, -5.5, 5.5, 0), floats(2, 2, -2, 3), fmod=1),
    case("Clip", SPECIAL, None, np.float32(1)),
    case("Clip", X, min=-0.5, max=0.25, version=10),
    case("PRelu", X, Weight(random_array(5, 1))),
    case("Mean", X, X[0], X[:, :1]),
    *(case("Cast", floats(0, 1.9, -1.9, 100.5, 2049, 65519), to=to) for to in (6, 7, 9, 10, 11)),
    *(case(f"Reduce{name}", X, Weight(ints(0, -1)), keepdims=0) for name in REDUCTIONS),
    *(case(f"Reduce{name}", X, axes=[1], version=11, dynamic=True) for name in REDUCTIONS),
    *(case(f"Reduce{name}", (X * 3).astype(np.int32), ints(1)) for name in ("Sum", "Mean", "Prod", "Max", "L1")),
    case("ReduceSum", random_array(2, 70001), ints(1), atol=1e-3),
    case("ReduceLogSumExp", floats(-np.inf, -np.inf, 1000, 1000, -np.inf, 3).reshape(3, 2), ints(1), quick=True),
    case("ReduceMean", X[:, :0], Weight(ints(1)), dynamic=True),
    case("ArgMin", X.round(), axis=2, select_last_index=1, keepdims=0),
    case("Hardmax", X, axis=1, version=11),
    case("Softmax", X, axis=1, version=11),
    case("LogSoftmax", X * 100, axis=0),
    case("Softmax", X.astype(np.float64), rtol=1e-12, atol=0),
    case("BatchNormalization", X, *(Weight(random_array(5, seed=n) ** 2) for n in range(4)), quick=True),
    case("BatchNormalization", X[:, :, 0], *(random_array(5, seed=n) ** 2 for n in range(4)), version=9),
    case("InstanceNormalization", X + 100, random_array(5), random_array(5, seed=1), dynamic=True, atol=1e-3),
    case("GroupNormalization", random_array(2, 6, 4, 5), random_array(6), random_array(6, seed=1), num_groups=3),
    case("LRN", random_array(2, 7, 3, 3), size=3, alpha=0.1),
    case("LpNormalization", X * (X > 1), axis=1, p=1),
    case("MeanVarianceNormalization", random_array(2, 3, 4, 5)),
)
