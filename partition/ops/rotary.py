"""Rotary position embeddings."""

from collections.abc import Callable

from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT64, Expr, cast, from_index, to_index
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.tensor import Pointwise, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.attention import join_heads, rotated, rotated_width, split_heads
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers

Positions = Callable[[Index, Index], Expr]
"""The position in the text, by batch and place."""


def listed_positions(node: Node, ids: Tensor, x: Tensor) -> Positions:
    """One for each token, or that of the first token alone."""
    if ids.rank < 2:
        node.require(node.guards.equal(ids.size, 1), "position ids of {} do not fit {}", ids.shape, x.shape)
        return lambda _, place: cast(ids[[0] * ids.rank], INT64) + from_index(place)
    ids = algebra.aligned(node, ids, (x.shape[0], x.shape[2]))
    return lambda batch, place: ids[batch, place]


def rotated_at(
    node: Node, x: Tensor, positions: Positions, cosines: Tensor, sines: Tensor, width: int, interleaved: int
) -> Tensor:
    rows = cosines.shape[0]
    node.require(cosines.rank == 2 and node.guards.at_least(rows, 1), "{} is not a table of angles", cosines.shape)

    def angle(batch: Index, place: Index, pair: Index) -> list[Expr]:
        row = to_index(node.checked(positions(batch, place), rows, "a position is outside the table of angles"), rows)
        return [cosines[row, pair], sines[row, pair]]

    return rotated(x, rotated_width(node, x, cosines, sines, width), interleaved, angle)


def _shaped_like(x: Tensor, heads: Tensor) -> Tensor:
    result = Pointwise(heads.shape, lambda *at: heads[at])
    return join_heads(result) if x.rank == 3 else result


@lowers("RotaryEmbedding")
def rotary(
    node: Node,
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = x if x.rank == 4 else split_heads(node, x, num_heads)
    width = rotary_embedding_dim or node.guards.fixed(heads.shape[3])
    if ids is not None:
        positions = listed_positions(node, ids, heads)
        return _shaped_like(x, rotated_at(node, heads, positions, cosines, sines, width, interleaved))
    width = rotated_width(node, heads, cosines, sines, width)
    tables = [algebra.aligned(node, t, (heads.shape[0], heads.shape[2], cosines.shape[-1])) for t in (cosines, sines)]
    result = rotated(heads, width, interleaved, lambda *at: [algebra.broadcast_read(table, at) for table in tables])
    return _shaped_like(x, result)


@lowers("com.microsoft.RotaryEmbedding")
def rotary_by_ids(
    node: Node,
    x: Tensor,
    ids: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    if x.rank == 3 and not (num_heads and rotary_embedding_dim):
        num_heads = node.guards.fixed(x.shape[2]) // max(2 * node.guards.fixed(cosines.shape[-1]), 1)
    heads = x if x.rank == 4 else split_heads(node, x, num_heads)
    positions = listed_positions(node, ids, heads)
    return _shaped_like(x, rotated_at(node, heads, positions, cosines, sines, rotary_embedding_dim, interleaved))
