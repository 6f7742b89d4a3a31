"""Linear attention: each head has a state of keys by values, which every token decays, corrects and reads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import lane_of, power_of_two_from, vector_width
from onnxruntime_ep_opencl.kernels_cl.codegen.watchdog import access_cycles, parts_of
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, Buffer, Expr, Store, below, guarded, named
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

type Element = Callable[..., Expr]
MOST_KEY_CHANNELS, MOST_QUERIES = 1024, 16
_STATE_REGISTERS, _COLUMNS = 32, 32


@dataclass(frozen=True)
class LinearAttention:
    """Elements are by batch, head and token, and then by what their own line says."""

    batch: Index
    heads: int
    tokens: Index
    queries: int
    """That read each head's state."""
    key_channels: int
    value_channels: int
    query: Element
    """By query and channel."""
    key: Element
    value: Element
    decay: Element
    """The factor, by key channel."""
    rate: Element | None
    """Of the delta rule. Without it, values are just added."""
    past: Element
    """By batch, head, key channel and value channel."""
    window: int
    """The states after so many of the last tokens are stored, and zeros for tokens that there are not."""
    state_stores: Callable[..., list[Store]]
    """Of a place in the window, then like `past`, and a value."""
    stores: Callable[..., list[Store]]
    """Of a batch, head, token, query, value channel, and a value."""


def linear_attention_kernel(task: LinearAttention, profile: Profile) -> Kernel:
    builder, depth = KernelBuilder(profile), task.key_channels
    width = vector_width(task.value_channels, profile) if profile.is_cpu else 1
    slices = 1 if profile.is_cpu else min(power_of_two_from(-(-depth // _STATE_REGISTERS)), profile.group_size)
    share, vectors = -(-depth // slices), task.value_channels // width
    columns = min(_COLUMNS, profile.group_size // slices, vectors) if not profile.is_cpu else 1
    batch, head, token = ix.Var(task.batch, "batch"), ix.Var(task.heads, "head"), ix.Var(task.tokens, "token")
    number, k, slot = ix.Var(task.queries, "number"), ix.Var(slices * share, "k"), ix.Var(task.window, "slot")
    column, lane = ix.Var(vectors, "column"), lane_of(width)
    channel, vector, at = column * width + lane, named("vector", FLOAT32, lane), [batch, head, token]

    def padded(value: Expr) -> Expr:
        return guarded(below(k, depth), value, 0)

    builder.load_hook("query", [*at, number, k], padded(task.query(*at, number, k)))
    builder.load_hook("key", [*at, k], padded(task.key(*at, k)))
    builder.load_hook("decay", [*at, k], padded(task.decay(*at, k)))
    builder.load_hook("value", [*at, column], task.value(*at, channel), lane)
    if task.rate:
        builder.load_hook("rate", at, task.rate(*at))
    builder.load_hook("past", [batch, head, k, column], padded(task.past(batch, head, k, channel)), lane)
    stores = task.state_stores(slot, batch, head, k, channel, vector)
    builder.store_hook("store_state", [slot, batch, head, k, column], [vector], stores, lane)
    builder.store_hook("store", [*at, number, column], [vector], task.stores(*at, number, channel, vector), lane)
    sizes: dict[str, Any] = {"width": width, "slices": slices, "share": share, "vectors": vectors, "columns": columns}
    groups = task.batch * task.heads * -(-vectors // columns)
    parts = parts_of(groups, share * (2 + task.queries) * access_cycles(slices), profile, task.tokens)
    carried = Buffer(FLOAT32, groups * slices * columns * share)
    return builder.build(
        "generic/linear_attention", groups, slices * columns, in_parts=parts, task=task, carried=carried, **sizes
    )
