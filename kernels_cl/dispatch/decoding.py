"""Attention of a few new tokens over a cache. On a GPU this is flash decoding, which splits a long context."""

import math
from typing import Any, NamedTuple

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import lane_of, vector_width
from onnxruntime_ep_opencl.kernels_cl.codegen.watchdog import access_cycles, parts_of
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, INT32, Buffer, Store, const, named
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.kv_cache_attention import KVCacheAttention
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_COPIED_VECTORS = {True: 1024, False: 2}  # at least, by each work-item, by whether it runs on a CPU
_SHORT_ROUNDS = 3
"""A context that takes a group no more rounds is done before a second launch would have started."""
_GROUPS_PER_UNIT = 2
_COMBINED_CHANNELS = 32


def _position(task: KVCacheAttention) -> tuple[ix.Var, ix.Var, ix.Var]:
    return ix.Var(task.batch, "batch"), ix.Var(task.heads, "head"), ix.Var(task.tokens, "token")


def _define_result(builder: KernelBuilder, task: KVCacheAttention, width: int) -> None:
    batch, head, token = _position(task)
    part, lane = ix.Var(task.channels // width, "part"), lane_of(width)
    vector = named("vector", FLOAT32, lane)
    builder.load_hook("sink", [head], task.sink(head) if task.sink else const(-math.inf, FLOAT32))
    stores = task.stores(batch, head, token, part * width + lane, vector)
    builder.store_hook("store", [batch, head, token, part], [vector], stores, lane)


def _define_cache(builder: KernelBuilder, task: KVCacheAttention, width: int) -> dict[str, Any]:
    """Define the hooks that kv_cache.cl and the kernels around it read from, and return the values that it needs."""
    batch, head, token = _position(task)
    cache_head, position = ix.Var(task.cache_heads, "cache_head"), ix.Var(task.capacity, "position")
    part, lane = ix.Var(task.channels // width, "part"), lane_of(width)
    channel, vector, product = part * width + lane, named("vector", FLOAT32, lane), named("product", FLOAT32)

    builder.load_hook("query", [batch, head, token, part], task.query(batch, head, token, channel), lane)
    pasts = []
    for name, cache in (("key", task.keys), ("value", task.values)):
        past, new = cache.past(batch, cache_head, position, channel), cache.new(batch, cache_head, token, channel)
        builder.load_hook(f"past_{name}", [batch, cache_head, position, part], past, lane)
        builder.load_hook(f"new_{name}", [batch, cache_head, token, part], new, lane)
        stores = [Store(cache.present, task.in_present(batch, cache_head, position, channel), vector)]
        builder.store_hook(f"store_{name}", [batch, cache_head, position, part], [vector], stores, lane)
        if past.op == "load" and past.attr.dtype == cache.present.dtype:
            pasts.append((past.attr, cache.present))
    builder.load_hook("cached_positions", [batch], task.cached(batch))
    builder.load_hook("dropped_positions", [batch], task.dropped(batch) if task.dropped else const(0, INT32))
    builder.load_hook("is_sound", [batch], task.is_sound(batch))
    builder.load_hook("visible_positions", [batch], task.length(batch))
    score = task.score(batch, head, token, position, product)
    builder.load_hook("score", [batch, head, token, position], score, values=[product])

    profile, vectors = builder.profile, task.batch * task.cache_heads * task.capacity * part.extent
    wanted = ix.ceil_div(vectors, _COPIED_VECTORS[profile.is_cpu] * profile.group_size)
    return {
        "task": task,
        "width": width,
        "parts": part.extent,
        "pasts": pasts if len(pasts) == 2 else [],
        "writers": ix.minimum(wanted, profile.info.compute_units),
    }


def _on_cpu(task: KVCacheAttention, profile: Profile, attends: Index) -> Kernel:
    builder, width = KernelBuilder(profile), vector_width(task.channels, profile)
    values, readers = _define_cache(builder, task, width), task.batch * task.tokens * task.heads * attends
    _define_result(builder, task, width)
    groups = readers + values["writers"]
    return builder.build("dispatch/decoding_cpu", groups, 1, name="cached_attention", readers=readers, **values)


class _Shape(NamedTuple):
    """A work-item holds `width` channels of `heads` queries, and of `keys` keys in each round."""

    width: int
    heads: int
    keys: int

    def round(self, task: KVCacheAttention, profile: Profile) -> int:
        """The keys that a group takes at once."""
        return profile.group_size // (task.channels // self.width) * self.keys

    def readers(self, task: KVCacheAttention) -> Index:
        return task.batch * task.tokens * task.cache_heads * -(-task.sharers // self.heads)


def _on_gpu(
    task: KVCacheAttention, profile: Profile, shape: _Shape, splits: Index, partial: Buffer | None, attends: Index
) -> Kernel:
    builder, readers = KernelBuilder(profile), shape.readers(task) * splits * attends
    values = _define_cache(builder, task, shape.width)
    _define_result(builder, task, 1)
    builder.limit_registers(min(profile.unit_registers // (_GROUPS_PER_UNIT * profile.group_size), 255))
    values |= {"shape": shape, "splits": splits, "partial": partial, "readers": readers}
    groups, keys = readers + values["writers"], ix.ceil_div(task.longest, splits)
    values["in_parts"] = parts_of(groups, access_cycles(2 * keys * task.channels), profile)
    return builder.build("dispatch/flash_decoding", groups, profile.group_size, name="cached_attention", **values)


def decoding_kernels(task: KVCacheAttention, profile: Profile, attends: Index) -> list[Kernel]:
    """They write the present at every size, and attend where `attends` is 1."""
    if profile.is_cpu:
        return [_on_cpu(task, profile, attends)]
    is_roomy = profile.accumulators >= 64 and profile.group_size >= 256
    width = 8 if is_roomy and task.channels % 8 == 0 else vector_width(task.channels, profile)
    heads = min(task.sharers, 1 if profile.has_fewest_registers else 4)
    short, long = _Shape(width, 1, 8 if is_roomy else 4), _Shape(width, heads, 4 if is_roomy else 2)
    full = _GROUPS_PER_UNIT * profile.info.compute_units
    is_short = ix.at_least(_SHORT_ROUNDS * short.round(task, profile), task.longest)
    is_long = attends * (1 - is_short * ix.at_least(2 * full, short.readers(task)))
    kernels = [] if is_long == 1 else [_on_gpu(task, profile, short, 1, None, attends).only_if(1 - is_long)]
    if is_long == 0:
        return kernels

    rounds, wanted = ix.ceil_div(task.longest, long.round(task, profile)), full // ix.maximum(long.readers(task), 1)
    splits, rows = ix.as_size(ix.maximum(ix.minimum(rounds, wanted), 1)), task.batch * task.tokens * task.heads
    is_split = is_long * ix.at_least(splits, 2)
    partial, builder = Buffer(FLOAT32, rows * is_split * splits * (task.channels + 2)), KernelBuilder(profile)
    _define_result(builder, task, 1)
    width = min(profile.group_size, _COMBINED_CHANNELS)
    columns = -(-task.channels // width)
    values: dict[str, Any] = {"task": task, "splits": splits, "partial": partial, "width": width, "columns": columns}
    combine = builder.build("dispatch/combine_splits", rows * is_split * columns, profile.group_size, **values)
    return [*kernels, _on_gpu(task, profile, long, splits, partial, 1).only_if(is_long), combine]
