"""Rotary position embeddings."""

from collections.abc import Callable, Sequence

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT64, Expr, cast, from_index, to_index
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.ir.tensor import Formula, Pointwise, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.attention import join_heads, rotated, rotated_width, split_heads
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers

type Positions = Callable[[Index, Index], Expr]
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
    return _rotated_by_pairs(
        node, x, lambda batch, place, _: positions(batch, place), cosines, sines, width, interleaved
    )


def _rotated_by_pairs(
    node: Node, x: Tensor, positions: Callable[..., Expr], cosines: Tensor, sines: Tensor, width: int, interleaved: int
) -> Tensor:
    """`positions` also takes the pair of channels."""
    rows = cosines.shape[0]
    node.require(cosines.rank == 2 and node.guards.at_least(rows, 1), "{} is not a table of angles", cosines.shape)

    def angle(batch: Index, place: Index, pair: Index) -> list[Expr]:
        position = positions(batch, place, pair)
        row = to_index(node.checked(position, rows, "a position is outside the table of angles"), rows)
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


def _heads(node: Node, x: Tensor, cosines: Tensor, count: int) -> Tensor:
    """Without a `count`, each head is as wide as the table's angles reach."""
    if x.rank == 3 and not count:
        count = node.guards.fixed(x.shape[2]) // max(2 * node.guards.fixed(cosines.shape[-1]), 1)
    return x if x.rank == 4 else split_heads(node, x, count)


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
    heads = _heads(node, x, cosines, num_heads if rotary_embedding_dim else 0)
    positions = listed_positions(node, ids, heads)
    return _shaped_like(x, rotated_at(node, heads, positions, cosines, sines, rotary_embedding_dim, interleaved))


@lowers("com.microsoft.MRotaryEmbedding")
def multimodal_rotary(
    node: Node,
    x: Tensor,
    ids: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """Each pair of channels takes a token's position in time, in height or in width."""
    if len(mrope_section) != 3 or mrope_layout not in (0, 1) or is_packed_batching:
        raise Unsupported("only three sections, one after the other or interleaved, are implemented")
    heads = _heads(node, x, cosines, num_heads)
    node.require_shape(ids, (3, heads.shape[0], heads.shape[2]), "position_ids")
    width = rotary_embedding_dim or node.guards.fixed(heads.shape[3])
    node.require(2 * sum(mrope_section) == width, f"sections of {mrope_section} do not fit {width} channels")
    time, height, across = mrope_section

    def position(batch: Index, place: Index, pair: Index) -> Expr:
        if mrope_layout == 0:
            stream = ix.at_least(pair, time) + ix.at_least(pair, time + height)
        else:
            last = ix.at_least(pair % 3, 2)
            stream = pair % 3 * (1 - ix.at_least(pair // 3, height + (across - height) * last))
        return ids[stream, batch, place]

    if scale != 1:
        cosines, sines = (Formula(t.shape, lambda *at, t=t: t[at] * scale) for t in (cosines, sines))
    return _shaped_like(x, _rotated_by_pairs(node, heads, position, cosines, sines, width, interleaved))
