import gc
from itertools import pairwise

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx.helper import make_node
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.common import observers
from support.helpers import (
    assert_matches_cpu,
    assert_same,
    build_model,
    cpu_session,
    device_session,
    layer_model,
    parse_model,
    random_array,
)
from support.marks import changes_a_mapped_file

X = {"x": random_array(3, 8)}
BRANCH = """g (float[N,8] x, bool c) => (float[N,8] y) {
    a = Tanh(x)
    y = If(c) <then_branch = t () => (float[N,8] p) { p = Mul(a, w) },
               else_branch = e () => (float[N,8] q) <float[1] k = {3}> { z = Add(x, k)  q = Neg(z) }>
}"""


@pytest.fixture
def carvings():
    seen = []
    observers.on_carved.append(lambda model, groups, reasons: seen.append((model, groups)))
    yield seen
    observers.on_carved.pop()


def test_the_provider_can_be_chosen_by_name():
    opencl.register()
    opencl.register()
    assert opencl.get_ep_names() == ["OpenCLExecutionProvider"]
    providers = [("OpenCLExecutionProvider", {"on_error": "raise"})]
    session = ort.InferenceSession(layer_model().SerializeToString(), providers=providers)
    session.run(None, X)
    with opencl.trace() as counters:
        results = session.run(None, X)
    assert_same(results, cpu_session(layer_model()).run(None, X))
    assert counters.dispatches > 0
    assert (counters.uploads, counters.downloads, counters.waits) == (1, 1, 1)


@pytest.mark.parametrize(("on_cpu", "groups"), [("first", 1), ("middle", 2), ("last", 1)])
def test_cpu_nodes_can_be_in_any_position(on_cpu, groups, carvings):
    names = ["x", "first", "middle", "last"]
    nodes = [make_node("Tanh", [source], [name], name=name) for source, name in pairwise(names)]
    assert_matches_cpu(build_model(nodes, X), X, whole=False, cpu_nodes=on_cpu)
    assert len(carvings[0][1]) == groups


@pytest.mark.parametrize("cpu_nodes", [None, "Neg"])
def test_bodies_read_values_and_weights_from_outside(cpu_nodes):
    feeds = [{**X, "c": np.array(taken)} for taken in (True, False)]
    model = parse_model(BRANCH, {"w": random_array(8)})
    for one_run in feeds:
        counters = assert_matches_cpu(model, one_run, whole=not cpu_nodes, cpu_nodes=cpu_nodes)
        assert counters.downloads == 2 if cpu_nodes else counters.downloads <= 2  # the Tanh, and a part of each branch


def test_the_graph_is_read_with_its_dimension_names_and_attributes(carvings):
    text = """g (float[batch,2,?] x, string[1] s) => (float[batch,?,2] y, string[1] t) {
        a = Transpose<perm = [0, 2, 1]>(x)  b = Gelu<approximate = "tanh">(a)  y = Elu<alpha = 0.25>(b)  t = Identity(s)
    }"""
    device_session(parse_model(text), whole=False, optimize=False)
    graph = carvings[0][0].graph
    attributes = {name: attribute.value for node in graph for name, attribute in node.attributes.items()}
    assert (list(attributes["perm"]), attributes["approximate"], attributes["alpha"]) == ([0, 2, 1], "tanh", 0.25)
    assert [getattr(size, "value", size) for size in graph.inputs[0].shape] == ["batch", 2, None]
    assert all(node.outputs[0].name != "t" for group in carvings[0][1] for node in group)


def test_an_initializer_that_is_also_an_input_can_be_fed():
    model = parse_model("g (float[N,8] x, float[8] w) => (float[N,8] y) { y = Mul(x, w) }", {"w": random_array(8)})
    assert_matches_cpu(model, [X, {**X, "w": random_array(8, seed=1)}])


@changes_a_mapped_file
def test_large_weights_outlive_their_file(tmp_path):
    weights = {"w": random_array(300_000)}
    model = parse_model("g (float[300000] x) => (float[300000] y) { y = Mul(x, w) }", weights)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    session = device_session(tmp_path / "m.onnx")
    (tmp_path / "m.data").write_bytes(b"")
    gc.collect()
    assert_same(session.run(None, {"x": weights["w"]}), [weights["w"] ** 2])


def test_a_mistake_in_the_inputs_is_an_ordinary_error_and_no_fallback():
    model = parse_model("g (float[N] a, float[M] b) => (float[N] y) { y = Mul(a, b) }")
    session = device_session(model, on_error="fallback")
    with opencl.trace() as counters:
        with pytest.raises(InvalidArgument):
            session.run(None, {"a": random_array(3), "b": random_array(4)})
        assert_same(session.run(None, {"a": random_array(4), "b": random_array(4)}), [random_array(4) ** 2])
    assert counters.fallbacks == 0
    assert counters.dispatches > 0


def test_names_change_nothing():
    assert_matches_cpu(layer_model(), X)
    names = ['"}\n*/ kernel void run() {{ {% x %}', "'\\\r\n#error ñ 名", "w; /* %s {0}", "\t__global float *y"]
    nodes = [
        make_node("MatMul", [names[0], names[2]], [names[1]], name=names[3]),
        make_node("Tanh", [names[1]], [names[3]], name=names[0]),
    ]
    model = build_model(nodes, {names[0]: (np.float32, [names[1], 8])}, weights={names[2]: random_array(8, 8)})
    assert assert_matches_cpu(model, {names[0]: X["x"]}).compilations == 0


def test_large_outputs_outlive_later_runs_of_other_sizes():
    """A CPU device writes them straight into the caller's arrays."""
    session = device_session(parse_model("g (float[N,16] x) => (float[N,16] y) { y = Neg(x) }"))
    inputs = [random_array(rows, 16, seed=seed) for seed, rows in enumerate([40_000, 40_000, 3, 50_000, 30_000])]
    with opencl.trace() as counters:
        results = [session.run(None, {"x": x})[0] for x in inputs]
    assert counters.dispatches == len(inputs)
    for result, x in zip(results, inputs, strict=True):
        np.testing.assert_array_equal(result, -x)


def test_a_session_says_which_device_it_got(device):
    got = opencl.device_of(device_session(layer_model()))
    assert (got.index, got.name, got.kind) == (device.listed.index, device.info.name, device.listed.kind)
    assert opencl.device_of(cpu_session(layer_model())) is None
    assert opencl.device_of(device_session(layer_model(), whole=False, cpu_nodes="MatMul,Tanh")) is None
