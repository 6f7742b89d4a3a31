"""Fourier transforms, as products with their basis."""

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    FLOAT32,
    FLOAT64,
    Expr,
    below,
    call,
    const,
    from_index,
    where,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.ir.host_values import host_index
from onnxruntime_ep_opencl.partition.ir.tensor import Pointwise, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra, fourier
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.ops.arithmetic import converted, plain_type

_SHORT_FRAME = 32


def _signal(node: Node, x: Tensor) -> Tensor:
    node.require(x.rank > 1 and node.guards.fixed(x.shape[-1]) in (1, 2), "{} is neither real nor complex", x.shape)
    return algebra.narrow(x, x.rank - 1, 0, node.guards.fixed(x.shape[-1]))


@lowers("DFT")
def dft(
    node: Node,
    x: Tensor,
    given_length: Tensor | None = None,
    given_axis: Tensor | None = None,
    *,
    axis: int | None = None,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    x = _signal(node, x)
    if axis is None:
        axis = node.guards.fixed(host_index(node.value(given_axis))) if given_axis else 1 if node.opset < 20 else -2
    axis, to_real = node.axis(axis, x.rank), bool(inverse and onesided)
    node.require(axis < x.rank - 1, "the last axis holds the complex parts, and cannot be transformed")
    extent = x.shape[axis]
    length = node.size(host_index(node.value(given_length)) if given_length else 2 * extent - 2 if to_real else extent)
    order = [*range(axis), *range(axis + 1, x.rank - 1), axis, x.rank - 1]
    used = ix.minimum(extent, length // 2 + 1 if to_real else length)
    samples = algebra.narrow(algebra.transpose(x, order), x.rank - 2, 0, used)

    def with_mirror_image(*at: Index) -> Expr:
        return where(below(0, at[-2]) & below(2 * at[-2], length), 2 * samples[at], samples[at])

    bins = length // 2 + 1 if onesided and not inverse else length
    source = Pointwise(samples.shape, with_mirror_image) if to_real else samples
    result = fourier.transform(node, source, length, bins, 1 if to_real else 2, 1 if inverse else -1)
    if inverse:
        result = algebra.pointwise(node, lambda value: value / from_index(length, x.dtype), result)
    return algebra.transpose(result, [order.index(other) for other in range(x.rank)])


@lowers("STFT")
def stft(
    node: Node,
    x: Tensor,
    given_step: Tensor,
    window: Tensor | None = None,
    given_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    x = _signal(node, algebra.with_rank(x, 3, axis=0) if x.rank == 2 else x)
    node.require(x.rank == 3, "the signal {} is not [batch, samples, parts]", x.shape)
    step = host_index(node.value(given_step))
    length = node.size(host_index(node.value(given_length)) if given_length else window.size if window else x.shape[1])
    node.require_shape(window, [length], "the window")
    fits = node.guards.at_least(step, 1) and node.guards.at_least(x.shape[1], length)
    node.require(fits, "frames of {} with a step of {} do not fit a signal of {}", [length], [step], x.shape)

    count, bins = (x.shape[1] - length) // step + 1, length // 2 + 1 if onesided else length
    if window and isinstance(length, int) and length <= _SHORT_FRAME and x.shape[2] == 1:
        return _short_frames(x, window, length, step, (x.shape[0], count, bins, 2))

    def element(member: Index, frame: Index, sample: Index, part: Index) -> Expr:
        value = x[member, frame * step + sample, part]
        return value * window[sample] if window else value

    return fourier.transform(node, Pointwise((x.shape[0], count, length, x.shape[2]), element), length, bins, 2, -1)


def _short_frames(x: Tensor, window: Tensor, length: int, step: Index, shape: tuple[Index, ...]) -> Tensor:
    """Vocoders divide the parts of each bin by one another, even in silence, where 0 / 0 would spoil all the audio.

    A chain of fused multiply-adds ends in rounding noise, as the CPU provider's transform does. Tiles may end in 0.
    """
    basis = fourier.basis(length, (length, 1, *shape[2:]), x.dtype, -1)

    def element(member: Index, frame: Index, *column: Index) -> Expr:
        total = const(0, x.dtype)
        for sample in range(length):
            total = call(
                "fma", x[member, frame * step + sample, 0], window[sample] * basis[(sample, 0, *column)], total
            )
        return total

    return Pointwise(shape, element, stored=True)


_WINDOWS = {"HannWindow": (0.5, -0.5), "HammingWindow": (25 / 46, -21 / 46), "BlackmanWindow": (0.42, -0.5, 0.08)}


@lowers(*_WINDOWS)
def cosine_window(node: Node, size: Tensor, *, periodic: int = 1, output_datatype: int = 1) -> Tensor:
    dtype, length = plain_type(output_datatype), node.size(host_index(node.value(size)))
    real = FLOAT64 if dtype == FLOAT64 else FLOAT32

    def element(at: Index) -> Expr:
        turn = algebra.quotient(from_index(2 * at, real), from_index(length - (not periodic), real))
        first, *others = _WINDOWS[node.op_type]
        terms = (weight * call("cospi", turn * number) for number, weight in enumerate(others, 1))
        return converted(sum(terms, const(first, real)), dtype)

    return Pointwise([length], element)
