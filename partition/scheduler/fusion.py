"""Decides which tensors share a kernel.

A tensor joins the latest kernel among its inputs if it reads that kernel's values only where they are computed.
A map that cannot join is inlined into its readers, unless that would repeat costly work: then it starts a kernel.
A concatenation of tensors that kernels compute anyway is assembled by those kernels.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Rewriter
from onnxruntime_ep_opencl.partition.ir.tensor import (
    Concatenation,
    Constant,
    HostTensor,
    OpaqueOp,
    Pointwise,
    Position,
    Product,
    Reduction,
    Result,
    TemplateOp,
    Tensor,
    extents,
    readers_of,
    variables,
)
from onnxruntime_ep_opencl.partition.scheduler import costs
from onnxruntime_ep_opencl.partition.scheduler.assemblies import Assembler
from onnxruntime_ep_opencl.partition.scheduler.layouts import Layouts, ranked

_MOST_BUFFERS = 56  # a kernel may hold two template ops and their scratch, and has room for 128 arguments
_MOST_MEMBERS = 200
_JOINED_BRANCH = 3
_LONGEST_FUSED_ROW = 8192


@dataclass(eq=False)
class Group:
    """The tensors of one kernel, each with its position in terms of the kernel's variables."""

    number: int
    first: Tensor
    vars: list[ix.Var]
    """Slowest first."""
    cost: float
    """Of one element of its first tensor, if that is a map."""
    inner: frozenset[ix.Var] = frozenset()
    """The variables that its reductions run over."""
    members: dict[Tensor, Position] = field(default_factory=dict)
    per_row: set[Tensor] = field(default_factory=set)
    frames: dict[Reduction, Position] = field(default_factory=dict)
    """The position of each reduction's terms."""
    leaves: frozenset[Tensor] = frozenset()
    open_ends: set[Tensor] = field(default_factory=set)
    index_work: int = 0
    """Of the members that joined."""
    nesting: dict[Tensor, int] = field(default_factory=dict)
    """Of each member that joined."""

    @property
    def products(self) -> list[Product]:
        """Its first tensor and any twin, if they are products."""
        return [member for member in self.members if isinstance(member, Product)]


class _Inlined(NamedTuple):
    """A map together with all the maps that are inlined into it."""

    latest: int
    """The last kernel that it reads."""
    leaves: frozenset[Tensor]
    """The stored tensors that it reads."""
    cost: float
    index_work: int
    nesting: int
    chain: int
    has_branches: bool

    @property
    def is_huge(self) -> bool:
        return (
            self.cost > costs.DEAREST_INLINED
            or self.index_work > costs.MOST_INDEX_WORK
            or self.nesting >= costs.MOST_NESTING
            or self.chain >= costs.LONGEST_CHAIN
        )


def _only_vars(position: Sequence[ix.Index]) -> list[ix.Var]:
    return [var for var in position if isinstance(var, ix.Var)]


def substituted(position: Sequence[ix.Index], names: Sequence[ix.Index], values: Sequence[ix.Index]) -> Position:
    if tuple(position) == tuple(names):
        return tuple(values)
    return tuple(map(Rewriter(dict(zip(names, values, strict=True))).index, position))


class Fusion:
    def __init__(
        self,
        tensors: Sequence[Tensor],
        twins: Mapping[Tensor, Tensor],
        roots: Container[Tensor],
        exported: Container[Tensor],
        layouts: Layouts,
        is_cpu: bool,
    ) -> None:
        self.groups: list[Group] = []
        self.homes: dict[Tensor, Group] = {}
        self.layouts, self._is_cpu = layouts, is_cpu
        self.readers, self._twins = readers_of(tensors), twins
        self._unplaced_readers = Counter({tensor: len(readers) for tensor, readers in self.readers.items()})
        self._repeats = costs.repeats(tensors, is_cpu)
        self._roots = roots
        self.assembler = Assembler(self, exported)
        self._inlined: dict[Tensor, _Inlined] = {}
        self._read: set[Tensor] = set()
        self.is_settled = True
        """False if a map had to be stored after another reader had inlined it: fusion must then start again."""
        for tensor in tensors:
            if isinstance(tensor, Pointwise | Reduction | Product | TemplateOp | OpaqueOp):
                self._place(tensor)
                self._read.update(tensor.sources)
            elif isinstance(tensor, Result):
                self.homes[tensor] = self.homes[tensor.launch]

    def _place(self, tensor: Pointwise | Reduction | Product | TemplateOp | OpaqueOp) -> None:
        if self._is_assembled(tensor, self.assembler.offered(tensor)):
            return
        if len(self._leaves_of(tensor)) > _MOST_BUFFERS:
            self._store_inlined([source for source in tensor.sources if len(self._leaves(source)) > 1])
        if not isinstance(tensor, Pointwise | Reduction):
            self._store_inlined([s for s in tensor.sources if self._is_costly(s, costs.dearest_operand(tensor, s))])
        elif self._join(tensor):
            return
        if twin := self._twins.get(tensor):
            group = self.homes[twin]
            return self._add(group, tensor, group.members[twin], per_row=False)
        if isinstance(tensor, Pointwise):
            self.layouts.follow_inputs(tensor)
            self._inlined[tensor] = inlined = self._with_sources(tensor)
            repeated = self._repeats[tensor] > costs.REPEATED and self._is_costly(tensor, costs.DEAREST_REPEATED)
            if not (tensor in self._roots or tensor.stored or repeated or inlined.is_huge):
                return
        self._start(tensor)

    def _with_sources(self, tensor: Pointwise | Reduction) -> _Inlined:
        cost, branches, divisions = costs.own_work(tensor)
        inlined = [self._inlined[source] for source, _ in tensor.reads if source in self._inlined]
        return _Inlined(
            self._latest_read(tensor),
            self._leaves_of(tensor),
            cost + sum(self._cost_of(source) for source, _ in tensor.reads),
            branches + divisions + sum(each.index_work for each in inlined),
            bool(branches) + bool(divisions) + max((each.nesting for each in inlined), default=0),
            1 + max((each.chain for each in inlined), default=0),
            branches > 0 or any(each.has_branches for each in inlined),
        )

    def _cost_of(self, source: Tensor) -> float:
        if source in self._inlined:
            return self._inlined[source].cost
        return 1 if isinstance(source, Constant | HostTensor) else costs.LOAD

    def _is_costly(self, tensor: Tensor, limit: float) -> bool:
        """Weights are never expanded into a buffer: they stay as small as in the file."""
        cost = self._inlined[tensor].cost if tensor in self._inlined else 0
        if cost <= limit or all(isinstance(leaf, Constant) for leaf in self._leaves(tensor)):
            return False
        if cost > costs.DEAREST_UNLAUNCHED or len(self.readers[tensor]) > 1:
            return True
        if self._is_cpu:  # its products gather each element once
            return self._repeats[tensor] > 1
        return not isinstance(tensor.size, int) or cost * self._repeats[tensor] * tensor.size > costs.LAUNCH

    def _store_inlined(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if isinstance(tensor, Pointwise) and tensor in self._read:
                tensor.stored, self.is_settled = True, False
            self._start(tensor)

    def _leaves(self, tensor: Tensor) -> frozenset[Tensor]:
        return self._inlined[tensor].leaves if tensor in self._inlined else frozenset((tensor,))

    def _leaves_of(self, tensor: Tensor) -> frozenset[Tensor]:
        return frozenset().union(*map(self._leaves, tensor.sources))

    def _latest_of(self, tensor: Tensor) -> int:
        if tensor in self.homes:
            return self.homes[tensor].number
        return self._inlined[tensor].latest if tensor in self._inlined else -1

    def _latest_read(self, tensor: Tensor) -> int:
        return max(map(self._latest_of, tensor.sources), default=-1)

    def members_with(self, tensor: Tensor) -> Collection[Tensor]:
        return group.members if (group := self.homes.get(tensor)) and tensor in group.members else ()

    def add_copy(self, copy: Pointwise) -> None:
        self._start(copy)

    def _is_assembled(self, tensor: Tensor, pieces: Sequence[Tensor]) -> bool:
        """It is complete after its pieces' last kernel, but is no member there: nothing can read it in place."""
        if pieces:
            self.homes[tensor] = max(map(self.homes.__getitem__, pieces), key=lambda group: group.number)
        return bool(pieces)

    def _start(self, tensor: Tensor) -> None:
        inlined = self._inlined.pop(tensor, None)
        if isinstance(tensor, Concatenation) and self._is_assembled(tensor, self.assembler.instead_of_storing(tensor)):
            return
        group = Group(len(self.groups), tensor, [], cost=inlined.cost if inlined else 0)
        self.groups.append(group)
        position: Position = ()
        if isinstance(tensor, Pointwise | Reduction):
            order = self.layouts.preferred(tensor)
            position, group.vars = tensor.vars, _only_vars([tensor.vars[axis] for axis in order])
        elif isinstance(tensor, Product):
            position, group.vars = tensor.position, _only_vars([*tensor.batch, *tensor.rows, *tensor.columns])
        elif isinstance(tensor, TemplateOp):
            position = variables(tensor.shape)
            group.vars = _only_vars([position[axis] for axis in tensor.order])
        self._add(group, tensor, position, per_row=False)

    def _add(self, group: Group, tensor: Tensor, position: Position, per_row: bool) -> None:
        if isinstance(tensor, Reduction):
            group.frames[tensor], per_row = position, True
            group.inner = self._vars_in([position[axis] for axis in tensor.axes], group)
            position = tuple(0 if axis in tensor.axes else at for axis, at in enumerate(position))
        self.homes[tensor], group.members[tensor] = group, position
        if per_row:
            group.per_row.add(tensor)
        group.leaves |= {leaf for leaf in self._leaves_of(tensor) if self.homes.get(leaf) is not group}
        group.open_ends.add(tensor)
        for source in tensor.sources:
            self._unplaced_readers[source] -= 1
            if not self._unplaced_readers[source] and source not in self._roots:
                group.open_ends.discard(source)
        self.layouts.orders[tensor] = ranked(position, group.vars)

    @staticmethod
    def _vars_in(position: Sequence[ix.Index], group: Group) -> frozenset[ix.Var]:
        return frozenset(var for var in group.vars if any(var in ix.free_in(at) for at in position))

    def _join(self, tensor: Pointwise | Reduction) -> bool:
        latest = self._latest_read(tensor)
        if latest < 0 or isinstance((group := self.groups[latest]).first, OpaqueOp):
            return False
        buffers = len(group.leaves | self._leaves_of(tensor)) + len(group.open_ends)
        if buffers > _MOST_BUFFERS or len(group.members) >= _MOST_MEMBERS:
            return False
        whole = self._with_sources(tensor)
        # What is read inside a branch is computed there again, so each level can double the code.
        step = whole.nesting + _JOINED_BRANCH * whole.has_branches
        nesting = step + max((group.nesting.get(leaf, 0) for leaf in whole.leaves), default=0)
        if whole.index_work and (group.index_work > costs.MOST_INDEX_WORK or nesting > costs.MOST_NESTING):
            return False
        for position, per_row in self._candidates(tensor, group):
            if isinstance(tensor, Reduction) and (per_row or not self._reduces_rows(tensor, position, group)):
                continue
            is_view = isinstance(tensor, Pointwise) and tensor.inverse is not None
            if is_view or self._reads_in_place(tensor, position, group):
                self._add(group, tensor, position, per_row)
                group.index_work += whole.index_work
                group.nesting[tensor] = nesting
                return True
        return False

    def _candidates(self, tensor: Pointwise | Reduction, group: Group) -> Iterator[tuple[Position, bool]]:
        """Ways to give each element of `tensor` to exactly one step of the kernel."""
        own = _only_vars(tensor.vars)
        for source, read in tensor.reads:
            if source not in group.members:
                continue
            at, per_row = group.members[source], source in group.per_row
            if isinstance(tensor, Pointwise) and tensor.inverse:
                yield tensor.inverse(at), per_row
            elif extents(read) == source.shape and Counter(_only_vars(read)) == Counter(own):
                solved = dict(zip(read, at, strict=True))
                yield tuple(solved[var] if isinstance(var, ix.Var) else 0 for var in tensor.vars), per_row
        if not (isinstance(tensor, Pointwise) and tensor.inverse):
            shape = extents(tensor.vars)
            yield from ((at, False) for first, at in group.frames.items() if extents(first.vars) == shape)

    def _reads_in_place(self, tensor: Pointwise | Reduction, position: Position, group: Group) -> bool:
        pending = [(tensor, position)]
        while pending:
            tensor, position = pending.pop()
            for source, read in tensor.reads:
                if self._latest_of(source) == group.number:
                    at = substituted(read, tensor.vars, position)
                    if source not in self.homes:
                        assert isinstance(source, Pointwise)
                        pending.append((source, at))
                    elif group.members.get(source) != at:
                        return False
        return True

    def _reduces_rows(self, tensor: Reduction, position: Position, group: Group) -> bool:
        inner = self._vars_in([position[axis] for axis in tensor.axes], group)
        outer = self._vars_in([at for axis, at in enumerate(position) if axis not in tensor.axes], group)
        if inner & outer or not inner:
            return False
        if group.frames:
            return inner == group.inner
        is_short = size_hint(ix.product(var.extent for var in inner)) <= _LONGEST_FUSED_ROW
        dearest = costs.DEAREST_ROW_ELEMENT_ON_CPU if self._is_cpu else costs.DEAREST_ROW_ELEMENT
        is_light = isinstance(group.first, Pointwise) and group.cost <= dearest
        return is_light and is_short and inner == frozenset(group.vars[-len(inner) :])
