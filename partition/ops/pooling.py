"""Pooling over windows and over whole images."""

from collections.abc import Sequence

from onnxruntime_ep_opencl.kernels_cl.expr import Expr, call
from onnxruntime_ep_opencl.kernels_cl.index import Index
from onnxruntime_ep_opencl.kernels_cl.rows import identity
from onnxruntime_ep_opencl.partition.ops.reductions import mean
from onnxruntime_ep_opencl.partition.registry import Node, lowers
from onnxruntime_ep_opencl.partition.tensor import Map, Tensor
from onnxruntime_ep_opencl.partition.windows import sliding_window


@lowers("MaxPool")
def max_pool(
    node: Node,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> Tensor:
    window = sliding_window(
        node, x, kernel_shape, auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations, ceil_mode=ceil_mode
    )
    lowest = identity("max", x.dtype)

    def element(*at: Index) -> Expr:
        return window.over_taps(
            [lowest], lambda tap, best: [call("max", best, window.patch(x, at[:2], at[2:], tap, lowest))]
        )[0]

    return Map((*x.shape[:2], *window.output), element)


@lowers("GlobalAveragePool")
def global_average_pool(node: Node, x: Tensor) -> Tensor:
    return mean(x, range(2, x.rank))
