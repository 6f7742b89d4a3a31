"""ONNX's Attention."""

import math

from onnxruntime_ep_opencl.kernels_cl.ir.expr import BOOL, TRUE, Expr, below, cast, from_index, guarded, where
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.tensor import Formula, Pointwise, Position, Shape, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.attention import (
    appended,
    attend,
    capped,
    join_heads,
    scale_or_default,
    split_heads,
)
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers


def _padded_mask(node: Node, mask: Tensor, shape: Shape) -> Tensor:
    """The mask with four axes. Keys that it does not reach are hidden."""
    fits = 0 < mask.rank <= 4 and node.guards.at_least(shape[3], mask.shape[-1])
    node.require(fits, "a mask of {} does not fit scores of {}", mask.shape, shape)
    reach = shape[3] if node.guards.equal(shape[3], mask.shape[-1]) else mask.shape[-1]
    given = algebra.aligned(node, algebra.with_rank(mask, 4), (*shape[:3], reach))
    hidden = False if mask.dtype == BOOL else -math.inf
    return Formula((*given.shape[:3], shape[3]), lambda *at: guarded(below(at[3], reach), given[at], hidden))


@lowers("Attention")
def attention(
    node: Node,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    given_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Tensor]:
    node.require_kind(query, "f")
    node.require((past_key is None) == (past_value is None), "past keys and past values must be given together")
    is_joined = query.rank == 3
    if is_joined:
        query = split_heads(node, query, q_num_heads)
        key, value = split_heads(node, key, kv_num_heads), split_heads(node, value, kv_num_heads)
    node.require(query.rank == key.rank == 4, "queries of {} and keys of {} do not fit", query.shape, key.shape)
    key, value = appended(node, past_key, key), appended(node, past_value, value)
    shape, factor = (*query.shape[:3], key.shape[2]), scale_or_default(node, scale, query)
    mask = given_mask and _padded_mask(node, given_mask, shape)
    if lengths is not None:
        node.require(lengths.rank == 1 and past_key is None, "lengths must be a vector, and exclude a past")
        lengths = algebra.aligned(node, lengths, shape[:1])
    ahead = 0 if is_causal else right_window_size

    def is_visible(*at: Index) -> Expr:
        result = mask[at] if mask and mask.dtype == BOOL else TRUE
        if lengths is not None:
            distance = from_index(at[3] - at[2] + shape[2]) - lengths[at[0]]
            result &= from_index(at[3]) < lengths[at[0]]
            result &= distance <= ahead if ahead >= 0 else TRUE
            return result & (distance >= -left_window_size if left_window_size >= 0 else TRUE)
        own = at[2] + (past_key.shape[2] if past_key else 0)
        result &= below(at[3], own + ahead + 1) if ahead >= 0 else TRUE
        return result & (below(own - left_window_size, at[3] + 1) if left_window_size >= 0 else TRUE)

    def adjust(product: Expr, at: Position) -> Expr:
        score = capped(product * factor, softcap)
        score = score + cast(mask[at], score.dtype) if mask and mask.dtype != BOOL else score
        return where(is_visible(*at), score, -math.inf)

    attended = attend(node, query, key, value, adjust)
    output, weights, products = attended.output, attended.weights, attended.products
    if mask or lengths or left_window_size >= 0:

        def counts(*at: Index) -> Expr:
            is_finite = ~(cast(mask[at], query.dtype) <= -math.inf) if mask and mask.dtype != BOOL else TRUE
            return cast(is_visible(*at) & is_finite, query.dtype)

        rows = (shape[0] if lengths or not mask else mask.shape[0], mask.shape[1] if mask else 1, *shape[2:])
        sees_any = algebra.reduce_terms(rows, [3], "max", counts)
        output, weights = (_zero_unless(sees_any, tensor) for tensor in (output, weights))

    def shown(*at: Index) -> Expr:
        scaled = products[at] * factor
        return [scaled, capped(scaled, softcap), adjust(products[at], at), weights[at]][qk_matmul_output_mode]

    node.require(0 <= qk_matmul_output_mode <= 3, "qk_matmul_output_mode must be 0, 1, 2 or 3")
    return [join_heads(output) if is_joined else output, key, value, *[Pointwise(shape, shown)] * node.wants(3)]


def _zero_unless(sees_any: Tensor, x: Tensor) -> Tensor:
    """A query that can see no key gives zeros."""
    return Pointwise(x.shape, lambda *at: where(sees_any[at] > 0, x[at], 0))
