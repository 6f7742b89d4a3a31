"""Mixtures of experts, with dense or quantised weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.dispatch.experts import MOST_EXPERTS, Experts, Matrix, experts_kernels
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, Expr, Store, const, where
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import unflatten
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Norm
from onnxruntime_ep_opencl.kernels_cl.specs.matmul_nbits import TILE, tiled
from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.ir.tensor import (
    Constant,
    Formula,
    RootMeanSquareNormed,
    TemplateOp,
    Tensor,
    as_data,
)
from onnxruntime_ep_opencl.partition.oplib.quantisation import UINT8
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.ops.activations import ACTIVATIONS, swish, tanh_gelu
from onnxruntime_ep_opencl.partition.ops.block_weights import block_readers, unpacked

_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": ACTIVATIONS["Relu"],
    "gelu": tanh_gelu,
    "silu": swish,
    "identity": lambda x: x,
}


class _Layer(NamedTuple):
    """One projection of every expert, as the node has it."""

    weights: Any
    bias: Tensor | None
    scales: Any = None
    zero_points: Any = None
    bits: int = 0
    block_size: int = 0


@dataclass(frozen=True)
class _Projection:
    """The `columns` of each expert's rows in a `layer`."""

    layer: _Layer
    columns: range
    tables: Sequence[Tensor]
    block_size: int = 0

    def matrix(self, read: Callable[..., Expr]) -> Matrix:
        if self.layer.bits:
            return block_readers(self.tables, read, self.layer.bits, self.block_size)
        count = len(self.columns)
        return lambda column, k: read(self.tables[0], (*self._place(column // count, column % count), k))

    def _place(self, expert: Index, column: Index) -> tuple[Index, Index]:
        return expert, self.columns.start + column * self.columns.step

    def bias(self, read: Callable[..., Expr], expert: Index, column: Index) -> Expr:
        return read(self.layer.bias, self._place(expert, column)) if self.layer.bias else const(0, FLOAT32)


def _projection(node: Node, layer: _Layer, shape: tuple[int, int, int], columns: range) -> _Projection:
    """`shape` is that of the layer's unpacked weights."""
    (count, rows, depth), bits = shape, layer.bits
    node.require_shape(layer.bias, (count, rows), "a bias")
    node.require_shape(layer.weights, (count, rows, depth * bits // 8) if bits else shape, "a layer of the experts")
    if not bits:
        return _Projection(layer, columns, [layer.weights])
    is_blockwise = layer.scales.rank == 3
    blocks = ix.static(layer.scales.shape[2]) if is_blockwise else 1
    node.require_shape(layer.scales, (count, rows, blocks)[: 2 + is_blockwise], "a layer's scales")
    block_size = layer.block_size if blocks > 1 and layer.block_size else depth // max(blocks, 1)
    node.require(blocks * block_size == depth, f"scales of {{}} do not fit a depth of {depth}", layer.scales.shape)
    if block_size % TILE or (blocks > 1 and block_size.bit_count() > 1) or len(columns) % TILE:
        raise Unsupported("quantised experts whose sizes are not multiples of 16 are not implemented")

    def table(source: Constant, length: int, dtype: np.dtype, change: Callable[[np.ndarray], np.ndarray]) -> Tensor:
        def make(array: np.ndarray) -> np.ndarray:
            own = change(array).reshape(count, rows, length)[:, columns.start : columns.stop : columns.step]
            return tiled(own.reshape(-1, length))

        tiled_shape = count * len(columns) // TILE, length, TILE
        return as_data(source.transformed(("experts", columns, bits), tiled_shape, make, dtype))

    words = table(layer.weights, depth * bits // 32, np.dtype(np.uint32), lambda array: array.view(np.uint32))
    scales = table(layer.scales, blocks, layer.scales.stored_type, lambda array: array)
    zeros: Tensor = Formula(scales.shape, lambda *_: const(2 ** (bits - 1), FLOAT32))
    if layer.zero_points:
        *outer, fields = layer.scales.shape
        node.require_shape(layer.zero_points, (*outer, -(-fields * bits // 8)), "a layer's zero points")
        zeros = table(
            layer.zero_points,
            blocks,
            UINT8,
            lambda array: unpacked(array.reshape(math.prod(outer), -1), bits)[:, :fields],
        )
    if blocks == 1:  # kernels take blocks whose size is a power of two
        block_size = depth & -depth
        scales, zeros = (_repeated(tensor, depth // block_size) for tensor in (scales, zeros))
    return _Projection(layer, columns, [words, scales, zeros], block_size)


def _repeated(table: Tensor, blocks: int) -> Tensor:
    return Formula((table.shape[0], blocks, TILE), lambda tile, _, place: table[tile, 0, place])


def _activation(
    has_third: bool,
    *,
    activation_type: str = "relu",
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    **others: Any,
) -> tuple[Callable[..., Expr], int]:
    """The function of one sum or of the gate's and the linear one, and how the first layer holds those two."""
    for name, setting in others.items():
        if setting:
            raise Unsupported(f"the attribute {name} is not implemented")

    def swiglu(gate: Expr, linear: Expr) -> Expr:
        if swiglu_limit < math.inf:
            gate, linear = (where(x > swiglu_limit, swiglu_limit, x) for x in (gate, linear))
            linear = where(linear < -swiglu_limit, -swiglu_limit, linear)
        return swish(gate, activation_alpha) * (linear + activation_beta)

    if activation_type == "swiglu" and swiglu_fusion in ((0,) if has_third else (1, 2)):
        return swiglu, swiglu_fusion
    if activation_type not in _ACTIVATIONS:
        raise Unsupported(f"this form of the activation {activation_type} is not implemented")
    function = _ACTIVATIONS[activation_type]
    return (lambda gate, linear: function(gate) * linear) if has_third else function, 0


def _mixture(
    node: Node,
    x: Tensor,
    scores: Tensor,
    mixing: Tensor | None,
    layers: Sequence[_Layer],
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    **attributes: Any,
) -> Tensor:
    up, down, third = layers
    function, fusion = _activation(third.weights is not None, **attributes)
    shapes = up.weights.shape, down.weights.shape
    node.require(up.weights.rank == down.weights.rank == 3, "weights of {} and {} are not those of experts", *shapes)
    count, rows, width = map(node.guards.fixed, (*shapes[0][:2], shapes[1][1]))
    if count > MOST_EXPERTS or not rows * width:
        raise Unsupported(f"{count} experts of {rows} by {width} weights are not implemented")
    node.require(0 < k <= count, f"{k} of {count} experts cannot be chosen")
    outer, inner = x.shape[:-1], rows // 2 if fusion else rows
    halves = {0: [range(rows)], 1: [range(0, rows, 2), range(1, rows, 2)], 2: [range(inner), range(inner, rows)]}
    first = [_projection(node, up, (count, inner * len(halves[fusion]), width), part) for part in halves[fusion]]
    if third.weights:
        first.append(_projection(node, third, (count, inner, width), range(inner)))
    second = _projection(node, down, (count, width, inner), range(width))
    node.require_shape(x, (*outer, width), "the input")
    for table in (scores, mixing):
        node.require_shape(table, (ix.product(outer), count), "the router's output")
    normed = x if isinstance(x, RootMeanSquareNormed) and up.bits else None
    x = normed.x if normed else x

    def generate(read: Callable[..., Expr], stores: Callable[..., list[Store]]) -> list[Kernel]:
        def activation(expert: Index, column: Index, sums: Sequence[Expr]) -> Expr:
            return function(*(total + part.bias(read, expert, column) for total, part in zip(sums, first, strict=True)))

        task = Experts(
            *(ix.as_size(ix.product(outer)), count, k, width, inner),
            x=lambda token, at: read(x, (*unflatten(token, outer), at)),
            norm=Norm(lambda at: read(normed.gain, [at]), normed.epsilon) if normed else None,
            score=lambda *at: read(scores, at),
            mixing=(lambda *at: read(mixing, at)) if mixing else None,
            normalises=bool(normalize_routing_weights),
            first=[part.matrix(read) for part in first],
            activation=activation,
            second=second.matrix(read),
            bias=(lambda *at: second.bias(read, *at)) if down.bias else None,
            stores=lambda token, column, value: stores((*unflatten(token, outer), column), value),
            arithmetic=node.precision,
        )
        return experts_kernels(task, node.profile)

    tables = [table for part in (*first, second) for table in (*part.tables, part.layer.bias)]
    return TemplateOp(
        (*outer, width), FLOAT32, list(filter(None, [x, normed and normed.gain, scores, mixing, *tables])), generate
    )


@lowers("com.microsoft.MoE")
def mixture_of_experts(node: Node, x: Tensor, scores: Tensor, *rest: Tensor | None, **attributes: Any) -> Tensor:
    """The inputs go on with weights and a bias for each of two or three layers."""
    rest = (*rest, *[None] * 6)
    return _mixture(node, x, scores, None, [_Layer(rest[at], rest[at + 1]) for at in (0, 2, 4)], **attributes)


@lowers("com.microsoft.QMoE")
def quantised_mixture_of_experts(
    node: Node,
    x: Tensor,
    scores: Tensor,
    *rest: Tensor | None,
    expert_weight_bits: int = 4,
    block_size: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    accuracy_level: int = 0,
    **attributes: Any,
) -> Tensor:
    """The inputs go on with weights, scales and a bias for each of three layers, their zero points, and the mixing."""
    rest, layers = (*rest, *[None] * 13), []
    for number in range(3):
        weights, scales, bias = rest[3 * number : 3 * number + 3]
        bits = attributes.pop(f"fc{number + 1}_expert_weight_bits", expert_weight_bits)
        layers.append(_Layer(weights, bias, scales, rest[9 + number], bits, block_size))
    present = [layer for layer in layers if layer.weights]
    parts = [part for layer in present for part in (layer.weights, layer.scales, layer.zero_points or layer.scales)]
    is_plain = quant_type == "int" and weights_prepacked != 1 and not any(rest[13:])
    if not (is_plain and all(isinstance(part, Constant) for part in parts)) or {x.bits for x in present} - {2, 4, 8}:
        raise Unsupported("only constant integer weights of 2, 4 or 8 bits are implemented")
    if len(present) == 3 and (layers[2].bits, layers[2].scales.shape) != (layers[0].bits, layers[0].scales.shape):
        raise Unsupported("gate and up projections that are quantised differently are not implemented")
    if not rest[12]:
        attributes["normalize_routing_weights"] = 1  # as on the CPU, whatever the attribute says
    return _mixture(node, x, scores, rest[12], layers, **attributes)
