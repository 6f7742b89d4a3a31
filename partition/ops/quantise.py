"""Quantising and dequantising, and the operators that do one thing between the two."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.generic.minmax import minmax_kernel
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, Buffer, Expr, Store, cast, const, equal, where
from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.ir.tensor import Formula, OpaqueOp, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.algebra import quotient
from onnxruntime_ep_opencl.partition.oplib.quantisation import UINT8, dequantised, quantised, saturated
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers


@lowers("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Tensor:
    dtype = zero_point.dtype if zero_point else np.dtype(ir.DataType(output_dtype).numpy()) if output_dtype else UINT8
    if dtype.kind not in "iu" or dtype.isbuiltin != 1 or dtype.itemsize > 2:
        raise Unsupported(f"quantisation to {dtype} is not implemented")
    return quantised(node, x, scale, zero_point, dtype, axis, block_size)


@lowers("DequantizeLinear", "com.microsoft.DequantizeLinear", raw_types=True)
def dequantize(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    if scale.dtype != FLOAT32:
        raise Unsupported(f"a scale of {scale.dtype} is not implemented")
    return dequantised(node, x, scale, zero_point, axis, block_size)


def _covering(lowest: Expr, highest: Expr) -> tuple[Expr, Expr]:
    """The scale and the uint8 zero point that cover a range around zero."""
    scale = where(equal(lowest, highest), 1, quotient(highest - lowest, const(255, FLOAT32)))
    return scale, saturated(-quotient(lowest, scale), const(0, FLOAT32), UINT8)


@lowers("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, x: Tensor) -> list[Tensor]:
    def generate(read: Callable[..., Expr], buffers: list[Buffer]) -> list[Kernel]:
        def stores(lowest: Expr, highest: Expr) -> list[Store]:
            values = _covering(lowest, highest)
            return [Store(buffer, 0, value) for buffer, value in zip(buffers, values, strict=True)]

        return [minmax_kernel(x.shape, lambda at: cast(read(x, at), FLOAT32), stores, node.profile)]

    scale, zero_point = OpaqueOp([x], [((), FLOAT32), ((), UINT8)], generate).results
    return [quantised(node, x, scale, zero_point, UINT8), scale, zero_point]


def _real(node: Node, op_type: str, *inputs: Tensor, **attributes: Any) -> Tensor:
    """The standard operator, in its current form, on dequantised inputs."""
    result = node.lower_as(op_type, *inputs, **attributes)
    return result if isinstance(result, Tensor) else result[0]


@lowers("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def combine(
    node: Node,
    left: Tensor,
    left_scale: Tensor,
    left_zero: Tensor | None,
    right: Tensor,
    right_scale: Tensor,
    right_zero: Tensor | None,
    scale: Tensor,
    zero_point: Tensor | None = None,
) -> Tensor:
    operands = dequantised(node, left, left_scale, left_zero), dequantised(node, right, right_scale, right_zero)
    return quantised(node, _real(node, node.op_type.removeprefix("QLinear"), *operands), scale, zero_point, left.dtype)


@lowers(*(f"com.microsoft.QLinear{name}" for name in ("LeakyRelu", "Sigmoid", "AveragePool", "GlobalAveragePool")))
def transform(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero_point: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    values, channels_last = dequantised(node, x, x_scale, x_zero), attributes.pop("channels_last", 0)
    if channels_last:
        values = algebra.transpose(values, [0, x.rank - 1, *range(1, x.rank - 1)])
    result = _real(node, node.op_type.removeprefix("QLinear"), values, **attributes)
    if channels_last:
        result = algebra.transpose(result, [0, *range(2, x.rank), 1])
    return quantised(node, result, scale, zero_point, x.dtype)


@lowers("com.microsoft.QLinearSoftmax")
def softmax(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero_point: Tensor,
    *,
    opset: int,
    axis: int | None = None,
) -> Tensor:
    first = node.axis((1 if opset < 13 else -1) if axis is None else axis, x.rank)
    axes: Sequence[int] = range(first, x.rank) if opset < 13 else [first]
    return quantised(node, algebra.softmax(dequantised(node, x, x_scale, x_zero), axes), scale, zero_point, x.dtype)


@lowers("com.microsoft.QLinearConcat")
def concat(node: Node, scale: Tensor, zero_point: Tensor, *triples: Tensor, axis: int) -> Tensor:
    node.require(len(triples) > 0 and len(triples) % 3 == 0, "each part needs a scale and a zero point")
    parts = [dequantised(node, *triples[start : start + 3]) for start in range(0, len(triples), 3)]  # type: ignore[arg-type]
    return quantised(node, _real(node, "Concat", *parts, axis=axis), scale, zero_point, zero_point.dtype)


@lowers("com.microsoft.QLinearWhere")
def select(node: Node, condition: Tensor, *rest: Tensor) -> Tensor:
    if_true, if_false = (dequantised(node, rest[start], rest[start + 1], rest[start + 2]) for start in (0, 3))
    scale, zero_point = rest[6:]
    return quantised(node, _real(node, "Where", condition, if_true, if_false), scale, zero_point, zero_point.dtype)


@lowers("com.microsoft.DynamicQuantizeLSTM")
def lstm(node: Node, x: Tensor, *rest: Any, **attributes: Any) -> list[Tensor]:
    """The weights stay 8-bit. Unlike on the CPU, the input and the state are not rounded to 8 bits."""
    node.require(len(rest) == 11, "both weights need a scale and a zero point")

    def real(weights: Tensor, *given: Tensor) -> Tensor:
        node.require(weights.rank == 3, "weights of {} are not of rank 3", weights.shape)
        scale, zero_point = (algebra.reshape(t, [*t.shape[:1], 1, ix.product(t.shape[1:])]) for t in given)
        values = dequantised(node, weights, scale, zero_point)
        shape = [values.shape[axis] for axis in (0, 2, 1)]
        return Formula(shape, lambda way, column, k: values[way, k, column], order=(0, 2, 1))

    weights = real(rest[0], *rest[7:9]), real(rest[1], *rest[9:])
    return node.lower_as("LSTM", x, *weights, *rest[2:7], **attributes)
