"""Layers that carry a small state from token to token: linear attention, and the causal convolution before it."""

from collections.abc import Callable
from functools import reduce
from operator import add

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.generic.linear_attention import (
    MOST_KEY_CHANNELS,
    MOST_QUERIES,
    LinearAttention,
    linear_attention_kernel,
)
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, Buffer, Expr, Store, below, call, const, fold, guarded
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten
from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.ir.tensor import OpaqueOp, Pointwise, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.ops.activations import logistic, softplus, swish

_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}
"""Whether each has a decay, and a rate."""
_UNROLLED_TAPS = 8


def _gates(node: Node, rule: str, decay: Tensor | None, rate: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    if rule not in _RULES:
        raise Unsupported(f"the update rule {rule} is not implemented")
    decays, corrects = _RULES[rule]
    node.require(bool((decay or not decays) and (rate or not corrects)), f"the rule {rule} lacks its decay or beta")
    return decay if decays else None, rate if corrects else None


def _stored(x: Tensor, function: Callable[[Expr], Expr] = lambda value: value) -> Tensor:
    """For what every column of the state reads."""
    return Pointwise(x.shape, lambda *at: function(x[at]), stored=True)


def _recurrence(
    node: Node,
    qkv: list[Tensor],
    gates: tuple[Tensor | None, Tensor | None],
    past: Tensor | None,
    scale: float,
    state_type: np.dtype,
    window: int = 1,
    is_value_major: bool = False,
) -> list[Tensor]:
    """All by batch, token, head and channel. The state is by window, batch, head and two channels."""
    (query, key, value), (decay, rate), batch, tokens = qkv, gates, *qkv[0].shape[:2]
    (query_heads, depth), (key_heads, _), (heads, channels) = (map(node.guards.fixed, x.shape[2:]) for x in qkv)
    node.require_shape(key, (batch, tokens, key_heads, depth), "the key")
    node.require_shape(value, (batch, tokens, heads, channels), "the value")
    fits = query_heads * key_heads * heads * depth * channels > 0 and heads % key_heads == 0
    fits = fits and max(query_heads, heads) % min(query_heads, heads) == 0
    node.require(fits, "the heads of {}, {} and {} do not fit one another", query.shape, key.shape, value.shape)
    queries, factor = max(query_heads // heads, 1), scale or depth**-0.5
    if depth > MOST_KEY_CHANNELS or queries > MOST_QUERIES:
        raise Unsupported(f"{queries} queries of {depth} channels for a head are not implemented")
    order = -1 if is_value_major else 1
    state = (window, batch, heads, *(depth, channels)[::order])
    output = (batch, tokens, heads * queries, channels)
    node.require_shape(past, state, "the past state")
    query, key = _stored(query), _stored(key)
    decay = decay and _stored(algebra.aligned(node, decay, (batch, tokens, heads, depth)), lambda x: call("exp", x))
    rate = rate and algebra.aligned(node, rate, (batch, tokens, heads))

    def generate(read: Callable[..., Expr], buffers: list[Buffer]) -> list[Kernel]:
        def element(x: Tensor | None, default: float, *at: Index) -> Expr:
            if x is None or x.size == 0:
                return const(default, FLOAT32)
            return read(x, [0 if extent == 1 else place for place, extent in zip(at, x.shape, strict=True)])

        def query_at(b: Index, head: Index, token: Index, number: Index, k: Index) -> Expr:
            return element(query, 0, b, token, (head * queries + number) // max(heads // query_heads, 1), k)

        def state_stores(slot: Index, b: Index, head: Index, k: Index, channel: Index, total: Expr) -> list[Store]:
            return [Store(buffers[1], flatten((slot, b, head, *(k, channel)[::order]), state), total)]

        def stores(b: Index, head: Index, token: Index, number: Index, channel: Index, total: Expr) -> list[Store]:
            return [Store(buffers[0], flatten((b, token, head * queries + number, channel), output), total * factor)]

        task = LinearAttention(
            *(batch, heads, tokens, queries, depth, channels),
            query=query_at,
            key=lambda b, head, token, k: element(key, 0, b, token, head // (heads // key_heads), k),
            value=lambda b, head, token, channel: element(value, 0, b, token, head, channel),
            decay=lambda b, head, token, k: element(decay, 1, b, token, head, k),
            rate=(lambda b, head, token: element(rate, 0, b, token, head)) if rate else None,
            past=lambda b, head, *at: element(past, 0, window - 1, b, head, *at[::order]),
            window=window,
            state_stores=state_stores,
            stores=stores,
        )
        return [linear_attention_kernel(task, node.profile)]

    operands = list(filter(None, [query, key, value, decay, rate, past]))
    return list(OpaqueOp(operands, [(output, FLOAT32), (state, state_type)], generate).results)


def _split(node: Node, x: Tensor, heads: int, what: str) -> Tensor:
    """The last axis as heads and channels."""
    fits = x.rank > 0 and heads > 0 and node.guards.fixed(x.shape[-1]) % heads == 0
    node.require(fits, f"{what} of {{}} does not hold {heads} heads", x.shape)
    return algebra.reshape(x, (*x.shape[:-1], heads, node.guards.fixed(x.shape[-1]) // heads))


@lowers("com.microsoft.LinearAttention")
def linear_attention(
    node: Node,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    rate: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    state_window: int = 0,
    chunk_size: int = 64,
) -> list[Tensor]:
    decay, rate = _gates(node, update_rule, decay, rate)
    node.require(query.rank == key.rank == value.rank == 3, "the query, key and value must have three axes")
    query = _split(node, query, q_num_heads, "a query")
    key_heads = node.guards.fixed(key.shape[2]) // max(node.guards.fixed(query.shape[3]), 1)
    qkv = [query, _split(node, key, key_heads, "a key"), _split(node, value, kv_num_heads, "a value")]
    gates = decay and _split(node, decay, kv_num_heads, "a decay"), rate
    state_type = (past and node.declared_type(3)) or FLOAT32
    past = past if state_window or past is None else algebra.with_rank(past, past.rank + 1)
    output, state = _recurrence(node, qkv, gates, past, scale, state_type, max(state_window, 1))
    joined = algebra.reshape(output, (*output.shape[:2], ix.product(output.shape[2:])))
    return [joined, state if state_window else algebra.reshape(state, state.shape[1:])]


@lowers("com.microsoft.LinearAttentionGate")
def linear_attention_gate(
    node: Node, a: Tensor, shift: Tensor, factor: Tensor, b: Tensor | None = None
) -> list[Tensor | None]:
    for vector in (shift, factor):
        node.require_shape(vector, a.shape[-1:], "a vector by head")
    node.require_shape(b, a.shape, "b")
    decay = algebra.pointwise(node, lambda x, bias, rate: rate * softplus(x + bias), a, shift, factor)
    return [decay, b and algebra.pointwise(node, logistic, b)]


def _unit_length(node: Node, x: Tensor, epsilon: float) -> Tensor:
    squares = algebra.reduce(x, [x.rank - 1], "add", lambda value: value * value)
    return algebra.pointwise(node, lambda value, total: value / call("sqrt", total + epsilon), x, squares)


@lowers("com.microsoft.GatedDeltaNet")
def gated_delta_net(
    node: Node,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    starts: Tensor | None = None,
    decay: Tensor | None = None,
    rate: Tensor | None = None,
    past: Tensor | None = None,
    log_speed: Tensor | None = None,
    shift: Tensor | None = None,
    *capture: Tensor | None,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    beta_activation: str = "none",
    qk_l2_norm: int = 0,
    state_update_capacity: int = 0,
    chunk_size: int = 64,
) -> list[Tensor]:
    if starts or state_update_capacity or past is None:
        raise Unsupported("ragged batches, captured updates and a missing initial state are not implemented")
    activations: dict[str, Callable[..., Expr]] = {
        **dict.fromkeys(["softplus", "qwen"], lambda x, speed: -speed * softplus(x)),
        **dict.fromkeys(["sigmoid", "kda"], lambda x, speed: gate_lower_bound * logistic(speed * x)),
    }
    if gate_activation not in ("none", *activations) or beta_activation not in ("none", "sigmoid"):
        raise Unsupported(f"the activations {gate_activation} and {beta_activation} are not implemented")
    decay, rate = _gates(node, update_rule, decay, rate)
    node.require(past.rank == 4, "an initial state of {} does not have four axes", past.shape)
    batch, (heads, channels, depth) = past.shape[0], map(node.guards.fixed, past.shape[1:])
    if key is None or value is None:
        span = (node.guards.fixed(query.shape[-1]) - heads * channels) // 2
        node.require(0 < depth <= span, "a packed input of {} does not fit a state of {}", query.shape, past.shape)
        spans = (0, span, span // depth), (span, span, span // depth), (2 * span, heads * channels, heads)
        query, key, value = (
            _split(node, algebra.narrow(query, query.rank - 1, at, size), n, "a part") for at, size, n in spans
        )
    outer = query.shape[:-2]
    tokens = ix.as_size(outer[1] if len(outer) == 2 else ix.product(outer) // ix.maximum(batch, 1))
    node.require(node.guards.equal(ix.product(outer), batch * tokens), "{} tokens do not fit {}", outer, past.shape)

    def by_token(x: Tensor, *rest: Index) -> Tensor:
        rest = rest or x.shape[len(outer) :]
        node.require(node.guards.equal(x.size, batch * tokens * ix.product(rest)), "{} does not fit {}", x.shape, outer)
        return algebra.reshape(x, (batch, tokens, *rest))

    epsilon = 1e-6 if gate_activation in ("sigmoid", "kda") else 1e-12  # as on the CPU
    qkv = [_unit_length(node, by_token(x), epsilon) if qk_l2_norm else by_token(x) for x in (query, key)] + [
        by_token(value)
    ]
    decay = decay and by_token(decay, heads, depth if decay.rank == query.rank else 1)
    if decay and gate_activation != "none":
        if log_speed is None or shift is None:
            node.fail("an activated decay needs a_log and dt_bias")
        log_speed, shift = (_split(node, algebra.reshape(x, [x.size]), heads, "a vector") for x in (log_speed, shift))
        function = activations[gate_activation]
        decay = algebra.pointwise(node, lambda x, log, b: function(x + b, call("exp", log)), decay, log_speed, shift)
    rate = rate and by_token(rate, heads)
    rate = algebra.pointwise(node, logistic, rate) if rate and beta_activation == "sigmoid" else rate
    output, state = _recurrence(node, qkv, (decay, rate), algebra.with_rank(past, 5), scale, FLOAT32, 1, True)
    return [algebra.reshape(output, (*outer, *output.shape[2:])), algebra.reshape(state, past.shape)]


@lowers("com.microsoft.CausalConvWithState")
def causal_convolution(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    ndim: int = 1,
    activation: str = "none",
    dilation: int = 1,
    channels_last: int = 0,
    state_window: int = 0,
    state_channels_last: int = -1,
    **others: int,
) -> list[Tensor]:
    if ndim != 1 or activation not in ("none", "silu", "swish") or state_channels_last != -1 or any(others.values()):
        raise Unsupported("only one spatial axis, SiLU and a state in the input's layout are implemented")
    fits = weights.rank == 3 and dilation > 0 and (x.rank >= 3 if channels_last else x.rank == 3)
    node.require(fits, "weights of {} do not fit an input of {}", weights.shape, x.shape)
    axis, taps = 1 if channels_last else 2, node.guards.fixed(weights.shape[2])
    tokens, reach, across = x.shape[axis], max(taps - 1, 0) * dilation, x.shape[2:] if channels_last else x.shape[1:2]
    node.require_shape(weights, (ix.product(across), 1, max(taps, 1)), "the kernel")
    node.require_shape(bias, [ix.product(across)], "the bias")
    window, shape = max(state_window, 1), algebra.replaced(x.shape, axis, reach)
    node.require_shape(past, (window, *shape) if state_window else shape, "the past state")

    def sample(at: tuple[Index, ...], time: Index) -> Expr:
        """Time starts with the past."""
        before = const(0, FLOAT32)
        if past and reach:
            before = past[(window - 1,) * bool(state_window) + algebra.replaced(at, axis, time)]
        return guarded(below(time, reach), before, x[algebra.replaced(at, axis, time - reach)])

    def convolved(*at: Index) -> Expr:
        channel = flatten(at[2:] if channels_last else at[1:2], across)

        def term(tap: Index) -> Expr:
            return weights[channel, 0, tap] * sample(at, at[axis] + tap * dilation)

        start = bias[channel] if bias else const(0, FLOAT32)
        if taps <= _UNROLLED_TAPS:
            total = reduce(add, map(term, range(taps)), start)
        else:
            (total,) = fold(taps, [start], lambda tap, so_far: [so_far + term(tap)])
        return total if activation == "none" else swish(total)

    def remembered(slot: Index, *at: Index) -> Expr:
        seen = tokens - (window - 1 - slot)
        return guarded(below(0, seen) | below(window - 2, slot), sample(at, at[axis] + seen), 0)

    state = Pointwise((window, *shape), remembered)
    return [Pointwise(x.shape, convolved), state if state_window else algebra.reshape(state, shape)]
