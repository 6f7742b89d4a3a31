"""The statistics of group and instance norms over large images, from one pass over them in memory order.

As rows, such groups would leave most of a GPU idle, and would cost the image its channel-last layout.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.generic.moments import moments_kernel, part_count
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, Buffer, Expr, call, from_index
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import unflatten
from onnxruntime_ep_opencl.partition.ir.tensor import OpaqueOp, Pointwise, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node

_LONG_GROUP = 4096


class _Moments(NamedTuple):
    """By [image, group, member, part], where the parts share out the pixels."""

    means: Tensor
    deviations: Tensor
    """The sums of the squares."""
    share: Index
    """The pixels of every part but the last ones."""


def has_long_groups(x: Tensor, groups: Index) -> bool:
    return x.dtype == FLOAT32 and size_hint(ix.product(x.shape[1:])) > _LONG_GROUP * size_hint(groups)


def _by_work_groups(node: Node, x: Tensor, groups: Index) -> _Moments:
    images, channels, *image_shape = x.shape
    pixels = ix.product(image_shape)
    parts = part_count((images, channels, pixels), node.profile)

    def generate(read: Callable[..., Expr], buffers: list[Buffer]) -> list[Kernel]:
        def element(at: Sequence[Index]) -> Expr:
            return read(x, (*at[:2], *unflatten(at[2], image_shape)))

        return [moments_kernel((images, channels, pixels), element, buffers[0], buffers[1], node.profile)]

    means, deviations = OpaqueOp([x], [((images, groups, channels // groups, parts), FLOAT32)] * 2, generate).results
    return _Moments(means, deviations, ix.ceil_div(pixels, parts))


def _by_lines(x: Tensor, groups: Index) -> _Moments:
    """A line of the image stays in a CPU's cache for its second pass."""
    axes, length = [x.rank - 1], x.shape[-1]
    sums = algebra.reduce_terms(x.shape, axes, "add", lambda *at: x[at], may_split=False)
    means = Pointwise(sums.shape, lambda *at: sums[at] / from_index(ix.maximum(length, 1), FLOAT32))
    squares = algebra.reduce_terms(
        x.shape, axes, "add", lambda *at: (x[at] - means[at]) * (x[at] - means[at]), may_split=False
    )
    shape = x.shape[0], groups, x.shape[1] // groups, ix.product(x.shape[2:-1])
    return _Moments(algebra.reshape(means, shape), algebra.reshape(squares, shape), length)


def group_statistics(node: Node, x: Tensor, groups: Index, epsilon: float) -> tuple[Tensor, Tensor]:
    """The mean and the inverse of the standard deviation, by [image, group, 1, 1]."""
    means, deviations, share = _by_lines(x, groups) if node.profile.is_cpu else _by_work_groups(node, x, groups)
    shape, pixels = means.shape, ix.product(x.shape[2:])
    total = from_index(ix.maximum(x.shape[1] // groups * pixels, 1), FLOAT32)

    def count(part: Index) -> Expr:
        return from_index(ix.maximum(ix.minimum(pixels - part * share, share), 0), FLOAT32)

    def summed(term: Callable[..., Expr]) -> Tensor:
        return algebra.reduce_terms(shape, [2, 3], "add", term, may_split=False)

    def squares(*at: Index) -> Expr:
        return deviations[at] + (means[at] - centre[at]) * count(at[3]) * (means[at] - centre[at])

    weighted = summed(lambda *at: means[at] * count(at[3]))
    centre = Pointwise(weighted.shape, lambda *at: weighted[at] / total, stored=True)
    spread = summed(squares)
    return centre, Pointwise(spread.shape, lambda *at: 1 / call("sqrt", spread[at] / total + epsilon), stored=True)
