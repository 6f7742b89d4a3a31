"""Estimates of what it costs to compute an element again instead of storing it, in simple instructions."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, walk
from onnxruntime_ep_opencl.kernels_cl.ir.functions import FUNCTIONS
from onnxruntime_ep_opencl.kernels_cl.ir.weak_tables import Notes
from onnxruntime_ep_opencl.partition.ir.tensor import (
    Concatenation,
    OpaqueOp,
    Pointwise,
    Position,
    Product,
    Reduction,
    TemplateOp,
    Tensor,
    reads_in,
)

LOAD = 4
REPEATED = 1.5
DEAREST_REPEATED = LOAD + 5
_DEAREST_OPERAND = 3 * LOAD + 6
DEAREST_INLINED = 600
DEAREST_ROW_ELEMENT, DEAREST_ROW_ELEMENT_ON_CPU = 160, 48
"""A row kernel holds a copy of an element's code for each vector that a work-item keeps. A CPU repeats it each pass."""
DEAREST_UNLAUNCHED, LAUNCH = 80, 20_000_000
"""On a GPU, a map up to this dear is inlined into its only reader if all of it then costs less than a launch."""
MOST_INDEX_WORK = 64
MOST_NESTING = 16
"""Of maps that divide or branch, each inside the next. Simplifying an index takes longer the deeper it is."""
LONGEST_CHAIN = 256
"""Of inlined maps, even if they cost nothing."""
_TILE, _CPU_BLOCK = 64, 256
_LOOP = 50


class Work(NamedTuple):
    """What one element of a map takes, without its sources."""

    cost: int
    branches: int
    """Its guards and loops."""
    divisions: int
    """In its indices. They cost next to nothing or cancel, but a long chain makes a kernel huge."""


_work = Notes("work")


def own_work(tensor: Pointwise | Reduction) -> Work:
    if tensor not in _work:
        _work[tensor] = _measured(tensor) if isinstance(tensor, Pointwise) else Work(0, 0, 0)
    return _work[tensor]


def _measured(tensor: Pointwise) -> Work:
    cost = branches = 0
    for node in walk(tensor.body):
        if node.op == "call":
            cost += FUNCTIONS[node.attr].cost
        elif node.op in ("where", "cast", "fold"):
            cost += _LOOP if node.op == "fold" else 1
        branches += node.op in ("guard", "fold")
    atoms = {atom for _, read in tensor.reads for at in read for key in ix.terms_of(at) for atom in key}
    return Work(cost, branches, sum(isinstance(atom, ix.Op | ix.Value) and bool(atom.free) for atom in atoms))


def own_cost(tensor: Pointwise) -> float:
    return own_work(tensor).cost


def dearest_operand(reader: Tensor, source: Tensor) -> int:
    """Up to which cost a source is computed where it is read."""
    return DEAREST_UNLAUNCHED if source in reader.read_once else _DEAREST_OPERAND


def is_view(tensor: Tensor) -> bool:
    return isinstance(tensor, Pointwise) and tensor.body.op == "read" and len(tensor.reads) == 1


@lru_cache(maxsize=4096)
def _size_hint(size: ix.Index) -> int:
    return size_hint(size)


def _count(*positions: Sequence[ix.Index]) -> int:
    loops = {var for position in positions for at in position for var in ix.free_in(at) if isinstance(var, ix.Var)}
    return _size_hint(ix.product(var.extent for var in loops))


def _evaluations(tensor: Tensor, tile: int) -> Iterator[tuple[Tensor, float]]:
    """How many elements of each source one evaluation of `tensor` reads."""
    if isinstance(tensor, Pointwise | Reduction):
        picks = isinstance(tensor, Pointwise) and tensor.body.op == "guard" and not own_cost(tensor)
        for source, read in tensor.reads:
            yield source, _size_hint(source.size) if picks else _count(tensor.vars, read)
    elif isinstance(tensor, Product):
        sides: list[tuple[Position, Position]] = [(tensor.rows, tensor.columns), (tensor.columns, tensor.rows)]
        for operand, (own, other) in zip((tensor.left, tensor.right), sides, strict=True):
            for source, _ in reads_in(operand):
                yield source, _count(tensor.batch, own, tensor.depth) * max(_count(other) / tile, 1)
    elif isinstance(tensor, TemplateOp | OpaqueOp):
        for source in tensor.sources:
            is_repeated = source in tensor.operands and source not in tensor.read_once
            yield source, _size_hint(source.size) * (2 if is_repeated else 1)


def _rounds_to_halves(tensor: Tensor) -> bool:
    if not (isinstance(tensor, Product) and tensor.arithmetic == "fp16"):
        return False
    return not any(node.op == "call" and node.dtype == FLOAT32 for node in walk(*tensor.expressions()))


def _only_chooses(tensor: Tensor) -> bool:
    """Whether it takes one or the largest of some elements, which gives the same before and after rounding."""
    if isinstance(tensor, Concatenation) or not isinstance(tensor, Pointwise):
        return isinstance(tensor, Concatenation)
    calls = {node.attr if node.op == "call" else node.op for node in walk(tensor.body)}
    return "max" in calls and calls <= {"max", "read", "const", "guard", "test", "and"}


def _is_mask(tensor: Tensor) -> bool:
    """Whether it chooses between two numbers that float16 holds exactly."""
    if not (isinstance(tensor, Pointwise) and tensor.body.op == "where" and tensor.dtype == FLOAT32):
        return False
    with np.errstate(over="ignore"):
        return all(side.op == "const" and np.float16(side.attr) == side.attr for side in tensor.body.args[1:])


def storable_as_halves(tensors: Sequence[Tensor], roots: Container[Tensor], is_cpu: bool) -> set[Tensor]:
    """The float32 tensors that products round to float16 anyway, alone or in a sum, and are otherwise only added."""
    rounded: set[Tensor] = set()
    added: set[Tensor] = set()
    exact: set[Tensor] = set()
    for tensor in reversed(tensors):
        keeps_parts = is_cpu and isinstance(tensor, Concatenation)  # a CPU's products read them without rounding
        if tensor in roots or keeps_parts or (tensor in added and tensor not in rounded):
            exact.add(tensor)
        is_sum = isinstance(tensor, Pointwise) and tensor.body.op == "call" and tensor.body.attr == "add"
        is_halved = tensor in rounded and tensor not in exact
        if tensor not in exact and is_view(tensor):
            rounded.update(source for source in tensor.sources if source.size == tensor.size)
        elif _rounds_to_halves(tensor) or (is_halved and (is_sum or _only_chooses(tensor))):
            rounded.update(tensor.sources)
        elif isinstance(tensor, TemplateOp) or tensor.halved:
            rounded.update(tensor.halved)
            exact.update(source for source in tensor.sources if source not in tensor.halved)
        else:
            (added if is_sum else exact).update(tensor.sources)
    exact -= {t for t in tensors if (t.is_half or (_is_mask(t) and not is_cpu)) and t not in roots}
    return {tensor for tensor in tensors if tensor.dtype == FLOAT32} - exact


def repeats(tensors: Sequence[Tensor], is_cpu: bool) -> dict[Tensor, float]:
    """How often each element would be computed if its tensor were inlined."""
    result: dict[Tensor, float] = defaultdict(float)
    for tensor in reversed(tensors):
        passed_on = max(result[tensor], 1) if isinstance(tensor, Pointwise) and not own_cost(tensor) else 1
        for source, count in _evaluations(tensor, _CPU_BLOCK if is_cpu else _TILE):
            result[source] += passed_on * count / _size_hint(source.size)
    return result
