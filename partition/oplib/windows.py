"""The geometry of a window that slides over the spatial axes, shared by convolution and pooling."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import TRUE, Expr, Operand, below, call, const, fold, guarded, within
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import unflatten
from onnxruntime_ep_opencl.partition.ir.host_values import opaque
from onnxruntime_ep_opencl.partition.ir.tensor import Input, Pointwise, Position, Shape, Tensor, variables
from onnxruntime_ep_opencl.partition.oplib.registry import Node

_UNROLLED_TAPS, _REREADS = 27, 4


@dataclass(frozen=True)
class Window:
    size: Shape
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[Index]
    after: Sequence[Index]
    input: Shape
    output: Shape
    is_padded: bool = False
    """Whether the input already holds its margins."""
    unrolled_taps: int = _UNROLLED_TAPS

    def source(self, output: Sequence[Index], tap: Sequence[Index]) -> Position:
        """Where a tap of the window at `output` lies in the unpadded input."""
        parts = zip(output, self.strides, tap, self.dilations, self.before, strict=True)
        return tuple(at * stride + offset * dilation - pad for at, stride, offset, dilation, pad in parts)

    def inside(self, source: Sequence[Index]) -> Expr:
        result = TRUE
        if self.is_padded:
            return result
        for axis, (at, extent) in enumerate(zip(source, self.input, strict=True)):
            last = (self.output[axis] - 1) * self.strides[axis] + (self.size[axis] - 1) * self.dilations[axis]
            if not (self.before[axis] == 0 and ix.always_below(last, extent)):
                result &= within(at, extent)
        return result

    def patch(
        self, x: Tensor, lead: Sequence[Index], output: Sequence[Index], tap: Sequence[Index], pad: Operand
    ) -> Expr:
        """The element of `x` under a tap, or `pad` outside it. `lead` is the batch and the channel."""
        source = self.source(output, tap)
        return guarded(self.inside(source), x[(*lead, *source)], pad)

    def over_taps(self, initial: Sequence[Expr], step: Callable[..., Sequence[Expr]]) -> list[Expr]:
        """`state = step(tap, *state)` for every tap in turn."""
        return _over(self.size, initial, step, self.unrolled_taps)

    def combined(self, combine: str, neutral: Expr, step: Callable[[Position, Expr], Expr]) -> Expr:
        """`total = step(tap, total)` for every tap. Each line of a loop starts anew, so that they can overlap."""
        return _over(self.size, [neutral], lambda tap, total: [step(tap, total)], self.unrolled_taps, combine)[0]

    @property
    def is_large(self) -> bool:
        """Whether its taps are a loop, which is too dear to be computed again by each reader."""
        return not ix.always_below(ix.product(self.size), _UNROLLED_TAPS + 1)

    @property
    def is_separable(self) -> bool:
        """Whether it is so large, and overlaps so much, that a sum over it is best taken one axis after the other."""
        taps = [size_hint(extent) for extent in self.size]
        return self.is_large and math.prod(taps) >= 2 * sum(taps) * math.prod(self.strides)

    def part(self, axes: Sequence[int]) -> "Window":
        """The window of a lower rank that has only these axes."""
        fields = ("size", "strides", "dilations", "before", "after", "input", "output")
        kept: dict[str, Any] = {name: tuple(getattr(self, name)[axis] for axis in axes) for name in fields}
        return replace(self, **kept)

    def sum_over(self, place: Sequence[Index], term: Callable[[Position, Position], Expr]) -> Expr:
        """The sum of `term(output, tap)` over the windows that have a tap at `place` in the input."""
        commons = list(map(math.gcd, self.strides, self.dilations))
        periods = [stride // common for stride, common in zip(self.strides, commons, strict=True)]

        def step(numbers: Position, total: Expr) -> list[Expr]:
            present, output, taps = TRUE, [], []
            for axis, (number, common, period) in enumerate(zip(numbers, commons, periods, strict=True)):
                # output * stride + tap * dilation = at, which every `period`th tap solves.
                at, gap = place[axis] + self.before[axis], self.dilations[axis] // common
                first = at // common % period * pow(gap, -1, period) % period
                taps.append(first + number * period)
                output.append((at // common - (first * gap if gap > 1 else 0)) // period - number * gap)
                present &= below(at % common, 1) & below(taps[-1], self.size[axis])
                present &= within(output[-1], self.output[axis])
            return [total + guarded(present, term(tuple(output), tuple(taps)), 0)]

        zero = const(0, term(variables(self.output), variables(self.size)).dtype)
        return _over(list(map(ix.ceil_div, self.size, periods)), [zero], step, self.unrolled_taps)[0]


def _over(
    size: Sequence[Index], initial: Sequence[Expr], step: Callable[..., Sequence[Expr]], most: int, combine: str = ""
) -> list[Expr]:
    """Loops over the first axes, and unrolls as many of the last as few registers can hold."""
    looped = next(n for n in range(len(size) + 1) if ix.always_below(ix.product(size[n:]), most + 1))

    def unrolled(number: Index, *state: Expr) -> Sequence[Expr]:
        starts_anew = combine and 0 < looped < len(size)
        own = initial if starts_anew else state
        for rest in itertools.product(*(range(ix.static(extent)) for extent in size[looped:])):
            own = step((*unflatten(number, size[:looped]), *rest), *own)
        return [call(combine, *state, *own)] if starts_anew else own

    count = ix.product(size[:looped])
    stays_rolled = most < _UNROLLED_TAPS and isinstance(count, int) and count > 1
    return fold(opaque(ix.static(count)) if stays_rolled else count, initial, unrolled)


def with_margins(x: Tensor, window: Window, pad: Operand, order: Sequence[int]) -> tuple[Tensor, Window]:
    """A copy of `x` that holds its padding, so that no tap needs a test."""
    sizes = zip(window.output, window.strides, window.size, window.dilations, strict=True)
    reach = tuple(ix.as_size(ix.maximum((n - 1) * step + (taps - 1) * gap + 1, 0)) for n, step, taps, gap in sizes)

    def pixel(image: Index, channel: Index, *place: Index) -> Expr:
        source = [at - margin for at, margin in zip(place, window.before, strict=True)]
        inside = functools.reduce(operator.and_, map(within, source, window.input))
        return guarded(inside, x[(image, channel, *source)], pad)

    padded = Pointwise((*x.shape[:2], *reach), pixel, order=order, stored=True)
    return padded, replace(window, before=[0] * len(reach), input=reach, is_padded=True)


def for_vectors(node: Node, x: Tensor, window: Window, pad: Operand) -> tuple[Tensor, Window]:
    """In a model's input, vectors run along the lines and not the channels. A CPU would test each of their lanes."""
    is_reread = size_hint(ix.product(window.size)) >= _REREADS * math.prod(window.strides)
    is_tested = window.inside(window.source(variables(window.output), variables(window.size))) is not TRUE
    if node.profile.is_cpu and isinstance(x, Input) and is_reread and is_tested:
        return with_margins(x, window, pad, range(x.rank))
    return x, window


def channel_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def sliding_window(
    node: Node,
    x: Tensor,
    size: Sequence[Index],
    *,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    ceil_mode: int = 0,
    is_pool: bool = False,
) -> Window:
    rank, misfit = len(size), "a window of {} does not fit an input of {}"
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
    fits = x.rank == rank + 2 and len(strides) == len(dilations) == rank and len(pads) == 2 * rank
    node.require(fits, misfit, size, x.shape)
    node.require(all(step > 0 for step in (*strides, *dilations)), "strides and dilations must be positive")
    before: list[Index] = list(pads[:rank])
    after: list[Index] = list(pads[rank:])
    output = []
    for axis, (extent, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
        reach = (size[axis] - 1) * dilations[axis] + 1
        if auto_pad.startswith("SAME"):
            count = ix.ceil_div(extent, stride)
            padding = ix.maximum((count - 1) * stride + reach - extent, 0)
            before[axis] = (padding + (auto_pad == "SAME_LOWER")) // 2
            after[axis] = padding - before[axis]
        else:
            room = extent + before[axis] + after[axis] - reach
            node.require(is_pool or node.guards.at_least(room, 0), misfit, size, x.shape)
            # The CPU provider and ONNX's shape inference round towards zero, so a pool may overhang a short input.
            rounds_up = ceil_mode or (stride > 1 and not node.guards.at_least(room, 0))
            count = (ix.ceil_div(room, stride) if rounds_up else room // stride) + 1
            if ceil_mode:  # a window must start inside the input or the padding before it
                count = ix.minimum(count, ix.ceil_div(extent + before[axis], stride))
        node.require(node.guards.at_least(count, 0), misfit, size, x.shape)
        output.append(ix.as_size(count))
    return Window(
        tuple(size), strides, dilations, before, after, x.shape[2:], tuple(output), False, node.profile.unrolled_taps
    )
