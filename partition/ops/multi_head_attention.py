"""The attention operators that ONNX Runtime's transformer optimiser and quantiser write."""

from collections.abc import Callable, Sequence

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.ir.expr import Expr, below, from_index, where
from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.ir.tensor import Pointwise, Position, Shape, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.attention import (
    Adjustment,
    appended,
    attend,
    join_heads,
    scale_or_default,
    split_heads,
)
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.ops.integer_products import matmul_to_float
from onnxruntime_ep_opencl.partition.ops.transformer import plus

_LOWEST = float(np.finfo(np.float32).min)


def _kept_by(node: Node, mask: Tensor, shape: Shape) -> Callable[[Position], Expr]:
    """A mask is the lengths (which offsets may follow), the ends and then the starts, or flags for keys or pairs."""
    batch, _, queries, keys = shape
    node.require(1 <= mask.rank <= 3, "a mask of {} does not fit scores of {}", mask.shape, shape)
    if mask.rank > 1:
        flags = algebra.aligned(node, mask, (batch, keys) if mask.rank == 2 else (batch, queries, keys))
        return lambda at: flags[(at[0], *at[5 - mask.rank :])] > 0
    if node.guards.equal(mask.shape[0], batch) or node.guards.equal(mask.shape[0], 3 * batch + 2):
        return lambda at: from_index(at[3], mask.dtype) < mask[at[0]]
    node.require(node.guards.equal(mask.shape[0], 2 * batch), "a mask of {} does not fit {}", mask.shape, shape)
    return lambda at: (
        (from_index(at[3], mask.dtype) < mask[at[0]]) & (from_index(at[3], mask.dtype) >= mask[at[0] + batch])
    )


def _adjustment(
    node: Node,
    query: Tensor,
    key: Tensor,
    past: Tensor | None,
    mask: Tensor | None,
    given_bias: Tensor | None,
    *,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> Adjustment:
    shape, factor = (*query.shape[:3], key.shape[2]), scale_or_default(node, scale or None, query)
    is_kept = mask and _kept_by(node, mask, shape)
    bias = given_bias and algebra.aligned(node, given_bias, shape)

    def adjust(product: Expr, at: Position) -> Expr:
        score = product * factor + algebra.broadcast_read(bias, at) if bias else product * factor
        if is_kept:
            score = where(is_kept(at), score, score + mask_filter_value)
        if unidirectional:  # as on the CPU, the last query sees every key, even if there are more keys than queries
            is_past = below(at[3], at[2] + 1 + (past.shape[-2] if past else 0)) | below(query.shape[2] - 2, at[2])
            score = where(is_past, score, _LOWEST)
        return score

    return adjust


def _unpacked(node: Node, x: Tensor, count: int) -> list[Tensor]:
    node.require(x.rank == 5 and node.guards.equal(x.shape[3], count), f"{{}} does not pack {count} operands", x.shape)
    shape = (x.shape[0], x.shape[2], x.shape[1], x.shape[4])
    return [Pointwise(shape, lambda b, h, t, c, part=part: x[b, t, h, part, c]) for part in range(count)]


@lowers("com.microsoft.MultiHeadAttention")
def multi_head(
    node: Node,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *beam_search: Tensor | None,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> list[Tensor]:
    if any(beam_search) or node.wants(3) or (value is None and bias is not None):
        raise Unsupported("a shared cache, the scores as an output and packed inputs with a bias are not implemented")
    if key is None:
        query, key, value = _unpacked(node, query, 3)
    elif value is None:
        key, value = _unpacked(node, key, 2)
    operands, start = [], 0
    for x in (query, key, value):
        if x.rank == 3 and bias is not None:
            end = start + node.guards.fixed(x.shape[2])
            fits = bias.rank == 1 and node.guards.at_least(bias.shape[0], end)
            node.require(fits, "a bias of {} is too short", bias.shape)
            x, start = plus(node, x, algebra.narrow(bias, 0, start, end - start)), end
        operands.append(x if x.rank == 4 else split_heads(node, x, num_heads))
    query, key, value = operands[0], appended(node, past_key, operands[1]), appended(node, past_value, operands[2])
    settings = {"scale": scale, "unidirectional": unidirectional, "mask_filter_value": mask_filter_value}
    adjust = _adjustment(node, query, key, past_key, mask, attention_bias, **settings)  # type: ignore[arg-type]
    return [join_heads(attend(node, query, key, value, adjust).output), key, value]


def _self_attention(
    node: Node,
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **settings: float,
) -> list[Tensor]:
    width = node.guards.fixed(projected.shape[-1])
    sizes = list(qkv_hidden_sizes or [width // 3] * 3)
    fits = projected.rank == len(sizes) == 3 and sum(sizes) == width and min(sizes) > 0
    node.require(fits, "cannot split {} into queries, keys and values", projected.shape)
    query, key, value = (
        split_heads(node, algebra.narrow(projected, 2, sum(sizes[:part]), sizes[part]), num_heads) for part in range(3)
    )
    if past is not None:
        node.require(past.rank == 5 and node.guards.equal(past.shape[0], 2), "{} is not a past", past.shape)
        past_key, past_value = (Pointwise(past.shape[1:], lambda *at, part=part: past[(part, *at)]) for part in (0, 1))
        key, value = appended(node, past_key, key), appended(node, past_value, value)
    adjust = _adjustment(node, query, key, past, mask, bias, **settings)  # type: ignore[arg-type]
    output = join_heads(attend(node, query, key, value, adjust).output)
    if not node.wants(1):
        return [output]
    node.require(sizes[1] == sizes[2], "a present needs keys and values of one size")
    return [output, algebra.concatenate([algebra.with_rank(key, 5), algebra.with_rank(value, 5)], 0)]


def _plain(attributes: dict) -> dict:
    known = {"num_heads", "qkv_hidden_sizes", "rotary_embedding_dim", "scale", "unidirectional", "mask_filter_value"}
    for name in attributes.keys() - known:
        if attributes[name]:
            raise Unsupported(f"the attribute {name} is not implemented")
    return {name: value for name, value in attributes.items() if name in known}


@lowers("com.microsoft.Attention")
def projected_attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    **attributes: float,
) -> list[Tensor]:
    settings = _plain(attributes)
    projected = plus(node, algebra.matmul(node, x, weights), bias)
    return _self_attention(node, projected, mask, past, attention_bias, **settings)


@lowers("com.microsoft.QAttention")
def quantised_attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weights_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weights_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: float,
) -> list[Tensor]:
    settings = _plain(attributes)
    projected = matmul_to_float(node, x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    return _self_attention(node, projected, mask, past, None, **settings)
