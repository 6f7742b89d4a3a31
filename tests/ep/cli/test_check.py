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
