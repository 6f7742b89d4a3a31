"""If, Loop and Scan. Few branches, and few and fixed iterations, are inlined. The rest get plans of their own."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import islice, repeat

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.generic.pointwise import pointwise_kernel
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import atoms_under
from onnxruntime_ep_opencl.kernels_cl.ir.expr import BOOL, INT64, Buffer, Expr, Store, from_index, walk, where
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten
from onnxruntime_ep_opencl.partition.graph.conditions import conditions_of, data_behind, depends_on_data
from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.graph.extract import nodes_behind, values_read
from onnxruntime_ep_opencl.partition.ir.host_values import host_sizes, opaque
from onnxruntime_ep_opencl.partition.ir.loop import Call, Carried, Loop, empty_stack
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, HostTensor, OpaqueOp, Pointwise, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Inline, Lowered, Node, lowers

_MOST_UNROLLED_ITERATIONS, _MOST_UNROLLED_NODES = 256, 4096
_MOST_INLINED_CONDITIONS = 2


@lowers("If")
def branch(node: Node, condition: Tensor, *, then_branch: ir.Graph, else_branch: ir.Graph) -> Inline | Call:
    """An inlined branch fuses with its surroundings, but what follows it is planned once for each path."""
    if not (node.is_called or _is_fixed(condition)):
        assert node.source.graph is not None
        if _is_one_of_many(node.source, node.source.graph) or not node.may_fork(_question(condition)):
            return Call(graph=node.source.graph, node=node.source)
    return Inline(then_branch if node.guards.holds(node.value(condition)) else else_branch)


def _is_fixed(condition: Tensor) -> bool:
    """Whether it is the same in every run, as a test of an unrolled loop's counter is."""
    if not isinstance(condition, HostTensor):
        return isinstance(condition, Constant)
    indices = (index for element in condition.elements for index in element.indices())
    return not any(isinstance(atom, ix.Symbol) for index in indices for atom in atoms_under(index))


def _is_one_of_many(node: ir.Node, graph: ir.Graph) -> bool:
    """Sizes lead to few paths, whatever is asked about them. Data may take any."""
    beyond_the_few = islice(filter(depends_on_data, conditions_of(graph)), _MOST_INLINED_CONDITIONS, None)
    return any(map(depends_on_data, conditions_of([node]))) and next(beyond_the_few, None) is not None


def _question(condition: Tensor) -> Hashable:
    """The same for layers that each make the same test of a size."""
    if not isinstance(condition, HostTensor):
        return condition
    return tuple((part.op, part.args[0] if part.op == "index" else part.attr) for part in walk(*condition.elements))


def _stacks(node: Node, history: Sequence[Sequence[Tensor]], declared: Sequence[ir.Value]) -> list[Tensor]:
    return [_stacked(node, [row[number] for row in history], value) for number, value in enumerate(declared)]


def _stacked(node: Node, iterations: Sequence[Tensor], declared: ir.Value) -> Tensor:
    if not iterations:
        return Constant.of(empty_stack(declared))
    shape = iterations[0].shape
    for iteration in iterations:
        node.require_shape(iteration, shape, "the output of one iteration")
    stacked = (opaque(len(iterations)), *shape)

    def generate(read: Callable[..., Expr], buffers: list[Buffer]) -> list[Kernel]:
        """A copy for each iteration, so that another number of iterations needs no other kernel."""

        def stores(number: int, at: Sequence[Index]) -> list[Store]:
            offset = flatten((opaque(number), *at), stacked)
            return [Store(buffers[0], offset, read(iterations[number], at))]

        return [pointwise_kernel(shape, partial(stores, number), node.profile) for number in range(len(iterations))]

    return OpaqueOp(iterations, [(stacked, iterations[0].dtype)], generate).results[0]


def _carried(tensor: Tensor) -> Tensor:
    """Stored, so that expressions do not grow with every iteration. A counter is not compiled in."""
    if isinstance(tensor, Constant) and tensor.size == 1 and tensor.dtype.kind == "i" and tensor.fetch().item() >= 0:
        return HostTensor(tensor.shape, tensor.dtype, [from_index(opaque(tensor.fetch().item()), tensor.dtype)])
    if not isinstance(tensor, Pointwise):
        return tensor
    return Pointwise(tensor.shape, lambda *at: tensor[at], inverse=lambda at: at, stored=True)


@lowers("Loop")
def loop(node: Node, count: Tensor | None, condition: Tensor | None, *initial: Tensor, body: ir.Graph) -> Lowered:
    condition = condition or algebra.scalar(True, BOOL)
    limit = node.numbers(count)[0] if isinstance(count, Constant) and count.size == 1 else np.iinfo(INT64).max
    if not (_is_short(limit, body) and _stops_by_counting(body) and not _may_diverge(body, body.inputs[0])):
        return _as_loop(node, count or algebra.scalar(np.iinfo(INT64).max, INT64), [condition, *initial], body)

    def iterate(node: Node, going: Tensor, state: Sequence[Tensor], history: Sequence[Sequence[Tensor]]) -> Lowered:
        number = len(history)
        if number == max(limit, 0) or not node.guards.holds(node.value(going)):
            return [*state, *_stacks(node, history, body.outputs[1 + len(initial) :])]

        def then(node: Node, outputs: list[Tensor]) -> Lowered:
            results = [_carried(tensor) for tensor in outputs[1:]]
            return iterate(node, outputs[0], results[: len(initial)], [*history, results[len(initial) :]])

        counter = HostTensor((), INT64, [from_index(opaque(number))])
        return Inline(
            body, [counter, algebra.full(going.shape, 1, BOOL), *state], then, [t for row in history for t in row]
        )

    return iterate(node, condition, [_carried(tensor) for tensor in initial], [])


def _is_short(iterations: int, body: ir.Graph) -> bool:
    return iterations <= _MOST_UNROLLED_ITERATIONS and iterations * len(body) <= _MOST_UNROLLED_NODES


def _may_diverge(body: ir.Graph, counter: ir.Value | None = None) -> bool:
    """Whether data may choose another branch in each iteration."""
    origins = (set(data_behind(condition)) for condition in conditions_of(body.all_nodes()))
    return any(inputs - {counter} and not inputs.isdisjoint(body.inputs) for inputs in origins)


def _stops_by_counting(body: ir.Graph) -> bool:
    """Whether the planner is likely to know each iteration's condition, and so needs no read-back for it."""
    read = [value for node in nodes_behind(body.outputs[:1]) if node.graph is body for value in values_read(node)]
    return all(value.shape is not None and all(extent == 1 for extent in value.shape) for value in read) and not any(
        value.dtype and value.dtype.is_floating_point() for value in read if value.is_graph_input()
    )


def _source(value: ir.Value) -> ir.Value:
    while (producer := value.producer()) and producer.op_type == "Identity" and producer.inputs[0]:
        value = producer.inputs[0]
    return value


def _as_loop(node: Node, count: Tensor, initial: Sequence[Tensor], body: ir.Graph) -> Loop:
    """`initial` starts with the condition. TensorFlow passes weights through a loop's state: those stay constants."""
    node.require(node.guards.equal(count.size, 1), "a count of shape {} should be a scalar", count.shape)
    counter, *inputs = body.inputs
    state = list(map(Carried, inputs, body.outputs, initial))
    carried = [each for each in state if _source(each.output) is not each.input]
    if state[0] not in carried:
        count = algebra.pointwise(node, lambda iterations, going: where(going, iterations, 0), count, initial[0])

    def outputs(results: list[Tensor]) -> list[Tensor]:
        last = dict(zip(carried, results, strict=False))
        return [*(last.get(each, each.initial) for each in state[1:]), *results[len(carried) :]]

    return Loop(
        graph=body,
        title=node.title,
        count=count,
        carried=carried,
        stacked=body.outputs[len(state) :],
        then=outputs,
        has_condition=state[0] in carried,
        counter=counter,
        fixed={each.input: each.initial for each in state if each not in carried},
    )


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
    sequences, declared = list(inputs[states:]), body.outputs[states:]
    axes = [
        node.axis(axis, x.rank) for axis, x in zip(scan_input_axes or [0] * num_scan_inputs, sequences, strict=True)
    ]
    iterations = sequences[0].shape[axes[0]]
    fits = all(node.guards.equal(x.shape[axis], iterations) for x, axis in zip(sequences, axes, strict=True))
    node.require(fits, "the scanned inputs differ in length")

    sequences = [
        _directed(_moved(x, axis, 0), direction)
        for x, axis, direction in zip(sequences, axes, scan_input_directions or repeat(0), strict=False)
    ]

    def outputs(results: Sequence[Tensor]) -> list[Tensor]:
        settings = zip(
            results[states:], scan_output_axes or repeat(0), scan_output_directions or repeat(0), strict=False
        )
        stacks = [_moved(_directed(x, direction), 0, node.axis(axis, x.rank)) for x, axis, direction in settings]
        return [*results[:states], *stacks]

    if not (isinstance(iterations, int) and _is_short(iterations, body) and not _may_diverge(body)):
        carried = list(map(Carried, body.inputs, body.outputs, inputs[:states]))
        sliced = dict(zip(body.inputs[states:], sequences, strict=True))
        count = host_sizes([iterations])
        return Loop(
            graph=body, title=node.title, count=count, carried=carried, stacked=declared, then=outputs, sliced=sliced
        )

    def slice_of(x: Tensor, iteration: int) -> Tensor:
        return Pointwise(x.shape[1:], lambda *at: x[(opaque(iteration), *at)])

    def iterate(node: Node, state: Sequence[Tensor], history: Sequence[Sequence[Tensor]]) -> Lowered:
        if len(history) == iterations:
            return outputs([*state, *_stacks(node, history, declared)])

        def then(node: Node, outputs: list[Tensor]) -> Lowered:
            results = [_carried(tensor) for tensor in outputs]
            return iterate(node, results[:states], [*history, results[states:]])

        slices = [slice_of(x, len(history)) for x in sequences]
        return Inline(body, [*state, *slices], then, [tensor for row in history for tensor in row])

    return iterate(node, inputs[:states], [])


def _moved(x: Tensor, source: int, target: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != source]
    return algebra.transpose(x, [*order[:target], source, *order[target:]])


def _directed(x: Tensor, backwards: int) -> Tensor:
    return algebra.narrow(x, 0, x.shape[0] - 1, x.shape[0], -1) if backwards else x
