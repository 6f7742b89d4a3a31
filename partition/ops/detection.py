"""NonMaxSuppression."""

from collections.abc import Callable

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.generic.nms import nms_kernels
from onnxruntime_ep_opencl.kernels_cl.generic.sort import Sort
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    FLOAT32,
    INT32,
    INT64,
    Buffer,
    Expr,
    call,
    cast,
    const,
    from_index,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import unflatten
from onnxruntime_ep_opencl.partition.ir.host_values import host_index
from onnxruntime_ep_opencl.partition.ir.tensor import OpaqueOp, Pointwise, Tensor, picked
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.algebra import quotient
from onnxruntime_ep_opencl.partition.oplib.registry import Lowered, Node, lowers
from onnxruntime_ep_opencl.partition.ops.scans import with_places

type _Box = list[tuple[Expr, Expr]]
"""The two ends along each axis."""


def _box(numbers: list[Expr], is_centred: int) -> _Box:
    pairs = zip(numbers[:2], numbers[2:], strict=True)
    if is_centred:
        return [(centre - side * 0.5, centre + side * 0.5) for centre, side in pairs]
    return [(call("min", *ends), call("max", *ends)) for ends in pairs]


def _area(box: _Box) -> Expr:
    height, width = (call("max", high - low, 0) for low, high in box)
    return height * width


def _overlap_exceeds(first: _Box, second: _Box, threshold: Expr) -> Expr:
    shared = [
        (call("max", one[0], other[0]), call("min", one[1], other[1])) for one, other in zip(first, second, strict=True)
    ]
    overlap = _area(shared)
    return (overlap > 0) & (quotient(overlap, _area(first) + _area(second) - overlap) > threshold)


@lowers("NonMaxSuppression")
def suppress(
    node: Node,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Lowered:
    node.require(scores.rank == 3, "the scores {} are not [batch, classes, boxes]", scores.shape)
    images, classes, length = scores.shape
    node.require_shape(boxes, (images, length, 4), "the tensor of boxes")
    limit = ix.as_size(ix.minimum(ix.maximum(host_index(node.value(most)), 0), length)) if most else 0
    threshold = node.value(overlap) if overlap else const(0, FLOAT32)
    node.require(node.guards.holds((threshold >= 0) & (threshold <= 1)), "iou_threshold is not in [0, 1]")
    cutoff = node.value(least_score) if least_score else None

    def generate(read: Callable[..., Expr], buffers: list[Buffer]) -> list[Kernel]:
        def box(row: Index, place: Index) -> _Box:
            return _box([read(boxes, (row // classes, place, number)) for number in range(4)], center_point_box)

        def score(row: Index, place: Index) -> Expr:
            return read(scores, (row // classes, row % classes, place))

        def clash(row: Index, first: Index, second: Index) -> Expr:
            return _overlap_exceeds(box(row, first), box(row, second), threshold)

        is_candidate = None if cutoff is None else lambda row, place: score(row, place) > cutoff
        sort = Sort(images * classes, length, length, score, descending=True, is_candidate=is_candidate)
        return nms_kernels(sort, clash, buffers[0], limit, node.profile)

    def selected(node: Node, count: Index, place_of: Callable[[Index], Index]) -> Tensor:
        def element(number: Index, part: Index) -> Expr:
            at = unflatten(place_of(number), chosen.shape)
            return picked([from_index(at[0]), from_index(at[1]), cast(chosen[at], INT64)], part)

        return Pointwise((count, 3), element)

    if scores.size == 0 or not node.guards.at_least(limit, 1):
        return algebra.full((0, 3), 0, INT64)
    (chosen,) = OpaqueOp([boxes, scores], [((images, classes, limit), INT32)], generate).results
    return with_places(node, Pointwise(chosen.shape, lambda *at: chosen[at] >= 0), selected, keep=[chosen])
