"""Estimates of what it costs to compute an element again instead of storing it, in simple instructions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

from onnxruntime_ep_opencl.kernels_cl import index as ix
from onnxruntime_ep_opencl.kernels_cl.expr import walk
from onnxruntime_ep_opencl.kernels_cl.functions import FUNCTIONS
from onnxruntime_ep_opencl.partition.tensor import Anchor, Launch, Map, Position, Product, Reduction, Tensor, reads_in

LOAD = 4
REPEATED = 1.5
DEAREST_REPEATED = LOAD + 5
DEAREST_OPERAND = 3 * LOAD + 6
DEAREST_INLINED = 600
_TILE = 64
_LOOP = 50


def own_cost(tensor: Map) -> float:
    cost = 0
    for node in walk(tensor.body):
        if node.op == "call":
            cost += FUNCTIONS[node.attr].cost
        elif node.op in ("where", "cast", "fold"):
            cost += _LOOP if node.op == "fold" else 1
    return cost


def is_view(tensor: Tensor) -> bool:
    return isinstance(tensor, Map) and tensor.body.op == "read" and len(tensor.reads) == 1


@lru_cache(maxsize=4096)
def _typical(size: ix.Index) -> int:
    return ix.typical(size)


def _count(*positions: Sequence[ix.Index]) -> int:
    loops = {var for position in positions for at in position for var in ix.free_in(at) if isinstance(var, ix.Var)}
    return _typical(ix.product(var.extent for var in loops))


def _evaluations(tensor: Tensor) -> Iterator[tuple[Tensor, float]]:
    """How many elements of each source one evaluation of `tensor` reads."""
    if isinstance(tensor, Map | Reduction):
        picks = isinstance(tensor, Map) and tensor.body.op == "guard" and not own_cost(tensor)
        for source, read in tensor.reads:
            yield source, _typical(source.size) if picks else _count(tensor.vars, read)
    elif isinstance(tensor, Product):
        sides: list[tuple[Position, Position]] = [(tensor.rows, tensor.columns), (tensor.columns, tensor.rows)]
        for operand, (own, other) in zip((tensor.left, tensor.right), sides, strict=True):
            for source, _ in reads_in(operand):
                yield source, _count(tensor.batch, own, tensor.depth) * max(_count(other) / _TILE, 1)
    elif isinstance(tensor, Anchor | Launch):
        for source in tensor.sources:
            yield source, _typical(source.size) * (2 if source in tensor.operands else 1)


def repeats(tensors: Sequence[Tensor]) -> dict[Tensor, float]:
    """How often each element would be computed if its tensor were inlined."""
    result: dict[Tensor, float] = defaultdict(float)
    for tensor in reversed(tensors):
        passed_on = max(result[tensor], 1) if isinstance(tensor, Map) and not own_cost(tensor) else 1
        for source, count in _evaluations(tensor):
            result[source] += passed_on * count / _typical(source.size)
    return result
