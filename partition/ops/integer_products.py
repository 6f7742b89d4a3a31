"""Matrix products and convolutions of 8-bit integers. The sums are exact, and wrap around in int32 as on the CPU."""

from typing import Any

from onnxruntime_ep_opencl.partition.ir.tensor import Tensor, as_data
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.quantisation import Parameter, centred, parameter, requantised, rescaled
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.ops.convolution import convolve, with_bias
from onnxruntime_ep_opencl.partition.ops.quantise import dynamic_quantize


def _scales(left: Parameter, right: Parameter) -> Parameter:
    return lambda at: left(at) * right(at)


@lowers("MatMulInteger")
def matmul_integer(
    node: Node, left: Tensor, right: Tensor, left_zero: Tensor | None = None, right_zero: Tensor | None = None
) -> Tensor:
    for zero, depth_axis in ((left_zero, -1), (right_zero, -2)):
        if zero is not None and zero.rank > 1:
            is_level = node.guards.equal(zero.shape[depth_axis], 1)
            node.require(is_level, "a zero point of {} varies along the axis that is summed", zero.shape)
    left = centred(node, left, left_zero, -2 if left.rank > 1 else None)
    return algebra.matmul(node, left, centred(node, right, right_zero, -1 if right.rank > 1 else None), "exact")


def _matrix_scales(node: Node, sums: Tensor, left_scale: Tensor, right_scale: Tensor) -> Parameter:
    return _scales(parameter(node, left_scale, sums, -2), parameter(node, right_scale, sums, -1))


@lowers("QLinearMatMul")
def qlinear_matmul(
    node: Node,
    left: Tensor,
    left_scale: Tensor,
    left_zero: Tensor,
    right: Tensor,
    right_scale: Tensor,
    right_zero: Tensor,
    scale: Tensor,
    zero_point: Tensor,
) -> Tensor:
    sums = matmul_integer(node, left, right, left_zero, right_zero)
    return requantised(node, sums, _matrix_scales(node, sums, left_scale, right_scale), scale, zero_point)


@lowers("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(
    node: Node,
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    left_zero: Tensor | None = None,
    right_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = matmul_integer(node, left, right, left_zero, right_zero)
    factor = _matrix_scales(node, sums, left_scale, right_scale)
    return rescaled(sums, factor, parameter(node, bias, sums, -1) if bias else None)


@lowers("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    node: Node,
    x: Tensor,
    right: Tensor,
    right_scale: Tensor,
    right_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    left, left_scale, left_zero = dynamic_quantize(node, x)
    return matmul_to_float(node, left, right, left_scale, right_scale, left_zero, right_zero, bias)


@lowers("com.microsoft.QGemm")
def gemm(
    node: Node,
    left: Tensor,
    left_scale: Tensor,
    left_zero: Tensor,
    right: Tensor,
    right_scale: Tensor,
    right_zero: Tensor,
    addend: Tensor | None = None,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    node.require(left.rank == right.rank == 2, "the operands {} and {} are not matrices", left.shape, right.shape)
    left, right = algebra.swap_last(left) if transA else left, algebra.swap_last(right) if transB else right
    sums = matmul_integer(node, left, right, left_zero, right_zero)
    if addend is not None:
        sums = algebra.pointwise(node, lambda a, b: a + b, sums, algebra.aligned(node, as_data(addend), sums.shape))
    row_scale, column_scale = parameter(node, left_scale, sums), parameter(node, right_scale, sums, -1)
    factor = _scales(lambda at: row_scale(at) * alpha, column_scale)
    if scale is None:
        return rescaled(sums, factor)
    if zero_point is None:
        node.fail("a scale for the output needs a zero point")
    return requantised(node, sums, factor, scale, zero_point)


@lowers("ConvInteger")
def conv_integer(
    node: Node,
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None = None,
    weights_zero: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    geometry: dict[str, Any] = {name: attributes.get(name) for name in ("pads", "strides", "dilations")}
    geometry["auto_pad"] = attributes.get("auto_pad", "NOTSET")
    for zero, most_axes in ((x_zero, 0), (weights_zero, 1)):
        fits = zero is None or zero.rank <= most_axes or node.guards.equal(zero.size, 1)
        node.require(fits, "a zero point of {} does not fit", zero.shape if zero else ())
    operands = centred(node, x, x_zero), centred(node, weights, weights_zero, 0)
    return convolve(node, *operands, attributes.get("group", 1), "exact", **geometry)


@lowers("QLinearConv", "com.microsoft.QLinearConv")
def qlinear_conv(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weights: Tensor,
    weights_scale: Tensor,
    weights_zero: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    bias: Tensor | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Tensor:
    if channels_last:
        x = algebra.transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)])
    sums = with_bias(node, conv_integer(node, x, weights, x_zero, weights_zero, **attributes), bias)
    factor = _scales(parameter(node, x_scale, sums), parameter(node, weights_scale, sums, 1))
    result = requantised(node, sums, factor, scale, zero_point)
    return algebra.transpose(result, [0, *range(2, x.rank), 1]) if channels_last else result
