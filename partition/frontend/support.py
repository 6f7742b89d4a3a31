"""Whether a node can run on the device: its lowering is tried on stand-ins for its inputs."""

import contextlib
from collections.abc import Hashable

import onnx_ir as ir

from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.partition.frontend.lowering import Lowering, attributes_of, constant_for, operator_for
from onnxruntime_ep_opencl.partition.graph.errors import InputError, Unsupported
from onnxruntime_ep_opencl.partition.graph.extract import bodies, is_constant
from onnxruntime_ep_opencl.partition.graph.sequences import is_inner_sequence, sequences_of
from onnxruntime_ep_opencl.partition.ir.host_values import NotOnHost
from onnxruntime_ep_opencl.partition.ir.loop import Region
from onnxruntime_ep_opencl.partition.ir.tensor import Input, Tensor
from onnxruntime_ep_opencl.partition.oplib.registry import Inline, Node
from onnxruntime_ep_opencl.partition.ops import find_operator

_PLAIN_TYPES = frozenset(
    ir.DataType[name]
    for name in (
        "BOOL",
        "FLOAT16",
        "BFLOAT16",
        "FLOAT",
        "DOUBLE",
        *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)),
    )
)
_GUESSED_RANK, _GUESSED_EXTENT = 4, 64
_MOST_VERDICTS = 4096
_verdicts: dict[Hashable, str | None] = {}


def only_moves_data(node: ir.Node) -> bool:
    operator = find_operator(node.domain, node.op_type)
    return operator is not None and operator.moves_data


def in_place_pairs(graph: ir.Graph) -> dict[int, int]:
    """The outputs of `graph` that may be written straight over an input, each with that input."""
    pairs, inputs = {}, {value: number for number, value in enumerate(graph.inputs)}
    for number, value in enumerate(graph.outputs):
        node = value.producer()
        operator = None if node is None else find_operator(node.domain, node.op_type)
        if node is None or operator is None or operator.in_place is None:
            continue
        place = operator.in_place(node).get(value.index() or 0, len(node.inputs))
        source = node.inputs[place] if place < len(node.inputs) else None
        if source is not None and source in inputs and len(source.uses()) == 1 and not source.is_graph_output():
            pairs[number] = inputs[source]
    return pairs


def why_unsupported(node: ir.Node, profile: Profile) -> str | None:
    assert node.graph is not None
    return _reason(node, dict(node.graph.opset_imports), profile)


def _reason(node: ir.Node, opsets: dict[str, int], profile: Profile) -> str | None:
    for body in bodies(node):
        for inner in body:
            if reason := _reason(inner, opsets | body.opset_imports, profile):
                return f"its body has a {inner.op_type} node, and {reason}"
    if not all(map(is_inner_sequence, sequences_of(node))):
        return "its sequence is an input or output, or passes through another kind of operator"
    key = _signature(node, opsets, profile)
    if key not in _verdicts or bodies(node):
        if len(_verdicts) >= _MOST_VERDICTS:
            _verdicts.clear()
        try:
            _try_lowering(node, opsets, profile)
            _verdicts[key] = None
        except Unsupported as refusal:
            _verdicts[key] = str(refusal)
    return _verdicts.get(key)


def _signature(node: ir.Node, opsets: dict[str, int], profile: Profile) -> Hashable:
    """All that a refusal may depend on. Models repeat a few kinds of node many times."""

    def describe(value: ir.Value | None) -> Hashable:
        if value is None or not value.name:
            return None
        weight = value.const_value if is_constant(value) else None
        flags = (
            weight.tobytes() if weight is not None and weight.dtype == ir.DataType.BOOL and weight.size == 1 else b""
        )
        extents = None if value.shape is None else tuple(n if isinstance(n, int) else None for n in value.shape)
        return type(value.type).__name__, value.dtype, extents, weight is not None, flags

    attributes = tuple(
        (name, repr(item.value)) for name, item in node.attributes.items() if item.type != ir.AttributeType.GRAPH
    )
    values = tuple(map(describe, node.inputs)), tuple(map(describe, node.outputs))
    return node.domain, node.op_type, opsets.get(node.domain), attributes, values, profile


def _check_type(value: ir.Value, profile: Profile, raw_types: bool) -> None:
    if value.type is not None and not isinstance(value.type, ir.TensorType):
        raise Unsupported("it takes or gives a sequence, a map or an optional value")
    if value.dtype is not None and value.dtype not in _PLAIN_TYPES and not (raw_types and is_constant(value)):
        raise Unsupported(f"the type {value.dtype.name.lower()} is not implemented")
    if value.dtype == ir.DataType.DOUBLE and not profile.has_double:
        raise Unsupported("the device has no float64")


def _stand_in(number: int, value: ir.Value, lowering: Lowering) -> Tensor:
    if is_constant(value):
        return constant_for(value)
    declared = [None] * _GUESSED_RANK if value.shape is None else value.shape
    shape = [extent if isinstance(extent, int) else _GUESSED_EXTENT for extent in declared]
    return Input(number, lowering.dimensions(value, shape, {}), (value.dtype or ir.DataType.FLOAT).numpy())


def _try_lowering(node: ir.Node, opsets: dict[str, int], profile: Profile) -> None:
    operator = operator_for(node)
    for value in (*node.inputs, *node.outputs):
        if value is not None and value.name and value not in sequences_of(node):
            _check_type(value, profile, operator.raw_types)
    lowering = Lowering(profile, "fp32")
    inputs = [None if value is None else _stand_in(number, value, lowering) for number, value in enumerate(node.inputs)]
    # Guessed shapes may not fit, and values are not known yet. Neither says anything about the real run.
    with contextlib.suppress(InputError, NotOnHost, ValueError, IndexError):
        result = operator.lower(Node(node, opsets.get(node.domain, 1), lowering), *inputs, **attributes_of(node))
        if isinstance(result, Region):
            return
        if isinstance(result, Inline):
            for inner in () if bodies(node) else result.graph:
                operator_for(inner)
            return
        results = [result] if isinstance(result, Tensor) else list(result)
        for number, value in enumerate(node.outputs):
            if value.name and (number >= len(results) or results[number] is None):
                raise Unsupported(f"output {number} is not implemented")
