"""Attention over a cache of keys and values, which the same launch extends. It is built for decoding."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import lane_of, vector_width
from onnxruntime_ep_opencl.kernels_cl.dispatch.attention import attention_kernels
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    FLOAT32,
    INT32,
    TRUE,
    Arithmetic,
    Buffer,
    Expr,
    Store,
    call,
    cast,
    const,
    from_index,
    load,
    named,
    where,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.attention import WIDEST_HEAD, Attention
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

Element = Callable[[Index, Index, Index, Index], Expr]
"""By batch, head, position and channel."""
_FEW_TOKENS = 64
_COPIED_VECTORS = {True: 1024, False: 2}  # by each work-item, by whether it runs on a CPU


@dataclass(frozen=True)
class Cache:
    past: Element
    new: Element
    present: Buffer


@dataclass(frozen=True)
class KVCacheAttention:
    batch: Index
    heads: int
    cache_heads: int
    tokens: Index
    channels: int
    capacity: Index
    """The positions in the present."""
    longest: Index
    """No `length` is greater."""
    query: Element
    keys: Cache
    values: Cache
    cached: Callable[[Index], Expr]
    """How many positions of the past are in use, by batch. The new tokens follow them."""
    length: Callable[[Index], Expr]
    """How many positions can be attended to, by batch."""
    dropped: Callable[[Index], Expr] | None
    """How many of the oldest positions the present leaves out, by batch."""
    is_sound: Callable[[Index], Expr]
    """False where those stand in for values out of range. The cache is then left alone."""
    window: int
    """How many positions a token sees, itself included; all earlier ones if this is not positive."""
    score: Callable[[Index, Index, Index, Index, Expr], Expr]
    sink: Callable[[Index], Expr] | None
    """One more score for each head, whose value is zero."""
    output: Buffer
    arithmetic: Arithmetic


def fits_head(channels: int, profile: Profile) -> bool:
    return 0 < channels // vector_width(channels, profile) <= (256 if profile.is_cpu else profile.group_size)


def kv_cache_attention_kernels(task: KVCacheAttention, profile: Profile) -> list[Kernel]:
    """A long prompt is attended to in tiles, by a second launch that reads the present."""
    can_tile = task.sink is None and task.dropped is None and task.channels <= WIDEST_HEAD
    many = ix.at_least(task.tokens, _FEW_TOKENS + 1) if can_tile else 0
    tiled = [] if many == 0 else attention_kernels(_over_present(task), profile)
    return [_extending(task, profile, 1 - many), *(kernel.only_if(many) for kernel in tiled)]


def _in_present(task: KVCacheAttention, *position: Index) -> Index:
    return ix.flatten(position, (task.batch, task.cache_heads, task.capacity, task.channels))


def _output(
    task: KVCacheAttention, batch: Index, head: Index, token: Index, channel: Index, value: Expr
) -> list[Store]:
    shape = (task.batch, task.tokens, task.heads, task.channels)
    return [Store(task.output, ix.flatten((batch, token, head, channel), shape), value)]


def _over_present(task: KVCacheAttention) -> Attention:
    def present(cache: Cache) -> Callable[[Index, Index, Index], Expr]:
        def element(row: Index, position: Index, channel: Index) -> Expr:
            batch, head = row // task.heads, row % task.heads // (task.heads // task.cache_heads)
            value = load(cache.present, _in_present(task, batch, head, position, channel))
            return where(from_index(position) < task.length(batch), value, 0)  # the rest may never have been written

        return element

    def score(row: Index, token: Index, position: Index, product: Expr) -> Expr:
        batch, place = row // task.heads, from_index(position, INT32)
        end = cast(call("min", task.cached(batch) + from_index(token + 1), task.length(batch)), INT32)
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
        stores=lambda row, *rest: _output(task, row // task.heads, row % task.heads, *rest),
        zero_if_undefined=False,
        arithmetic=task.arithmetic,
    )


def _extending(task: KVCacheAttention, profile: Profile, attends: Index) -> Kernel:
    builder, width = KernelBuilder(profile), vector_width(task.channels, profile)
    batch, token, position = (
        ix.Var(task.batch, "batch"),
        ix.Var(task.tokens, "token"),
        ix.Var(task.capacity, "position"),
    )
    head, cache_head = ix.Var(task.heads, "head"), ix.Var(task.cache_heads, "cache_head")
    part, lane = ix.Var(task.channels // width, "part"), lane_of(width)
    channel, vector, product = part * width + lane, named("vector", FLOAT32, lane), named("product", FLOAT32)

    builder.load_hook("query", [batch, head, token, part], task.query(batch, head, token, channel), lane)
    pasts = []
    for name, cache in (("key", task.keys), ("value", task.values)):
        past = cache.past(batch, cache_head, position, channel)
        builder.load_hook(f"past_{name}", [batch, cache_head, position, part], past, lane)
        builder.load_hook(
            f"new_{name}", [batch, cache_head, token, part], cache.new(batch, cache_head, token, channel), lane
        )
        stores = [Store(cache.present, _in_present(task, batch, cache_head, position, channel), vector)]
        builder.store_hook(f"store_{name}", [batch, cache_head, position, part], [vector], stores, lane)
        if past.op == "load" and past.attr.dtype == cache.present.dtype:
            pasts.append((past.attr, cache.present))
    builder.load_hook("cached_positions", [batch], task.cached(batch))
    builder.load_hook("dropped_positions", [batch], task.dropped(batch) if task.dropped else const(0, INT32))
    builder.load_hook("is_sound", [batch], task.is_sound(batch))
    builder.load_hook("visible_positions", [batch], task.length(batch))
    score = task.score(batch, head, token, position, product)
    builder.load_hook("score", [batch, head, token, position], score, values=[product])
    builder.load_hook("sink", [head], task.sink(head) if task.sink else const(-math.inf, FLOAT32))
    builder.store_hook(
        "store", [batch, head, token, part], [vector], _output(task, batch, head, token, channel, vector), lane
    )

    rows = task.batch * task.tokens * task.heads * attends
    copied = task.batch * task.cache_heads * task.capacity * part.extent
    share = _COPIED_VECTORS[profile.is_cpu] * profile.group_size
    return builder.build(
        "dispatch/kv_cache_attention",
        rows + ix.ceil_div(copied, share),
        profile.group_size,
        name="cached_attention",
        task=task,
        rows=rows,
        copied=copied,
        share=share,
        width=width,
        parts=part.extent,
        pasts=pasts if len(pasts) == 2 else [],
    )
