"""Attention over a cache of keys and values, which the same launch extends."""

from collections.abc import Callable
from dataclasses import dataclass

from onnxruntime_ep_opencl.kernels_cl.ir.expr import Arithmetic, Buffer, Expr, Store
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten

type Element = Callable[[Index, Index, Index, Index], Expr]
"""By batch, head, position and channel."""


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

    @property
    def sharers(self) -> int:
        """The query heads of one head of the cache."""
        return self.heads // self.cache_heads

    def in_present(self, *position: Index) -> Index:
        return flatten(position, (self.batch, self.cache_heads, self.capacity, self.channels))

    def stores(self, batch: Index, head: Index, token: Index, channel: Index, value: Expr) -> list[Store]:
        shape = (self.batch, self.tokens, self.heads, self.channels)
        return [Store(self.output, flatten((batch, token, head, channel), shape), value)]
