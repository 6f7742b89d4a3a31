"""Attention with a key-value cache, as decoder models for ONNX Runtime have it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.dispatch.kv_cache_attention import fits_head, kv_cache_attention_kernels
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, INT64, Buffer, Expr, call, cast, const, equal, from_index
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten
from onnxruntime_ep_opencl.kernels_cl.specs.kv_cache_attention import Cache, KVCacheAttention
from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.ir.tensor import Formula, Input, OpaqueOp, Pointwise, Tensor, picked
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.attention import (
    capped,
    heads_per_key,
    require_alike,
    scale_or_default,
    split_heads,
)
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.ops.rotary import listed_positions, rotated_at
from onnxruntime_ep_opencl.partition.ops.transformer import rms_norm

_DEFAULTS = {"causal": 1, "k_quant_type": "NONE", "v_quant_type": "NONE"}
"""Of the attributes that are not implemented; the rest default to 0."""


def _heads(
    node: Node, query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, shared: int
) -> list[Tensor]:
    if key is not None and value is not None:
        return [split_heads(node, x, count) for x, count in ((query, heads), (key, shared), (value, shared))]
    node.require(heads > 0 and shared > 0, "the numbers of heads must be positive")
    packed = split_heads(node, query, heads + 2 * shared)
    return [algebra.narrow(packed, 1, *span) for span in ((0, heads), (heads, shared), (heads + shared, shared))]


def _with_channels(past: Tensor, channels: int) -> Tensor:
    """Builders declare the head size of a cache by a name. Aligned loads need it as a number in the address."""
    if not isinstance(past, Input) or past.shape[3] == channels:
        return past
    shape = (*past.shape[:3], channels)
    return Formula(shape, lambda *at: past[0, 0, 0, flatten(at, shape)])


class _Lengths(NamedTuple):
    """One value for each text. `KVCacheAttention` describes all but the first."""

    earlier: Tensor
    """The tokens before this run."""
    cached: Tensor
    length: Tensor
    dropped: Tensor
    is_sound: Tensor


def _lengths(node: Node, last_positions: Tensor, query: Tensor, total: Index, past: Index, window: int) -> _Lengths:
    """All layers read them from one table, so that no layer's arguments change from token to token."""
    batch, _, tokens, _ = query.shape
    node.require(node.guards.equal(last_positions.size, batch), "seqlens_k needs one value for each of {}", [batch])
    table = node.shared(_table_of_lengths, last_positions, tokens, total, past, window)

    def column(number: int) -> Tensor:
        return Formula([batch], lambda b: table[b, number])

    return _Lengths(*map(column, range(len(_Lengths._fields))))


def _table_of_lengths(node: Node, positions: Tensor, tokens: Index, total: Index, past: Index, window: int) -> Tensor:
    """With a `window`, the cache drops its oldest positions whenever it is full, down to the size of the window."""
    batch = positions.size
    last = algebra.reshape(positions, [batch])

    def each(element: Callable[[Index], Expr]) -> Tensor:
        return Formula([batch], element)

    def evicted(count: Expr) -> Expr:
        if not window:
            return const(0, INT64)
        step = from_index(past - window + 1)
        return (call("max", count - from_index(past), 0) + step - 1) / step * step

    whole = each(lambda b: node.checked(last[b], total, "seqlens_k exceeds the total length") + 1)
    earlier = each(lambda b: call("max", whole[b] - from_index(tokens), 0))
    claimed = each(lambda b: earlier[b] - evicted(earlier[b]))
    cached = each(lambda b: node.checked(claimed[b], past + 1, "seqlens_k exceeds the past"))
    columns = _Lengths(
        earlier,
        cached,
        length=each(lambda b: whole[b] - evicted(earlier[b])),
        dropped=each(lambda b: evicted(whole[b]) - evicted(earlier[b])),
        is_sound=each(lambda b: equal(whole[b] - 1, cast(last[b], INT64)) & equal(cached[b], claimed[b])),
    )

    def element(b: Index, number: Index) -> Expr:
        return picked([cast(column[b], INT64) for column in columns], number)

    return Pointwise((batch, len(columns)), element, stored=True)


def _normalised(node: Node, x: Tensor, gain: Tensor | None, epsilon: float) -> Tensor:
    if gain is None:
        return x
    normed = rms_norm(node, x, gain, epsilon=epsilon)[0]
    return Pointwise(x.shape, lambda *at: normed[at], stored=True)


def _in_place(node: ir.Node) -> dict[int, int]:
    """A cache that drops positions moves the others, which would overwrite what is still being read."""
    return {} if node.attributes.get_int("sliding_window_cache") else {1: 3, 2: 4}


@lowers("com.microsoft.GroupQueryAttention", in_place=_in_place)
def group_query_attention(
    node: Node,
    query: Tensor,
    given_key: Tensor | None,
    given_value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_gain: Tensor | None = None,
    key_gain: Tensor | None = None,
    *other_inputs: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    sliding_window_cache: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    **others: Any,
) -> list[Tensor]:
    for name, setting in others.items():
        if setting != _DEFAULTS.get(name, 0):
            raise Unsupported(f"the attribute {name} is not implemented")
    if key_scale or value_scale or any(x and x.dtype != FLOAT32 for x in (query, past_key)):
        raise Unsupported("a quantised cache is not implemented")
    if any(other_inputs) or node.wants(3) or (sliding_window_cache and bias):
        raise Unsupported("padded chunks, the scores as an output, and a bias on a windowed cache are not implemented")
    query, key, value = _heads(node, query, given_key, given_value, num_heads, kv_num_heads)
    heads_per_key(node, query, key, value)
    if not node.guards.equal(key.shape[2], query.shape[2]):
        raise Unsupported("another number of new keys than of queries is not implemented")
    require_alike(node, query, value, (2, 3), "queries and values")
    batch, _, tokens, _ = query.shape
    channels, factor = node.guards.fixed(query.shape[3]), scale_or_default(node, scale or None, query)
    if not fits_head(channels, node.profile):
        raise Unsupported(f"heads of {channels} channels are not implemented")
    past_key, past_value = (
        x or algebra.full((batch, kv_num_heads, 0, channels), 0, FLOAT32) for x in (past_key, past_value)
    )
    require_alike(node, past_key, key, (0, 1, 3), "the past and the present")
    require_alike(node, past_key, past_value, range(4), "past keys and values")
    past_key, past_value = _with_channels(past_key, channels), _with_channels(past_value, channels)
    node.require(node.guards.equal(total_length.size, 1), "the total length is not one number")
    (total,) = node.sizes(total_length)
    fits = node.guards.at_least(total, tokens) and node.guards.at_least(total, 1)
    node.require(fits, "a total length of {} does not fit queries of {}", [total], query.shape)
    capacity = ix.as_size(ix.maximum(total, past_key.shape[2]))
    window = local_window_size if sliding_window_cache else 0
    if sliding_window_cache:
        capacity = past_key.shape[2]
        fits = window > 0 and node.guards.at_least(capacity, window)
        node.require(fits, f"a cache of {{}} does not hold a window of {window}", past_key.shape)
    lengths = _lengths(node, last_positions, query, total, past_key.shape[2], window)

    query = _normalised(node, query, query_gain, q_norm_epsilon or qk_norm_epsilon)
    key = _normalised(node, key, key_gain, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if cosines is None or sines is None:
            node.fail("do_rotary needs the cosines and the sines")
        places = (
            listed_positions(node, position_ids, query)
            if position_ids
            else lambda b, s: lengths.earlier[b] + from_index(s)
        )
        query, key = (rotated_at(node, x, places, cosines, sines, 0, rotary_interleaved) for x in (query, key))
    if bias is not None:
        fits = bias.rank == 4 and node.guards.at_least(bias.shape[3], total)
        node.require(fits, "a bias of {} does not fit a total length of {}", bias.shape, [total])
        bias = algebra.aligned(node, bias, (batch, num_heads, tokens, bias.shape[3]))
    if sinks or smooth_softmax == 1:
        sinks = algebra.expand(node, sinks or algebra.scalar(0, FLOAT32), [num_heads])

    def generate(read: Callable[..., Expr], buffers: list[Buffer]) -> list[Kernel]:
        def elements(x: Tensor) -> Callable[..., Expr]:
            return lambda *at: const(0, FLOAT32) if x.size == 0 else read(x, at)

        def score(b: Index, head: Index, token: Index, position: Index, product: Expr) -> Expr:
            result = capped(product * factor, softcap)
            return result + read(bias, (b, head, token, position)) if bias else result

        task = KVCacheAttention(
            batch,
            num_heads,
            kv_num_heads,
            tokens,
            channels,
            capacity,
            longest=ix.as_size(total),
            query=elements(query),
            keys=Cache(elements(past_key), elements(key), buffers[1]),
            values=Cache(elements(past_value), elements(value), buffers[2]),
            cached=elements(lengths.cached),
            length=elements(lengths.length),
            dropped=elements(lengths.dropped) if window else None,
            is_sound=elements(lengths.is_sound),
            window=local_window_size,
            score=score,
            sink=elements(sinks) if sinks else None,
            output=buffers[0],
            arithmetic=node.precision,
        )
        return kv_cache_attention_kernels(task, node.profile)

    present = ((batch, kv_num_heads, capacity, channels), node.declared_type(0) or FLOAT32)
    operands = [query, key, value, past_key, past_value, *lengths, *filter(None, [bias, sinks])]
    output = ((batch, tokens, num_heads * channels), present[1] if node.precision == "fp16" else FLOAT32)
    return list(OpaqueOp(operands, [output, present, present], generate).results)
