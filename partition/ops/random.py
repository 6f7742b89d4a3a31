"""Random operators. An element is a hash of the seed, the number of the run and its place, so it needs no state."""

import secrets
from collections.abc import Callable, Sequence

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    BOOL,
    FLOAT32,
    Expr,
    call,
    cast,
    computed_as,
    from_index,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten
from onnxruntime_ep_opencl.partition.ir.host_values import opaque
from onnxruntime_ep_opencl.partition.ir.tensor import Pointwise, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.ops.arithmetic import converted, plain_type
from onnxruntime_ep_opencl.partition.ops.scans import running

_UINT64 = np.dtype(np.uint64)
_DIGITS = 24
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def _mixed(bits: Expr) -> Expr:
    """The output function of the SplitMix64 generator."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ call("shift_right", bits, shift)) * factor
    return bits ^ call("shift_right", bits, 31)


def _drawn(node: Node, shape: Sequence[Index], seed: float | None, value: Callable[[Expr, Expr], Expr]) -> Tensor:
    """Each element is `value` of two independent numbers in [0, 1)."""
    key = secrets.randbits(62) if seed is None else int(np.float32(seed).view(np.uint32))
    # As an argument of the kernel, a new seed costs no compilation.
    stream = from_index(opaque(key), _UINT64) + _mixed(from_index(node.next_draw(), _UINT64))

    def element(*at: Index) -> Expr:
        bits = _mixed(_mixed(stream) + from_index(flatten(at, shape), _UINT64) * _GOLDEN_RATIO)
        parts = (call("shift_right", bits, shift) & (2**_DIGITS - 1) for shift in (0, 32))
        return value(*(cast(part, FLOAT32) * 2.0**-_DIGITS for part in parts))

    return Pointwise(shape, element, stored=True)


def _result_type(node: Node, like: Tensor | None, dtype: int | None) -> np.dtype:
    if dtype is not None:
        return plain_type(dtype)
    return FLOAT32 if like is None else node.declared_type(0) or like.dtype


@lowers("RandomUniform", "RandomUniformLike")
def uniform(
    node: Node,
    like: Tensor | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    seed: float | None = None,
    low: float = 0.0,
    high: float = 1.0,
) -> Tensor:
    wanted = _result_type(node, like, dtype)
    extents = like.shape if like else [node.size(extent) for extent in shape]
    return _drawn(node, extents, seed, lambda share, _: low + (high - low) * cast(share, computed_as(wanted)))


@lowers("RandomNormal", "RandomNormalLike")
def normal(
    node: Node,
    like: Tensor | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    seed: float | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
) -> Tensor:
    wanted = _result_type(node, like, dtype)

    def box_muller(radial: Expr, angular: Expr) -> Expr:
        standard = call("sqrt", -2 * call("log", 1 - radial)) * call("cospi", 2 * angular)
        return mean + scale * cast(standard, computed_as(wanted))

    return _drawn(node, like.shape if like else [node.size(extent) for extent in shape], seed, box_muller)


@lowers("Bernoulli")
def bernoulli(node: Node, chances: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    wanted = _result_type(node, chances, dtype)
    shares = _drawn(node, chances.shape, seed, lambda share, _: cast(share, chances.dtype))
    return Pointwise(chances.shape, lambda *at: converted(shares[at] < chances[at], wanted))


@lowers("Multinomial")
def multinomial(
    node: Node, logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    wanted = plain_type(dtype)
    fits = logits.rank == 2 and sample_size > 0 and node.guards.at_least(logits.shape[1], 1)
    node.require(fits, f"cannot draw {sample_size} samples from {{}}", logits.shape)
    rows, classes = logits.shape
    bounds = running(node, algebra.softmax(logits, [1]), 1, "add")
    shares = _drawn(node, (rows, sample_size), seed, lambda share, _: cast(share, logits.dtype))

    def is_passed(row: Index, sample: Index, place: Index) -> Expr:
        return cast(bounds[row, place] <= shares[row, sample] * bounds[row, classes - 1], wanted)

    passed = algebra.reduce_terms((rows, sample_size, ix.as_size(classes - 1)), [2], "add", is_passed)
    return algebra.reshape(passed, (rows, sample_size))


@lowers("Dropout")
def dropout(
    node: Node,
    x: Tensor,
    given: Tensor | None = None,
    training: Tensor | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
) -> list[Tensor]:
    if training is None or not node.guards.holds(node.value(training)):
        return [x, algebra.full(x.shape, 1, BOOL if node.opset >= 10 else x.dtype)]
    dropped = cast(node.value(given or algebra.scalar(ratio, FLOAT32)), FLOAT32)
    node.require(node.guards.holds((dropped >= 0) & (dropped < 1)), "the ratio is not in [0, 1)")
    kept = _drawn(node, x.shape, seed, lambda share, _: share >= dropped)
    return [Pointwise(x.shape, lambda *at: x[at] * cast(kept[at], x.dtype) * cast(1 / (1 - dropped), x.dtype)), kept]
