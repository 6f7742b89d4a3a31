"""Root-mean-square normalisation, and the normalisations that are fused with a sum or with embeddings."""

from collections.abc import Sequence

from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT32, Expr, call, cast, equal, to_index
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.ir.tensor import Pointwise, RootMeanSquareNormed, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.quantisation import dequantised
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.ops.activations import ACTIVATIONS
from onnxruntime_ep_opencl.partition.ops.reductions import mean


def plus(node: Node, x: Tensor, addend: Tensor | None) -> Tensor:
    """`addend`, if there is one, must broadcast to `x`."""
    if addend is None:
        return x
    return algebra.pointwise(node, lambda a, b: a + b, x, algebra.aligned(node, addend, x.shape))


@lowers("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    node: Node, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    axes = range(node.axis(axis, x.rank), x.rank)
    power = mean(x, axes, lambda value: value * value)
    inverse = Pointwise(power.shape, lambda *at: 1 / call("sqrt", power[at] + epsilon))
    gain = algebra.aligned(node, scale, x.shape)

    def element(*at: Index) -> Expr:
        return cast(x[at] * inverse[at], gain.dtype) * algebra.broadcast_read(gain, at)

    if len(axes) > 1 or gain.rank != 1 or x.dtype != gain.dtype:
        return [Pointwise(x.shape, element), inverse]
    result = RootMeanSquareNormed(x.shape, element)
    result.x, result.gain, result.epsilon = x, gain, epsilon
    return [result, inverse]


@lowers("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    node: Node,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = plus(node, plus(node, x, skip), bias)
    return [*node.lower_as("LayerNormalization", total, scale, shift, epsilon=epsilon), total]


@lowers("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    node: Node, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor | None]:
    if node.wants(1):
        raise Unsupported("the mean as an output is not implemented")
    total = plus(node, plus(node, x, skip), bias)
    result, inverse = rms_norm(node, total, scale, epsilon=epsilon)
    return [result, None, inverse, total]


@lowers("com.microsoft.GatedRMSNorm")
def gated_rms_norm(
    node: Node, x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    if activation not in ("silu", "swish", "sigmoid"):
        raise Unsupported(f"the activation {activation} is not implemented")
    node.require_shape(gate, x.shape, "the gate")
    channels = node.guards.fixed(scale.size)
    fits = x.rank > 0 and scale.rank == 1 and channels > 0 and node.guards.equal(x.shape[-1] % channels, 0)
    node.require(fits, "a scale of {} does not fit an input of {}", scale.shape, x.shape)
    rows, gates = (algebra.reshape(t, (*x.shape[:-1], x.shape[-1] // channels, channels)) for t in (x, gate))
    normed = rms_norm(node, rows, scale, epsilon=epsilon)[0]
    function = ACTIVATIONS["Sigmoid" if activation == "sigmoid" else "Swish"]
    return algebra.reshape(Pointwise(rows.shape, lambda *at: normed[at] * function(gates[at])), x.shape)


@lowers("com.microsoft.GatedAdd")
def gated_add(node: Node, x: Tensor, y: Tensor, gate: Tensor, gate_weight: Tensor | None = None) -> Tensor:
    if gate_weight:
        raise Unsupported("a projected gate is not implemented")
    node.require_shape(y, x.shape, "Y")
    node.require_shape(gate, (*x.shape[:-1], 1), "the gate")
    return algebra.pointwise(node, lambda a, b, share: a + b * share, x, y, gate)


def _embedded(node: Node, table: Tensor, ids: Tensor) -> Tensor:
    rows = table.shape[0]
    fits = table.rank == ids.rank == 2 and node.guards.at_least(rows, 1)
    node.require(fits, "ids of {} do not fit a table of {}", ids.shape, table.shape)
    return Pointwise(
        (*ids.shape, table.shape[1]), lambda b, s, c: table[to_index(node.checked(ids[b, s], rows), rows), c]
    )


@lowers("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    node: Node,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    total = _embedded(node, words, ids)
    if position_ids is None:
        fits = positions.rank == 2 and node.guards.at_least(positions.shape[0], ids.shape[1])
        node.require(fits, "ids of {} do not fit a table of positions of {}", ids.shape, positions.shape)
        total = plus(node, total, algebra.narrow(positions, 0, 0, ids.shape[1]))
    else:
        total = plus(node, total, _embedded(node, positions, position_ids))
    if segments is not None and segment_ids is not None:
        total = plus(node, total, _embedded(node, segments, segment_ids))
    lengths = algebra.full(ids.shape[:1], 0, INT32)
    if mask is not None:
        flags = algebra.expand(node, mask, ids.shape)
        lengths = algebra.reshape(algebra.reduce(flags, [1], "add", lambda f: cast(equal(f, 1), INT32)), ids.shape[:1])
    return [node.lower_as("LayerNormalization", total, scale, shift, epsilon=epsilon)[0], lengths, total]


@lowers("com.microsoft.QEmbedLayerNormalization")
def quantised_embed_layer_norm(
    node: Node, ids: Tensor, segment_ids: Tensor | None, *rest: Tensor, epsilon: float = 1e-12
) -> Sequence[Tensor]:
    """The inputs go on with five tables, the mask, five scales and five zero points."""
    node.require(len(rest) == 16, "every table needs a scale and a zero point")
    triples = zip(rest[:5], rest[6:11], rest[11:], strict=True)
    words, positions, segments, scale, shift = (table and dequantised(node, table, *how) for table, *how in triples)  # type: ignore[arg-type]
    return embed_layer_norm(node, ids, segment_ids, words, positions, segments, scale, shift, rest[5], epsilon=epsilon)
