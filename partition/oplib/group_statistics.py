"""The statistics of group and instance norms over large images, which as rows would leave most of a GPU idle."""

from collections.abc import Callable, Sequence

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.generic.moments import moments_kernel, part_count
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, Buffer, Expr, call, from_index
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.tensor import OpaqueOp, Pointwise, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node

_LONG_GROUP = 4096


def has_long_groups(node: Node, x: Tensor, groups: Index) -> bool:
    return (
        not node.profile.is_cpu
        and x.dtype == FLOAT32
        and ix.size_hint(ix.product(x.shape[1:])) > _LONG_GROUP * ix.size_hint(groups)
    )


def group_statistics(node: Node, x: Tensor, groups: Index, epsilon: float) -> tuple[Tensor, Tensor]:
    """The mean and the inverse of the standard deviation, by [image, group, 1, 1]."""
    images, channels, *image_shape = x.shape
    members, pixels = channels // groups, ix.product(image_shape)
    parts = part_count((images, channels, pixels), node.profile)

    def generate(read: Callable[..., Expr], buffers: list[Buffer]) -> list[Kernel]:
        def element(at: Sequence[Index]) -> Expr:
            return read(x, (*at[:2], *ix.unflatten(at[2], image_shape)))

        return [moments_kernel((images, channels, pixels), element, buffers[0], buffers[1], node.profile)]

    shape = (images, groups, members, parts)
    means, deviations = OpaqueOp([x], [(shape, FLOAT32)] * 2, generate).results
    share, total = ix.ceil_div(pixels, parts), from_index(ix.maximum(members * pixels, 1), FLOAT32)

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
