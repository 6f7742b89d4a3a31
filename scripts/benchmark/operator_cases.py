"""The cases of the operator sweep. Each takes `n`, which multiplies the size of its data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


@dataclass(frozen=True)
class Stored:
    """An input that the model holds."""

    array: np.ndarray


class Call:
    def __init__(
        self, operator: str, *inputs: Any, outputs: int = 1, opset: int = 21, tolerance: float = 1e-3, **attributes: Any
    ) -> None:
        self.operator, self.inputs, self.outputs, self.opset = operator, inputs, outputs, opset
        self.attributes, self.tolerance = attributes, tolerance
        self.is_random = operator.startswith("Random") or operator in ("Bernoulli", "Multinomial")


_random = np.random.default_rng(0)


def real(*shape: int) -> np.ndarray:
    return _random.standard_normal(shape, np.float32)


def share(*shape: int) -> np.ndarray:
    return _random.random(shape, np.float32) * 0.98 + 0.01


def whole(limit: int, *shape: int, dtype: DTypeLike = np.int64) -> np.ndarray:
    return _random.integers(0, limit, shape).astype(dtype)


def weights(*shape: int) -> Stored:
    return Stored(real(*shape) / np.float32(shape[-1] ** 0.5))


def stored(*numbers: float, dtype: DTypeLike = np.int64) -> Stored:
    return Stored(np.array(numbers, dtype))


def number(value: float, dtype: DTypeLike = np.int64) -> Stored:
    return Stored(np.array(value, dtype))


def tokens(n: int) -> np.ndarray:
    return real(n, 256, 768)


def image(n: int) -> np.ndarray:
    return real(n, 64, 56, 56)


def _bytes(*shape: int) -> np.ndarray:
    return whole(256, *shape, dtype=np.uint8)


def _small_weights(*shape: int) -> Stored:
    return Stored(whole(128, *shape, dtype=np.int8) - np.int8(64))


def _boxes(count: int, side: float) -> np.ndarray:
    corners = share(count, 2) * 0.8
    return np.concatenate([corners, corners + 0.02 + share(count, 2) * 0.15], axis=1) * np.float32(side)


def _suppression(classes: int, count: int, least_score: float) -> Call:
    limits = number(100), number(0.45, np.float32), number(least_score, np.float32)
    return Call("NonMaxSuppression", _boxes(count, 640)[None], share(1, classes, count) ** 40, *limits)


def _recurrent(operator: str, gates: int, steps: int, batch: int, units: int) -> Call:
    matrices = [weights(1, gates * units, units) for _ in range(2)]
    return Call(operator, real(steps, batch, units), *matrices, hidden_size=units)


def _each(operators: str, make: Callable[[str, int], Call]) -> dict[str, Callable[[int], Call]]:
    return {name.rpartition(".")[2]: lambda n, name=name: make(name, n) for name in operators.split()}  # type: ignore[misc]


_SCALE, _ZERO = number(0.05, np.float32), number(128, np.uint8)
_SIGNED = number(0.01, np.float32), number(0, np.int8)
_SAME = {"kernel_shape": [3, 3], "pads": [1] * 4}
_TWICE = stored(1, 1, 2, 2, dtype=np.float32)

CASES: dict[str, Callable[[int], Call]] = {
    **_each(
        "Abs Acos Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsInf IsNaN Log Neg Reciprocal Round Sign Sin Sinh "
        "Sqrt Tan",
        lambda name, n: Call(name, share(n, 256, 768)),
    ),
    **_each(
        "Celu Elu Gelu HardSigmoid HardSwish Hardmax LeakyRelu LogSoftmax LpNormalization Mish Relu Selu Shrink "
        "Sigmoid Softmax Softplus Softsign Tanh ThresholdedRelu Trilu RandomNormalLike RandomUniformLike "
        "com.microsoft.FastGelu com.microsoft.QuickGelu",
        lambda name, n: Call(name, tokens(n)),
    ),
    **_each(
        "Add Sub Mul Div Pow Max Min Sum Mean PRelu Equal Less LessOrEqual Greater GreaterOrEqual",
        lambda name, n: Call(name, share(n, 256, 768), tokens(n)),
    ),
    **_each(
        "BitwiseAnd BitwiseOr BitwiseXor Mod",
        lambda name, n: Call(name, *(whole(999, n, 256, 768, dtype=np.int32) + 1 for _ in range(2))),
    ),
    **_each("And Or Xor", lambda name, n: Call(name, tokens(n) > 0, tokens(n) > 0)),
    **_each(
        "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp "
        "ReduceSumSquare",
        lambda name, n: Call(name, 1 + tokens(n) / 100, stored(2)),
    ),
    **_each("ArgMax ArgMin", lambda name, n: Call(name, real(n, 151936), axis=1)),
    **_each("MaxPool AveragePool LpPool", lambda name, n: Call(name, image(n), strides=[2, 2], **_SAME)),
    **_each(
        "GlobalAveragePool GlobalMaxPool GlobalLpPool MeanVarianceNormalization", lambda name, n: Call(name, image(n))
    ),
    **_each("DepthToSpace SpaceToDepth", lambda name, n: Call(name, image(n), blocksize=2)),
    **_each("HannWindow HammingWindow BlackmanWindow", lambda name, n: Call(name, np.array(1024 * n))),
    "Acosh": lambda n: Call("Acosh", 1 + share(n, 256, 768)),
    "Not": lambda n: Call("Not", tokens(n) > 0),
    "BitwiseNot": lambda n: Call("BitwiseNot", _bytes(n, 256, 768)),
    "BitShift": lambda n: Call("BitShift", _bytes(n, 256, 768), number(3, np.uint8), direction="RIGHT"),
    "Cast": lambda n: Call("Cast", _bytes(n, 640, 640, 3), to=1),
    "Clip": lambda n: Call("Clip", tokens(n), number(0, np.float32), number(6, np.float32)),
    "Where": lambda n: Call("Where", tokens(n) > 0, tokens(n), tokens(n)),
    "Bernoulli": lambda n: Call("Bernoulli", share(n, 256, 768)),
    "Multinomial": lambda n: Call("Multinomial", real(n, 50257)),
    "ReduceSum down columns": lambda n: Call("ReduceSum", real(2048 * n, 512), stored(0)),
    "ReduceMean of int32": lambda n: Call("ReduceMean", whole(256, n, 640, 640, dtype=np.int32)),
    "ArgMax of channels": lambda n: Call("ArgMax", real(n, 21, 128, 128), axis=1),
    "Softmax of channels": lambda n: Call("Softmax", real(n, 21, 128, 128), axis=1),
    "CumSum": lambda n: Call("CumSum", tokens(n), number(2)),
    "CumSum down columns": lambda n: Call("CumSum", real(2048 * n, 512), number(0)),
    "CumSum of one row": lambda n: Call("CumSum", share(100_000 * n), number(0)),
    "TopK 50 of a vocabulary": lambda n: Call("TopK", real(8 * n, 151936), stored(50), outputs=2),
    "TopK 300 of one row": lambda n: Call("TopK", real(1, 672_000 * n), stored(300), outputs=2),
    "TopK of short rows": lambda n: Call("TopK", real(2048 * n, 64), stored(8), outputs=2),
    "TopK as a sort": lambda n: Call("TopK", real(1, 30_000 * n), stored(30_000 * n), outputs=2),
    "Unique": lambda n: Call("Unique", whole(5000, 30_000 * n), outputs=4),
    "NonZero": lambda n: Call("NonZero", tokens(n) > 1),
    "Compress": lambda n: Call("Compress", real(8400 * n, 84), real(8400 * n) > 1, axis=0),
    "NonMaxSuppression of 80 classes": lambda n: _suppression(80, 8400 * n, 0.25),
    "NonMaxSuppression of one class": lambda n: _suppression(1, 8400 * n, 0),
    "Transpose": lambda n: Call("Transpose", image(n), perm=[0, 2, 3, 1]),
    "Reshape": lambda n: Call("Reshape", tokens(n), stored(-1, 12, 64)),
    "Concat": lambda n: Call("Concat", image(n), image(n), axis=1),
    "Split": lambda n: Call("Split", tokens(n), axis=2, num_outputs=3, outputs=3),
    "Slice": lambda n: Call("Slice", image(n), stored(1, 1), stored(56, 56), stored(2, 3), stored(2, 2)),
    "Expand": lambda n: Call("Expand", real(n, 1, 768), stored(1, 256, 1)),
    "Tile": lambda n: Call("Tile", real(n, 64, 192), stored(1, 4, 4)),
    "Pad": lambda n: Call("Pad", image(n), stored(0, 0, 1, 1, 0, 0, 1, 1)),
    "Pad by reflection": lambda n: Call("Pad", image(n), stored(0, 0, 3, 3, 0, 0, 3, 3), mode="reflect"),
    "Range": lambda n: Call("Range", np.array(0), np.array(100_000 * n), np.array(1)),
    "ConstantOfShape": lambda n: Call("ConstantOfShape", np.array([n, 256, 768])),
    "EyeLike": lambda n: Call("EyeLike", real(512 * n, 512)),
    "OneHot": lambda n: Call("OneHot", whole(1000, 256 * n), number(1000), stored(0, 1, dtype=np.float32)),
    "ReverseSequence": lambda n: Call("ReverseSequence", real(256, 4 * n, 256), whole(256, 4 * n) + 1),
    "Gather": lambda n: Call("Gather", weights(30522, 384), whole(30522, 512 * n)),
    "Gather of a few rows": lambda n: Call("Gather", real(2500 * n, 1024), whole(2500, 3)),
    "GatherElements": lambda n: Call("GatherElements", tokens(n), whole(768, n, 256, 768), axis=2),
    "GatherND": lambda n: Call("GatherND", real(256, 64, 16), whole(64, 10_000 * n, 2)),
    "ScatterND": lambda n: Call("ScatterND", real(4096 * n, 64), np.arange(2048 * n)[:, None] * 2, real(2048 * n, 64)),
    "ScatterElements adding rows": lambda n: Call(
        "ScatterElements",
        real(2000 * n, 32),
        whole(2000 * n, 20_000 * n, 1).repeat(32, axis=1),
        real(20_000 * n, 32),
        reduction="add",
    ),
    "ScatterElements as a histogram": lambda n: Call(
        "ScatterElements", real(256), whole(256, 100_000 * n), share(100_000 * n), reduction="add"
    ),
    "MatMul": lambda n: Call("MatMul", tokens(n), weights(768, 768)),
    "MatMul of float64": lambda n: Call("MatMul", real(256 * n, 512).astype(float), real(512, 512).astype(float)),
    "MatMul of int32": lambda n: Call(
        "MatMul", *(whole(9, *shape, dtype=np.int32) for shape in ((64 * n, 256), (256, 256)))
    ),
    "Gemm": lambda n: Call("Gemm", real(n, 2048), weights(1000, 2048), weights(1000), transB=1),
    "Einsum": lambda n: Call("Einsum", real(n, 256, 8, 64), real(n, 256, 8, 64), equation="bqhd,bkhd->bhqk"),
    "Det": lambda n: Call("Det", real(1000 * n, 4, 4)),
    "Conv": lambda n: Call("Conv", image(n), weights(64, 64, 3, 3), **_SAME),
    "Conv depthwise": lambda n: Call("Conv", image(n), weights(64, 1, 3, 3), group=64, **_SAME),
    "Conv depthwise 7x7": lambda n: Call("Conv", image(n), weights(64, 1, 7, 7), group=64, pads=[3] * 4),
    "Conv depthwise 9x9": lambda n: Call("Conv", image(n), weights(64, 1, 9, 9), group=64, pads=[4] * 4),
    "Conv depthwise 31 long": lambda n: Call("Conv", real(n, 256, 500), weights(256, 1, 31), group=256, pads=[15, 15]),
    "ConvTranspose": lambda n: Call("ConvTranspose", image(n), weights(64, 32, 4, 4), strides=[2, 2], pads=[1] * 4),
    "ConvTranspose 3x3": lambda n: Call("ConvTranspose", image(n), weights(64, 32, 3, 3), strides=[2, 2]),
    "ConvTranspose dilated": lambda n: Call("ConvTranspose", image(n), weights(64, 32, 3, 3), dilations=[16, 16]),
    "DeformConv": lambda n: Call("DeformConv", image(n), weights(64, 64, 3, 3), real(n, 18, 56, 56), opset=22, **_SAME),
    "Col2Im": lambda n: Call("Col2Im", real(n, 768, 196), stored(224, 224), stored(16, 16), strides=[16, 16]),
    "Col2Im overlapping": lambda n: Call("Col2Im", real(n, 256, 49 * 49), stored(64, 64), stored(16, 16)),
    "MaxPool 13x13": lambda n: Call("MaxPool", real(n, 512, 20, 20), kernel_shape=[13, 13], pads=[6] * 4),
    "MaxPool with indices": lambda n: Call("MaxPool", image(n), kernel_shape=[2, 2], strides=[2, 2], outputs=2),
    "AveragePool 14x14": lambda n: Call("AveragePool", image(n), kernel_shape=[14, 14], strides=[14, 14]),
    "MaxUnpool": lambda n: Call(
        "MaxUnpool",
        image(n),
        4 * np.arange(n * 64 * 56 * 56).reshape(n, 64, 56, 56),
        kernel_shape=[2, 2],
        strides=[2, 2],
    ),
    **{
        f"Resize {mode}": lambda n, mode=mode: Call("Resize", image(n), None, _TWICE, mode=mode)  # type: ignore[misc]
        for mode in ("nearest", "linear", "cubic")
    },
    "Resize antialiased": lambda n: Call(
        "Resize", real(n, 3, 720, 720), None, None, stored(n, 3, 224, 224), mode="linear", antialias=1
    ),
    "GridSample": lambda n: Call("GridSample", image(n), share(n, 56, 56, 2) * 2 - 1),
    "AffineGrid": lambda n: Call("AffineGrid", real(n, 2, 3), stored(n, 3, 256, 256)),
    "RoiAlign": lambda n: Call(
        "RoiAlign", image(1), _boxes(100 * n, 56), whole(1, 100 * n), output_height=7, output_width=7, sampling_ratio=2
    ),
    "MaxRoiPool": lambda n: Call(
        "MaxRoiPool", image(1), np.pad(_boxes(100 * n, 56), [(0, 0), (1, 0)]), pooled_shape=[7, 7]
    ),
    "BatchNormalization": lambda n: Call("BatchNormalization", image(n), *(Stored(share(64)) for _ in range(4))),
    "InstanceNormalization": lambda n: Call("InstanceNormalization", image(n), weights(64), weights(64)),
    "GroupNormalization": lambda n: Call("GroupNormalization", image(n), weights(64), weights(64), num_groups=8),
    "LayerNormalization": lambda n: Call("LayerNormalization", tokens(n), weights(768), weights(768)),
    "RMSNormalization": lambda n: Call("RMSNormalization", tokens(n), weights(768), opset=23),
    "SkipLayerNormalization": lambda n: Call(
        "com.microsoft.SkipLayerNormalization", tokens(n), tokens(n), weights(768)
    ),
    "LRN": lambda n: Call("LRN", image(n), size=5),
    "Attention": lambda n: Call("Attention", *(real(n, 12, 256, 64) for _ in range(3)), opset=23),
    "MultiHeadAttention": lambda n: Call(
        "com.microsoft.MultiHeadAttention", *(tokens(n) for _ in range(3)), num_heads=12
    ),
    "RotaryEmbedding": lambda n: Call("RotaryEmbedding", real(n, 12, 256, 64), *real(2, n, 256, 32), opset=23),
    "RNN": lambda n: _recurrent("RNN", 1, 50 * n, 1, 256),
    "GRU": lambda n: _recurrent("GRU", 3, 50 * n, 1, 256),
    "LSTM": lambda n: _recurrent("LSTM", 4, 50 * n, 1, 512),
    "LSTM of a batch": lambda n: _recurrent("LSTM", 4, 50, 8 * n, 256),
    "DFT": lambda n: Call("DFT", real(n, 16384, 1)),
    "DFT of a prime length": lambda n: Call("DFT", real(n, 10007, 2), tolerance=1e-2),  # the CPU provider's error
    "DFT of short rows": lambda n: Call("DFT", real(1024 * n, 128, 2)),
    "STFT": lambda n: Call("STFT", real(1, 48_000 * n, 1), number(160), weights(400)),
    "STFT of long frames": lambda n: Call("STFT", real(1, 88_200 * n, 1), number(1024), weights(4096)),
    "QuantizeLinear": lambda n: Call("QuantizeLinear", tokens(n), _SCALE, _ZERO),
    "DequantizeLinear": lambda n: Call("DequantizeLinear", _bytes(n, 256, 768), _SCALE, _ZERO),
    "DynamicQuantizeLinear": lambda n: Call("DynamicQuantizeLinear", tokens(n), outputs=3),
    "MatMulInteger": lambda n: Call("MatMulInteger", _bytes(n, 256, 768), _small_weights(768, 768), _ZERO),
    "ConvInteger": lambda n: Call("ConvInteger", _bytes(n, 64, 56, 56), Stored(_bytes(64, 64, 3, 3)), _ZERO, _ZERO),
    "QLinearMatMul": lambda n: Call(
        "QLinearMatMul",
        _bytes(n, 256, 768),
        _SCALE,
        _ZERO,
        _small_weights(768, 768),
        *_SIGNED,
        number(1, np.float32),
        _ZERO,
    ),
    "QLinearConv": lambda n: Call(
        "QLinearConv",
        _bytes(n, 64, 56, 56),
        _SCALE,
        _ZERO,
        _small_weights(64, 64, 3, 3),
        *_SIGNED,
        number(1, np.float32),
        _ZERO,
    ),
}
