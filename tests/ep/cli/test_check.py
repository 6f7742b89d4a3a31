import json

import numpy as np
import onnx
import pytest

from onnxruntime_ep_opencl.compiler import programs
from support.helpers import parse_model, random_array


@pytest.fixture
def planted_fault(monkeypatch):
    """Every kernel computes cosines in place of sines, and rounds up in place of down."""
    program = programs._Compiler.program

    def with_wrong_functions(self, cache, source):
        return program(self, cache, "#undef sin\n#define sin cos\n#undef floor\n#define floor ceil\n" + source)

    monkeypatch.setattr(programs._Compiler, "program", with_wrong_functions)


def check(command, body, *arguments, weights=None):
    onnx.save(parse_model(f"g (float[4,64] x) => (float[4,64] y) {{ {body} }}", weights), "m.onnx")
    result = command("check", "m.onnx", "--json", *arguments)
    assert result.output, result.errors
    return result.status, json.loads(result.output)


def test_a_right_model_passes(command):
    status, report = check(command, "a = Sin(x) y = Mul(a, x)")
    assert (status, report["verdict"]) == (0, "match")
    assert report["differences"]["y"] < 1e-6


def test_a_planted_fault_is_found_and_reproduced(command, planted_fault):
    body = "a = Relu(x) b = Add(a, x) [culprit] c = Sin(b) d = Mul(c, a) y = Add(d, b)"
    status, report = check(command, body)
    assert (status, report["verdict"]) == (1, "fault")
    assert [(finding["node"], finding["is_fault"]) for finding in report["findings"]] == [("culprit", True)]
    assert [node.name for node in onnx.load(report["reproducer"]).graph.node] == ["culprit"]
    again = command("check", "m.fault1.onnx", "--inputs", "m.fault1.npz")
    assert again.status == 1
    assert "The Sin node 'culprit' is wrong" in again.output
    assert check(command, body, "--cpu-nodes", "culprit")[0] == 0


def test_a_wrong_stepwise_node_is_not_excused_as_sensitive(command, planted_fault):
    np.savez("x.npz", x=np.arange(256, dtype=np.float32).reshape(4, 64) / 2)
    status, report = check(command, "[culprit] y = Floor(x)", "--inputs", "x.npz")
    assert (status, report["findings"][-1]["node"]) == (1, "culprit")


def test_a_random_model_is_no_fault(command):
    status, report = check(command, "[noise] r = RandomNormalLike(x) y = Add(r, x)")
    assert (status, report["verdict"], report["random_nodes"]) == (0, "random", ["noise"])


def test_a_fault_behind_a_random_node_is_found(command, planted_fault):
    status, report = check(command, "r = RandomNormalLike(x) a = Add(r, x) [culprit] y = Sin(a)")
    assert (status, report["findings"][-1]["node"]) == (1, "culprit")


ILL_CONDITIONED = "a = Tanh(x) b = Mul(a, huge) [wave] c = Cos(b)"


def test_an_ill_conditioned_model_is_no_fault(command):
    np.savez("x.npz", x=random_array(4, 64))
    status, report = check(
        command, f"{ILL_CONDITIONED} y = Add(c, x)", "--inputs", "x.npz", weights={"huge": np.float32(1e7)}
    )
    assert (status, report["verdict"]) == (0, "ill-conditioned")
    assert [finding["node"] for finding in report["findings"]] == ["wave"]


def test_a_fault_behind_an_ill_conditioned_node_is_found(command, planted_fault):
    status, report = check(command, f"{ILL_CONDITIONED} [culprit] y = Sin(c)", weights={"huge": np.float32(1e7)})
    assert status == 1
    assert [(finding["node"], finding["is_fault"]) for finding in report["findings"]] == [
        ("wave", False),
        ("culprit", True),
    ]


def save_int4_model(last):
    random = np.random.default_rng(0)
    weights = {"w": random.integers(0, 256, (64, 2, 16), np.uint8), "s": random_array(128) / 20}
    product = "a = com.microsoft.MatMulNBits<K = 64, N = 64, bits = 4, block_size = 32, accuracy_level = 4>(x, w, s)"
    onnx.save(
        parse_model(f"g (float[4,64] x) => (float[4,64] y) {{ {product}  [last] y = {last}(a) }}", weights), "m.onnx"
    )


def test_a_cpu_provider_that_rounds_activations_is_the_one_that_is_off(command):
    save_int4_model("Neg")
    report = json.loads(command("check", "m.onnx", "--json").output)
    assert report["verdict"] == "cpu-inexact"
    assert report["exact_difference"] < 1e-5 < 1e-3 < report["differences"]["y"]
    for result in (command("check", "m.onnx"), command("bench", "m.onnx", "--seconds", 0)):
        assert result.status == 0
        assert "off: at accuracy_level=4 it rounds activations to 8 bits" in result.output


def test_a_fault_behind_an_inexact_cpu_node_is_found(command, planted_fault):
    save_int4_model("Sin")
    report = json.loads(command("check", "m.onnx", "--json").output)
    assert [(finding["node"], finding["is_fault"]) for finding in report["findings"]] == [("last", True)]


def test_float64_settles_a_sum_that_the_cpu_provider_gets_wrong(command):
    text = "g (float[400000,2] x) => (float[2] y) <int64[1] a = {0}> { [sum] y = ReduceSum<keepdims = 0>(x, a) }"
    onnx.save(parse_model(text), "m.onnx")
    np.savez("x.npz", x=np.full((400_000, 2), 0.1, np.float32))
    report = json.loads(command("check", "m.onnx", "--inputs", "x.npz", "--json").output)
    assert report["verdict"] == "cpu-inexact", report
    assert "agrees with float64" in report["findings"][0]["detail"]
