"""The parts that the attention operators share. Tensors here are [batch, head, position, channel]."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxruntime_ep_opencl.kernels_cl.ir.expr import Expr, below, call, guarded, where
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.tensor import Formula, Pointwise, Position, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node

type Adjustment = Callable[[Expr, Position], Expr]
"""A change to the score at [batch, head, query, key]."""


def split_heads(node: Node, x: Tensor, heads: int) -> Tensor:
    node.require(x.rank == 3 and heads > 0, f"cannot split {{}} into {heads} heads", x.shape)
    width = node.guards.fixed(x.shape[2])
    node.require(width % heads == 0, f"cannot split {{}} into {heads} heads", x.shape)
    x = algebra.aligned(node, x, (*x.shape[:2], width))
    return algebra.transpose(algebra.reshape(x, (*x.shape[:2], heads, width // heads)), [0, 2, 1, 3])


def join_heads(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return algebra.reshape(algebra.transpose(x, [0, 2, 1, 3]), (batch, length, heads * width))


def require_alike(node: Node, first: Tensor, second: Tensor, axes: Sequence[int], what: str) -> None:
    fits = first.rank == second.rank == 4 and all(node.guards.equal(first.shape[a], second.shape[a]) for a in axes)
    node.require(fits, what + " of {} and {} do not fit", first.shape, second.shape)


def appended(node: Node, past: Tensor | None, new: Tensor) -> Tensor:
    if past is None:
        return new
    require_alike(node, past, new, (0, 1, 3), "the past and the present")
    whole = algebra.concatenate([past, new], 2)
    return Pointwise(algebra.replaced(new.shape, 2, whole.shape[2]), lambda *at: whole[at], stored=True)


def heads_per_key(node: Node, query: Tensor, key: Tensor, value: Tensor) -> int:
    require_alike(node, query, key, (0, 3), "queries and keys")
    require_alike(node, key, value, (0, 1, 2), "keys and values")
    heads, shared = node.guards.fixed(query.shape[1]), node.guards.fixed(key.shape[1])
    node.require(shared > 0 and heads % shared == 0, f"{heads} query heads cannot share {shared} key heads")
    return heads // shared


def scale_or_default(node: Node, scale: float | None, query: Tensor) -> float:
    return 1 / math.sqrt(max(node.guards.fixed(query.shape[3]), 1)) if scale is None else scale


def capped(score: Expr, softcap: float) -> Expr:
    return call("tanh", score / softcap) * softcap if softcap > 0 else score


@dataclass(frozen=True)
class Attended:
    output: Tensor
    products: Tensor
    """Of queries and keys, before any adjustment."""
    weights: Tensor


def attend(node: Node, query: Tensor, key: Tensor, value: Tensor, adjust: Adjustment) -> Attended:
    sharers = heads_per_key(node, query, key, value)

    def for_each_head(x: Tensor) -> Tensor:
        shape = (*query.shape[:2], key.shape[2], x.shape[3])
        return x if shape == x.shape else Pointwise(shape, lambda b, head, *rest: x[(b, head // sharers, *rest)])

    products = algebra.matmul(node, query, algebra.swap_last(for_each_head(key)))
    weights = algebra.softmax(Pointwise(products.shape, lambda *at: adjust(products[at], at)), [3])
    return Attended(algebra.matmul(node, weights, for_each_head(value)), products, weights)


def rotated(x: Tensor, width: int, interleaved: int, angle: Callable[[Index, Index, Index], Sequence[Expr]]) -> Tensor:
    """Rotates pairs among the first `width` channels. `angle(batch, position, pair)` is the cosine and the sine."""
    half = width // 2

    def element(batch: Index, head: Index, position: Index, channel: Index) -> Expr:
        pair, side = (channel // 2, channel % 2) if interleaved else (channel % half, channel // half)
        partner = pair * 2 + 1 - side if interleaved else (channel + half) % width
        cosine, sine = angle(batch, position, pair)
        own, other = x[batch, head, position, channel], x[batch, head, position, partner] * sine
        return guarded(below(channel, width), own * cosine + where(below(side, 1), -other, other), own)

    return Formula(x.shape, element) if width else x


def rotated_width(node: Node, x: Tensor, cosines: Tensor, sines: Tensor, asked: int) -> int:
    """How many channels of a head are rotated: `asked`, or by default all that the tables cover."""
    is_table = cosines.rank == sines.rank > 1 and all(map(node.guards.equal, cosines.shape, sines.shape))
    node.require(is_table, "the cosines {} and the sines {} do not match", cosines.shape, sines.shape)
    pairs = node.guards.fixed(cosines.shape[-1])
    width = asked or 2 * pairs
    fits = width % 2 == 0 and 0 <= width <= min(2 * pairs, node.guards.fixed(x.shape[3]))
    node.require(fits, f"cannot rotate {width} channels of {{}} with a table of {{}}", x.shape, cosines.shape)
    return width
