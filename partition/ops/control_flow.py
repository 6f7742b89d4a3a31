"""If, Loop and Scan. A plan holds the branch that was taken, and a loop's body once for each turn."""

from collections.abc import Callable, Sequence
from functools import partial

import onnx_ir as ir

from onnxruntime_ep_opencl.kernels_cl import index as ix
from onnxruntime_ep_opencl.kernels_cl.expr import BOOL, INT64, Buffer, Expr, Store, from_index
from onnxruntime_ep_opencl.kernels_cl.index import Index
from onnxruntime_ep_opencl.kernels_cl.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.pointwise import pointwise_kernel
from onnxruntime_ep_opencl.partition import algebra
from onnxruntime_ep_opencl.partition.errors import Unsupported
from onnxruntime_ep_opencl.partition.host_values import host_index, opaque
from onnxruntime_ep_opencl.partition.registry import Inline, Lowered, Node, lowers
from onnxruntime_ep_opencl.partition.tensor import Constant, Known, Launch, Map, Tensor

MOST_TURNS = 1024
_TOO_LONG = f"a loop of more than {MOST_TURNS:,} turns stays on the CPU"


@lowers("If")
def branch(node: Node, condition: Tensor, *, then_branch: ir.Graph, else_branch: ir.Graph) -> Inline:
    return Inline(then_branch if node.assume.holds(node.value(condition)) else else_branch)


def _stacked(node: Node, turns: Sequence[Tensor], declared: ir.Value, axis: int = 0) -> Tensor:
    if not turns:
        extents = [extent if isinstance(extent, int) else 0 for extent in declared.shape or ()]
        return algebra.full([0, *extents], 0, (declared.dtype or ir.DataType.FLOAT).numpy())
    shape, axis = list(turns[0].shape), node.axis(axis, turns[0].rank + 1)
    for turn in turns:
        node.require_shape(turn, shape, "the output of one turn")
    stacked = (*shape[:axis], opaque(len(turns)), *shape[axis:])

    def generate(read: Callable[..., Expr], buffers: list[Buffer]) -> list[Kernel]:
        """A copy for each turn, so that another number of turns needs no other kernel."""

        def stores(number: int, at: Sequence[Index]) -> list[Store]:
            offset = ix.flatten((*at[:axis], opaque(number), *at[axis:]), stacked)
            return [Store(buffers[0], offset, read(turns[number], at))]

        return [pointwise_kernel(shape, partial(stores, number), node.profile) for number in range(len(turns))]

    return Launch(turns, [(stacked, turns[0].dtype)], generate).results[0]


def _carried(tensor: Tensor) -> Tensor:
    """Stored, so that expressions do not grow with every turn. A counter is not compiled in."""
    if isinstance(tensor, Constant) and tensor.size == 1 and tensor.dtype.kind == "i" and tensor.fetch().item() >= 0:
        return Known(tensor.shape, tensor.dtype, [from_index(opaque(tensor.fetch().item()), tensor.dtype)])
    if not isinstance(tensor, Map):
        return tensor
    return Map(tensor.shape, lambda *at: tensor[at], inverse=lambda at: at, stored=True)


@lowers("Loop")
def loop(node: Node, count: Tensor | None, condition: Tensor | None, *initial: Tensor, body: ir.Graph) -> Lowered:
    is_counted = condition is None or (isinstance(condition, Constant) and _keeps_condition(body))
    if is_counted and isinstance(count, Constant) and max(node.numbers(count), default=0) > MOST_TURNS:
        raise Unsupported(_TOO_LONG)
    limit = None if count is None else host_index(node.value(count))

    def turn(node: Node, going: Tensor, state: Sequence[Tensor], history: Sequence[Sequence[Tensor]]) -> Lowered:
        number = len(history)
        if not ((limit is None or node.assume.at_least(limit, number + 1)) and node.assume.holds(node.value(going))):
            declared = body.outputs[1 + len(initial) :]
            return [*state, *(_stacked(node, [row[n] for row in history], value) for n, value in enumerate(declared))]
        if number >= MOST_TURNS:
            raise Unsupported(_TOO_LONG)

        def then(node: Node, outputs: list[Tensor]) -> Lowered:
            results = [_carried(tensor) for tensor in outputs[1:]]
            return turn(node, outputs[0], results[: len(initial)], [*history, results[len(initial) :]])

        counter = Known((), INT64, [from_index(opaque(number))])
        return Inline(
            body, [counter, algebra.full(going.shape, 1, BOOL), *state], then, [t for row in history for t in row]
        )

    return turn(node, condition or algebra.scalar(True, BOOL), [_carried(tensor) for tensor in initial], [])


def _keeps_condition(body: ir.Graph) -> bool:
    result = body.outputs[0]
    while (producer := result.producer()) and producer.op_type == "Identity" and producer.inputs[0]:
        result = producer.inputs[0]
    return result is body.inputs[1]


@lowers("Scan")
def scan(
    node: Node,
    *inputs: Tensor,
    body: ir.Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Lowered:
    if node.opset < 9:
        raise Unsupported("Scan before opset 9 is not implemented")
    states = len(inputs) - num_scan_inputs
    sequences, declared = inputs[states:], body.outputs[states:]
    axes = [
        node.axis(axis, x.rank) for axis, x in zip(scan_input_axes or [0] * num_scan_inputs, sequences, strict=True)
    ]
    turns = node.assume.fixed(sequences[0].shape[axes[0]])
    if turns > MOST_TURNS:
        raise Unsupported(_TOO_LONG)
    fits = all(node.assume.equal(x.shape[axis], turns) for x, axis in zip(sequences, axes, strict=True))
    node.require(fits, "the scanned inputs differ in length")

    def slice_of(number: int, turn: int) -> Tensor:
        x, axis = sequences[number], axes[number]
        place = opaque(turns - 1 - turn if scan_input_directions and scan_input_directions[number] else turn)
        return Map((*x.shape[:axis], *x.shape[axis + 1 :]), lambda *at: x[(*at[:axis], place, *at[axis:])])

    def output(node: Node, number: int, history: Sequence[Sequence[Tensor]]) -> Tensor:
        ordered = history[::-1] if scan_output_directions and scan_output_directions[number] else history
        axis = scan_output_axes[number] if scan_output_axes else 0
        return _stacked(node, [row[number] for row in ordered], declared[number], axis)

    def turn(node: Node, state: Sequence[Tensor], history: Sequence[Sequence[Tensor]]) -> Lowered:
        if len(history) == turns:
            return [*state, *(output(node, number, history) for number in range(len(declared)))]

        def then(node: Node, outputs: list[Tensor]) -> Lowered:
            results = [_carried(tensor) for tensor in outputs]
            return turn(node, results[:states], [*history, results[states:]])

        slices = [slice_of(number, len(history)) for number in range(num_scan_inputs)]
        return Inline(body, [*state, *slices], then, [tensor for row in history for tensor in row])

    return turn(node, inputs[:states], [])
