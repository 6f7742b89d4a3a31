"""A failed command gives a fallback or an error, never a wrong result, and then a fresh context."""

import gc
import time
import weakref
from contextlib import contextmanager

import numpy as np
import pytest

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.common import pages
from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.device.contexts import pool_of
from support.faults import ending_in_a_failed_event, fail_a_command, refusing
from support.helpers import assert_same, device_session, layer_model, random_array

W = random_array(8, 8)


@pytest.fixture(autouse=True)
def _no_lost_tensor_outlives_its_test():
    yield
    gc.collect()


@pytest.fixture(params=["command", "event", "finish"])
def failing(request, device):
    if request.param == "command" and "rusticl" not in device.listed.driver:
        pytest.skip("only on Rusticl does a failed user event fail the commands that come later")

    @contextmanager
    def command():
        fail_a_command(device)
        yield

    return {"command": command, "event": ending_in_a_failed_event, "finish": lambda: refusing(driver.finish)}[
        request.param
    ]


def check_run(session, seed=0):
    x = random_array(3, 8, seed=seed)
    with opencl.trace() as counters:
        assert_same(session.run(None, {"x": x}), [np.tanh(x @ W)])
    return counters


@pytest.mark.parametrize("on_error", ["fallback", "raise"])
def test_old_and_new_sessions_go_on_in_a_fresh_context(failing, on_error, device):
    session, bystander = device_session(layer_model(), on_error=on_error), device_session(layer_model())
    check_run(session), check_run(bystander)
    outcome = (
        pytest.warns(opencl.FallbackWarning, match="failed: ")
        if on_error == "fallback"
        else pytest.raises(Exception, match="failed: ")
    )
    with failing(), outcome:
        assert check_run(session, 1).fallbacks == 1
    sessions = [session, bystander, device_session(layer_model())]
    for seed in range(60):
        counters = check_run(sessions[seed % 3], seed)
        assert counters.dispatches and not counters.fallbacks
    assert device.current() is not device


def test_device_tensors_say_that_they_were_lost_until_they_are_overwritten(failing):
    session, x = device_session(layer_model(), device_tensors=True, on_error="fallback"), random_array(3, 8)
    check_run(session)
    source, target, binding = opencl.to_device(x), opencl.to_device(x), session.io_binding()
    binding.bind_ortvalue_input("x", source)
    binding.bind_ortvalue_output("y", target)
    with failing(), pytest.raises(Exception, match=r"contents of tensors .* were lost"):
        session.run_with_iobinding(binding)  # which does not wait
        opencl.to_host(target)
    for use in (lambda: opencl.to_host(source), lambda: session.run_with_iobinding(binding)):
        with pytest.raises(Exception, match="were lost"):
            use()
    binding.bind_ortvalue_input("x", opencl.to_device(2 * x))
    with opencl.trace() as counters:
        session.run_with_iobinding(binding)
    assert counters.dispatches
    assert_same([opencl.to_host(target)], [np.tanh(2 * x @ W)])


@pytest.mark.parametrize("on_cpu", ["MatMul", "MatMul,Tanh"])
def test_a_lost_tensor_fails_only_the_runs_in_which_a_cpu_node_reads_it(on_cpu, device):
    pages.commit(address := pages.reserve(8), 8)
    if pages.may_be_touched(address, 8):
        pytest.skip("this system does not tell which pages were read")
    session, lost = device_session(layer_model(), whole=False, cpu_nodes=on_cpu), opencl.to_device(random_array(3, 8))
    device.lose("a test")
    for _ in range(2):
        check_run(session)
        with pytest.raises(Exception, match="were lost"):
            session.run(None, {"x": lost})


@pytest.mark.parametrize("failing", ["command", "event"], indirect=True)
@pytest.mark.parametrize("waiting", ["synchronising", "running on"])
def test_a_failure_in_a_run_that_does_not_wait_is_reported_later(failing, waiting):
    session = device_session(layer_model(), device_tensors=True)
    check_run(session)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", opencl.to_device(random_array(3, 8)))
    opencl.bind_output(binding, "y")
    with pytest.raises(Exception, match="were lost"):
        with failing():
            session.run_with_iobinding(binding)
        for _ in range(10):
            binding.synchronize_outputs() if waiting == "synchronising" else session.run_with_iobinding(binding)
    assert check_run(session).dispatches


def test_the_lost_context_goes_although_a_session_that_used_it_is_idle(failing, device):
    session, idle = device_session(layer_model()), device_session(layer_model())
    check_run(idle)
    queue = weakref.ref(pool_of(device).contexts[0].queue)
    with failing(), pytest.raises(Exception, match="failed: "):
        check_run(session)
    check_run(session)
    deadline = time.monotonic() + 60
    while queue() or device._context:
        assert time.monotonic() < deadline
        gc.collect()
    assert check_run(idle).dispatches
