"""What the conditions of a graph's If nodes depend on."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnxruntime_ep_opencl.partition.graph.extract import values_read

_READ_ONLY_SHAPES = ("Shape", "Size")


def data_behind(value: ir.Value) -> Iterator[ir.Value]:
    """The inputs, of any graph, whose elements `value` depends on. Random numbers count as inputs."""
    seen, pending = {value}, [value]
    while pending:
        value = pending.pop()
        producer = value.producer()
        if value.is_graph_input() or (producer and producer.op_type.startswith("Random")):
            yield value
        elif producer and producer.op_type not in _READ_ONLY_SHAPES:
            fresh = [source for source in values_read(producer) if source not in seen]
            seen.update(fresh)
            pending += fresh


def depends_on_data(value: ir.Value) -> bool:
    return next(data_behind(value), None) is not None


def conditions_of(nodes: Iterable[ir.Node]) -> Iterator[ir.Value]:
    """Each once."""
    seen = set()
    for node in nodes:
        if node.op_type == "If" and (condition := node.inputs[0]) is not None and condition not in seen:
            seen.add(condition)
            yield condition
