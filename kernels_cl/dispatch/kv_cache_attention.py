"""Chooses the kernels of attention over a cache: decoding for a few tokens, and flash attention for a prompt."""

import math
from collections.abc import Callable

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import vector_width
from onnxruntime_ep_opencl.kernels_cl.dispatch.attention import attention_kernels
from onnxruntime_ep_opencl.kernels_cl.dispatch.decoding import decoding_kernels
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    INT32,
    TRUE,
    Expr,
    call,
    cast,
    from_index,
    load,
    where,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.attention import WIDEST_HEAD, Attention
from onnxruntime_ep_opencl.kernels_cl.specs.kv_cache_attention import Cache, KVCacheAttention
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_FEW_TOKENS = 64


def fits_head(channels: int, profile: Profile) -> bool:
    return 0 < channels // vector_width(channels, profile) <= (256 if profile.is_cpu else profile.group_size)


def kv_cache_attention_kernels(task: KVCacheAttention, profile: Profile) -> list[Kernel]:
    """A long prompt is attended to in tiles, by a second launch that reads the present."""
    can_tile = task.sink is None and task.dropped is None and task.channels <= WIDEST_HEAD
    many = ix.at_least(task.tokens, _FEW_TOKENS + 1) if can_tile else 0
    tiled = [] if many == 0 else attention_kernels(_over_present(task), profile)
    return [*decoding_kernels(task, profile, 1 - many), *(kernel.only_if(many) for kernel in tiled)]


def _over_present(task: KVCacheAttention) -> Attention:
    def present(cache: Cache) -> Callable[[Index, Index, Index], Expr]:
        def element(row: Index, position: Index, channel: Index) -> Expr:
            batch, head = row // task.heads, row % task.heads // task.sharers
            value = load(cache.present, task.in_present(batch, head, position, channel))
            return where(from_index(position) < task.length(batch), value, 0)  # the rest may never have been written

        return element

    def visible(row: Index, token: Index) -> Expr:
        batch = row // task.heads
        return cast(call("min", task.cached(batch) + from_index(token + 1), task.length(batch)), INT32)

    def score(row: Index, token: Index, position: Index, product: Expr) -> Expr:
        batch, place = row // task.heads, from_index(position, INT32)
        end = visible(row, token)
        is_seen = (place < end) & (place >= end - task.window if task.window > 0 else TRUE)
        return where(is_seen, task.score(batch, row % task.heads, token, position, product), -math.inf)

    return Attention(
        task.batch * task.heads,
        ix.as_size(ix.maximum(task.tokens, _FEW_TOKENS + 1)),  # so that no variant for few queries is built
        task.longest,
        task.channels,
        task.channels,
        query=lambda row, token, channel: task.query(row // task.heads, row % task.heads, token, channel),
        key=present(task.keys),
        value=present(task.values),
        score=score,
        stores=lambda row, *rest: task.stores(row // task.heads, row % task.heads, *rest),
        zero_if_undefined=False,
        arithmetic=task.arithmetic,
        sharers=task.sharers,
        visible=visible,
    )
