import hypothesis.strategies as st
import numpy as np
import onnx
import onnx_ir as ir
from hypothesis import given, settings

from onnxruntime_ep_opencl.device.devices import open_device
from onnxruntime_ep_opencl.partition.frontend.carve import carve
from onnxruntime_ep_opencl.partition.graph.extract import extract
from support.helpers import parse_model


def load(text, weights=None):
    return ir.from_proto(onnx.shape_inference.infer_shapes(parse_model(text, weights)))


def carved(model, cpu_nodes=("Neg",)):
    carving = carve(model.graph, open_device().profile, cpu_nodes)
    return [[node.outputs[0].name for node in group] for group in carving.groups]


def test_parallel_branches_around_cpu_nodes_share_groups():
    model = load("""g (float[4] x) => (float[4] y) {
        a = Relu(x)  b = Neg(a)  c = Relu(b)  d = Exp(x)  e = Neg(d)  f = Exp(e)  y = Add(c, f)
    }""")
    assert carved(model) == [["a", "d"], ["c", "f", "y"]]


def test_an_island_that_only_moves_data_stays_on_the_cpu_in_a_mixed_model():
    model = load("g (float[2,3] x) => (float[3,2] y) { a = Transpose(x)  b = Neg(a)  y = Relu(b) }")
    assert carved(model) == [["y"]]
    assert carved(load("g (float[2,3] x) => (float[3,2] y) { y = Transpose(x) }")) == [["y"]]


def test_work_on_a_weight_goes_where_its_reader_is():
    text = """g (float[4] x) => (float[4] y) {
        u = Exp(w)  v = Relu(w)  n = Neg(v)  a = Relu(x)  b = Neg(a)  c = Add(b, u)  y = Add(c, n)
    }"""
    assert carved(load(text, {"w": np.ones(4, np.float32)})) == [["a"], ["u", "c", "y"]]


def test_a_value_that_a_body_reads_is_an_edge_and_an_input():
    model = load("""g (float[4] x, bool c) => (float[4] y) {
        a = Relu(x)
        y = If(c) <then_branch = t () => (float[4] p) { p = Exp(a) }, else_branch = e () => (float[4] q) { q = Exp(x) }>
    }""")
    relu, branch = model.graph
    assert [value.name for value in extract(model, [relu]).graph.outputs] == ["a"]
    assert [value.name for value in extract(model, [branch]).graph.inputs] == ["c", "a", "x"]
    assert carved(model, ["Exp"]) == [["a"]]


@settings(deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=14))
def test_groups_are_convex_and_as_few_as_possible(recipe):
    lines, visits = [], [{"ends_on_device": False, "count": 0}]
    for index, (on_cpu, left, right) in enumerate(recipe, 1):
        sources = (left % index, right % index)
        lines.append(f"v{index} = {'Sub' if on_cpu else 'Add'}(v{sources[0]}, v{sources[1]})")
        count = max(visits[s]["count"] + (not on_cpu and not visits[s]["ends_on_device"]) for s in sources)
        visits.append({"ends_on_device": not on_cpu, "count": count})
    model = load(f"g (float[4] v0) => (float[4] v{len(recipe)}) {{ {' '.join(lines)} }}")
    groups = carve(model.graph, open_device().profile, ["Sub"]).groups

    assert len(groups) == max(visit["count"] for visit in visits)  # the most separate visits that one path makes
    for group in groups:
        after = set()
        for node in model.graph:
            if node in group:
                assert after.isdisjoint(node.predecessors())
            elif any(source in group or source in after for source in node.predecessors()):
                after.add(node)
