"""Makes one kernel of many iterations of a loop, if its body is small and its state keeps its shape."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.codegen.watchdog import access_cycles, launch_cycles
from onnxruntime_ep_opencl.kernels_cl.generic.loop import MOST_ITERATIONS, Phase, loop_kernel, work_items
from onnxruntime_ep_opencl.kernels_cl.generic.reduction import identity
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    INT64,
    TRUE,
    Buffer,
    Expr,
    Rewriter,
    Store,
    call,
    const,
    fold,
    from_index,
    load,
    walk,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.partition.ir.guards import ShapeGuards
from onnxruntime_ep_opencl.partition.ir.inliner import Inliner
from onnxruntime_ep_opencl.partition.ir.tensor import (
    Constant,
    HostTensor,
    Input,
    OpaqueOp,
    Pointwise,
    Position,
    Product,
    Reduction,
    Shape,
    Tensor,
    bound,
    dependencies,
    extents,
)
from onnxruntime_ep_opencl.partition.scheduler import costs

_MOST_TENSORS, _MOST_BUFFERS, _LONGEST_CHAIN = 256, 96, 8
_LONGEST_SUM = 1024  # its terms are added one after another
_MOST_CPU_STEPS, _MOST_GPU_STEPS = 1 << 15, 1 << 11
"""Of one work-item in one iteration: about what the host takes to run a plan."""
_SLOWEST_ITERATIONS = 128
"""So many of the longest iterations make one launch; fewer, where a watchdog is near."""
_MOST_STACKED_ELEMENTS = 1 << 20
_ALIGNMENT = 16


@dataclass(frozen=True)
class Body:
    """One iteration, whose tensors may depend on `iteration`."""

    iteration: ix.Var
    most: Index
    """The iterations that are left."""
    state: Sequence[Tensor]
    following: Sequence[Tensor]
    """The state of the next iteration."""
    stacked: Sequence[Tensor]
    has_condition: bool


@dataclass(frozen=True)
class _Place:
    buffer: Buffer
    start: Index
    shape: Shape

    def load(self, at: Sequence[Index]) -> Expr:
        return load(self.buffer, self.start + flatten(at, self.shape))

    def store(self, at: Sequence[Index], value: Expr) -> Store:
        return Store(self.buffer, self.start + flatten(at, self.shape), value)

    def filled(self, element: Callable[[Sequence[Index]], Expr]) -> Phase:
        return Phase(self.shape, lambda at: self.store(at, element(at)))


def _is_plain(tensor: Tensor) -> bool:
    if isinstance(tensor, Pointwise | Reduction | Product):
        is_exact = isinstance(tensor, Product) and tensor.arithmetic == "exact"
        return not is_exact and not any(node.op == "fold" for node in walk(*tensor.expressions()))
    return isinstance(tensor, Input | Constant | HostTensor)


def _terms(tensor: Tensor) -> Index:
    if isinstance(tensor, Reduction):
        return ix.product(extents([tensor.vars[axis] for axis in tensor.axes]))
    return ix.product(extents(tensor.depth)) if isinstance(tensor, Product) else 1


def _steps(tensor: Tensor, profile: Profile) -> Index:
    at_once = work_items(profile) * (profile.lanes // 2 if profile.is_cpu and isinstance(tensor, Product) else 1)
    return ix.ceil_div(tensor.size, at_once) * _terms(tensor)


def _stored(tensors: Sequence[Tensor], profile: Profile) -> list[Tensor]:
    """Views, and maps whose elements are used once, are inlined."""
    readers = Counter(source for tensor in tensors for source in tensor.sources)
    repeats, chains = costs.repeats(tensors, profile.is_cpu), Counter[Tensor]()
    stored: list[Tensor] = []
    for tensor in tensors:
        chain = 1 + max((chains[source] for source in tensor.sources), default=0)
        is_used_once = readers[tensor] <= 1 and repeats[tensor] <= costs.REPEATED
        if isinstance(tensor, Pointwise) and chain < _LONGEST_CHAIN and (costs.is_view(tensor) or is_used_once):
            chains[tensor] = chain
        elif isinstance(tensor, Pointwise | Reduction | Product):
            stored.append(tensor)
    return stored


def in_one_kernel(body: Body, guards: ShapeGuards, profile: Profile) -> Sequence[Tensor]:
    """The state after some iterations, each stack with room for as many as may run, and how many did; or nothing."""
    tensors = dependencies([*body.following, *body.stacked], lambda _: False)
    leaves = list(dict.fromkeys([*body.state, *(t for t in tensors if isinstance(t, Input | Constant | HostTensor))]))
    outputs = [*body.following, *body.stacked]
    if len(tensors) > _MOST_TENSORS or len(leaves) + len(outputs) > _MOST_BUFFERS or not all(map(_is_plain, tensors)):
        return []
    for old, new in zip(body.state, body.following, strict=True):
        if (old.dtype, old.rank) != (new.dtype, new.rank) or not all(map(guards.equal, old.shape, new.shape)):
            return []
    if body.has_condition and not guards.equal(body.state[0].size, 1):
        return []
    stored = _stored(tensors, profile)
    steps = ix.maximum(ix.total(_steps(tensor, profile) for tensor in (*stored, *outputs)), 1)
    most_steps = _MOST_CPU_STEPS if profile.is_cpu else _MOST_GPU_STEPS
    if not (guards.at_least(most_steps, steps) and all(guards.at_least(_LONGEST_SUM, _terms(t)) for t in stored)):
        return []
    room = _MOST_STACKED_ELEMENTS // ix.maximum(ix.total(tensor.size for tensor in body.stacked), 1)
    limit = ix.minimum(ix.minimum(_SLOWEST_ITERATIONS * most_steps // steps, ix.maximum(room, 1)), MOST_ITERATIONS)
    if (cycles := launch_cycles(profile)) is not None:
        limit = ix.minimum(limit, ix.maximum(cycles // (steps * access_cycles(2 * profile.group_size)), 1))
    iterations = ix.as_size(ix.minimum(body.most, limit))
    results = [
        *((tensor.shape, tensor.dtype) for tensor in body.state),
        *(((iterations, *tensor.shape), tensor.dtype) for tensor in body.stacked),
        ((), INT64),
    ]
    return OpaqueOp(leaves, results, partial(_Generator(body, stored, profile).kernels, iterations)).results


class _Generator:
    def __init__(self, body: Body, stored: Sequence[Tensor], profile: Profile) -> None:
        self._body, self._stored, self._profile = body, stored, profile
        self._scratch: dict[np.dtype, Buffer] = {}
        self._places: dict[Tensor, _Place] = {}

    def _reserved(self, tensor: Tensor) -> _Place:
        """One buffer for each type holds them all."""
        buffer = self._scratch.setdefault(tensor.dtype, Buffer(tensor.dtype, 0))
        place = _Place(buffer, buffer.size, tensor.shape)
        buffer.size += ix.ceil_div(tensor.size, _ALIGNMENT) * _ALIGNMENT
        return place

    def kernels(self, iterations: Index, given: Callable[..., Expr], buffers: list[Buffer]) -> list[Kernel]:
        body, count = self._body, len(self._body.state)

        def element(tensor: Tensor, at: Position) -> Expr:
            if tensor in self._places:
                return self._places[tensor].load(at)
            return read.body(tensor, at) if isinstance(tensor, Pointwise) else given(tensor, at)

        read = Inliner(element)
        state = [_Place(buffer, 0, tensor.shape) for buffer, tensor in zip(buffers, body.state, strict=False)]
        self._places = dict(zip(body.state, state, strict=True)) | {t: self._reserved(t) for t in self._stored}
        phases = [phase for tensor in self._stored for phase in self._computing(tensor, read)]
        for buffer, tensor in zip(buffers[count:], body.stacked, strict=False):
            phases.append(_Place(buffer, body.iteration * tensor.size, tensor.shape).filled(partial(read, tensor)))
        # No part of the state may change while another is still computed from it.
        following = [self._reserved(tensor) for tensor in body.following]
        phases += [place.filled(partial(read, new)) for place, new in zip(following, body.following, strict=True)]
        phases += [place.filled(new.load) for place, new in zip(state, following, strict=True)]
        before = [place.filled(partial(given, old)) for place, old in zip(state, body.state, strict=True)]
        after = [_Place(buffers[-1], 0, ()).filled(lambda _: from_index(body.iteration))]
        goes_on = load(buffers[0], 0) if body.has_condition else TRUE
        return [loop_kernel(body.iteration, iterations, goes_on, before, phases, after, self._profile)]

    def _computing(self, tensor: Tensor, read: Inliner) -> list[Phase]:
        place = self._places[tensor]
        if isinstance(tensor, Pointwise):
            return [place.filled(lambda at: read.body(tensor, tuple(at)))]
        if isinstance(tensor, Reduction):
            return [place.filled(partial(_reduced, tensor, read))]
        assert isinstance(tensor, Product)
        loops, terms = (*tensor.batch, *tensor.rows, *tensor.columns), _terms(tensor)

        def position(at: Sequence[Index]) -> list[Index]:
            return [*map(Rewriter(dict(zip(loops, at, strict=True))).index, tensor.position)]

        def added(at: Sequence[Index], k: Index, total: Expr) -> list[Expr]:
            rewriter = Rewriter(dict(zip(loops, at, strict=True)) | bound((tensor.depth, k)), read)
            return [call("multiply_add", rewriter.expr(tensor.left), rewriter.expr(tensor.right), total)]

        def summed(at: Sequence[Index]) -> Store:
            return place.store(position(at), fold(terms, [const(0, tensor.dtype)], partial(added, at))[0])

        def accumulated(at: Sequence[Index]) -> Store:
            """With k outermost, the columns are vectors."""
            return place.store(position(at[1:]), added(at[1:], at[0], place.load(position(at[1:])))[0])

        if not self._profile.is_cpu or all(extent == 1 for extent in extents(loops)):
            return [Phase(extents(loops), summed)]
        return [
            place.filled(lambda _: const(0, tensor.dtype)),
            Phase((ix.as_size(terms), *extents(loops)), accumulated),
        ]


def _reduced(tensor: Reduction, read: Inliner, at: Sequence[Index]) -> Expr:
    inner = [tensor.vars[axis] for axis in tensor.axes]

    def step(number: Index, total: Expr) -> list[Expr]:
        values = dict(zip(tensor.vars, at, strict=True)) | bound((inner, number))
        return [call(tensor.combine, total, Rewriter(values, read).expr(tensor.body))]

    return fold(_terms(tensor), [identity(tensor.combine, tensor.dtype)], step)[0]
