"""A mistake in the inputs raises an error that names the node, and the session goes on working."""

import numpy as np
import pytest

import onnxruntime_ep_opencl as opencl
from support.helpers import assert_same, cpu_session, device_session, parse_model, random_array
from support.one_node import node_model
from support.operator_cases import floats, ints

X = random_array(4, 8)
FAR = [4, -5, 2**31, 2**32 + 1, -(2**63)]


def mistake(operator, inputs, number, wrong, message, slow=False, **attributes):
    marks = [pytest.mark.slow] if slow else [pytest.mark.oclgrind]
    return pytest.param(operator, inputs, attributes, f"in{number}", wrong, message, id=operator, marks=marks)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "name", "wrong", "message"),
    [
        mistake("Gather", [X, ints(0, -4)], 1, [ints(0, n) for n in FAR], "out of range"),
        mistake("GatherND", [X, ints([3])], 1, [ints([n]) for n in FAR], "out of range", slow=True),
        mistake("GatherElements", [X, ints([3, 0])], 1, [ints([0, n]) for n in FAR], "out of range", slow=True),
        mistake("ScatterND", [X, ints([3]), X[:1]], 1, [ints([n]) for n in FAR], "out of range"),
        mistake(
            "ScatterElements",
            [X, ints([3]), floats([1])],
            1,
            [ints([n]) for n in FAR],
            "out of range",
            slow=True,
            reduction="add",
        ),
        mistake("ReverseSequence", [X[:, :1], ints(3)], 1, [ints(5), ints(-1)], "out of range", slow=True),
        mistake(
            "Reshape", [X, ints(2, -1)], 1, [ints(5, -1), ints(3, 3), ints(-1, -1), ints(-2, 16)], "cannot reshape"
        ),
        mistake("Add", [X, X], 1, [X[:3], X[:, :2], X[:0]], "broadcast"),
        mistake("Conv", [X[None], X[None, :, :3]], 0, [X[None, :, :2], X[None, :3]], "not fit", slow=True, strides=[2]),
        mistake("MatMul", [X, X.T], 1, [X], "do not multiply", slow=True),
        mistake("Concat", [X, X], 1, [X[:, :3]], "cannot join", slow=True, axis=0),
        mistake("Expand", [X, ints(1, 8)], 1, [ints(3, 8), ints(-2, 8)], "broadcast|negative", slow=True),
        mistake("TopK", [X, ints(2)], 1, [ints(9), ints(-1)], "exceeds|negative", slow=True, outputs=2),
    ],
)
def test_a_mistake_is_reported_and_forgotten(operator, inputs, attributes, name, wrong, message):
    model, feeds = node_model(operator, *inputs, dynamic=True, **attributes)
    model.graph.node[0].name = "culprit"
    session, expected = device_session(model, on_error="fallback"), cpu_session(model).run(None, feeds)
    with opencl.trace() as counters:
        for value in wrong:
            with pytest.raises(Exception, match=f"{operator} node 'culprit': .*({message})"):
                session.run(None, feeds | {name: value})
            assert_same(session.run(None, feeds), expected)
    assert counters.fallbacks == 0
    assert counters.dispatches > 0


def test_a_bad_index_in_a_computed_shape_is_reported():
    model = parse_model("""g (float[N,M] x, int64[1] axis) => (float[?] y) {
        shape = Shape(x)  size = Gather(shape, axis)  y = ConstantOfShape(size) }""")
    session = device_session(model)
    with pytest.raises(Exception, match=r"Gather node .* out of range"):
        session.run(None, {"x": X, "axis": ints(2)})
    assert_same(session.run(None, {"x": X, "axis": ints(-1)}), [np.zeros(8, np.float32)])
