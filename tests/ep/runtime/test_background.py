import threading

import numpy as np
import pytest

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.compiler import programs
from support.helpers import assert_same, cpu_session, device_session, layer_model, parse_model, random_array

W = random_array(8, 8)


def counted_run(session, rows=3):
    x = random_array(rows, 8)
    with opencl.trace() as counters:
        assert_same(session.run(None, {"x": x}), [np.tanh(x @ W)])
    return counters


@pytest.fixture
def gate(monkeypatch):
    """Builds wait for it."""
    opened, program = threading.Event(), programs._Compiler.program
    monkeypatch.setattr(programs._Compiler, "program", lambda *arguments: opened.wait(60) and program(*arguments))
    yield opened
    opened.set()
    assert opencl.wait_for_builds(60)


@pytest.mark.parametrize("device_tensors", [False, True])
def test_the_cpu_answers_until_the_build_has_ended(gate, device_tensors):
    session = device_session(layer_model(), background_builds=True, device_tensors=device_tensors)
    for rows in (3, 3, 5):
        counters = counted_run(session, rows)
        assert (counters.interim_runs, counters.dispatches, counters.fallbacks) == (1, 0, 0)
    assert not opencl.wait_for_builds(0)
    gate.set()
    assert opencl.wait_for_builds(60)
    for rows in (3, 5):
        counters = counted_run(session, rows)
        assert counters.dispatches > 0 and counters.interim_runs == 0


def test_a_branch_that_is_first_taken_later_is_built_in_the_background_too():
    model = parse_model(
        """g (float[N,8] x) => (float[N,8] y) <float zero = {0}> {
        s = ReduceSum<keepdims = 0>(x)  c = Greater(s, zero)
        y = If(c) <then_branch = t () => (float[N,8] p) { p = MatMul(x, w) },
                   else_branch = e () => (float[N,8] q) { q = Softmax(x) }>
    }""",
        {"w": W},
    )
    session = device_session(model, background_builds=True, whole=False)
    for sign in (1, -1):
        feeds = {"x": sign * np.abs(random_array(3, 8))}
        for is_first in (True, False):
            with opencl.trace() as counters:
                assert_same(session.run(None, feeds), cpu_session(model).run(None, feeds))
            assert bool(counters.interim_runs) == is_first
            assert opencl.wait_for_builds(60)


def test_a_session_can_be_dropped_during_its_build(gate):
    before, session = opencl.device_bytes(), device_session(layer_model(), background_builds=True)
    counted_run(session)
    del session
    gate.set()
    assert opencl.wait_for_builds(60)
    assert opencl.device_bytes() <= before


def test_a_failed_build_follows_on_error(monkeypatch):
    def refuse(*arguments):
        raise programs.BuildError("no compiler today")

    strict = device_session(layer_model(), background_builds=True)
    lenient = device_session(layer_model(), background_builds=True, on_error="fallback")
    monkeypatch.setattr(programs._Compiler, "program", refuse)
    with pytest.warns(opencl.FallbackWarning, match="no compiler today"):
        for session in (strict, lenient):
            counted_run(session)
        assert opencl.wait_for_builds(60)
    monkeypatch.undo()
    with pytest.raises(Exception, match="no compiler today"):
        counted_run(strict)
    for session in (strict, lenient):
        counted_run(session)
        assert opencl.wait_for_builds(60)
        assert counted_run(session).dispatches > 0
