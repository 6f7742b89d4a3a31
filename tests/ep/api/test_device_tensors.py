import gc

import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_opencl as opencl
from support.helpers import assert_same, cpu_session, device_session, layer_model, random_array

X = random_array(3, 8)


def after_steps(count):
    reference, state = cpu_session(layer_model()), X
    for _ in range(count):
        (state,) = reference.run(None, {"x": state})
    return state


def step(session, value):
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value)
    opencl.bind_output(binding, "y")
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0]


def warm_session(**options):
    session = device_session(layer_model(), **{"device_tensors": True, **options})
    session.run(None, {"x": X})
    return session


@pytest.mark.parametrize(
    "array",
    [X.T, np.float16(2), np.array([True, False]), np.arange(5) + 2**40, np.empty((3, 0), np.float32)],
    ids=["strided", "scalar", "bool", "int64", "empty"],
)
def test_an_array_survives_the_round_trip(array):
    np.testing.assert_array_equal(opencl.to_host(opencl.to_device(array)), np.asarray(array), strict=True)


def test_text_is_refused():
    with pytest.raises(TypeError, match="holds numbers"):
        opencl.to_device(np.array(["text"]))


def test_a_state_fed_back_100_times_through_two_sessions_costs_one_upload_and_one_download():
    sessions = [warm_session(), warm_session()]
    with opencl.trace() as counters:
        state = opencl.to_device(X)
        for index in range(100):
            state = step(sessions[index % 2], state)
        result = opencl.to_host(state)
    assert (counters.uploads, counters.downloads, counters.waits) == (1, 1, 1)
    assert counters.dispatches >= 100
    expected = X
    for _ in range(100):
        (expected,) = sessions[0].run(None, {"x": expected})
    assert_same([result], [expected])


def test_state_is_updated_in_place():
    session, state = warm_session(), opencl.to_device(X)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    with opencl.trace() as counters:
        for _ in range(3):
            session.run_with_iobinding(binding)
    assert (counters.uploads, counters.downloads) == (0, 0)
    assert_same([opencl.to_host(state)], [after_steps(3)])


def test_an_ordinary_session_takes_a_device_tensor_too():
    session, value = warm_session(device_tensors=False), opencl.to_device(X)
    with opencl.trace() as counters:
        results = session.run(None, {"x": value})
    assert counters.uploads == 0
    assert_same(results, [after_steps(1)])
    assert_same([opencl.to_host(step(session, value))], [after_steps(1)])


@pytest.mark.parametrize("on_cpu", ["MatMul", "Tanh"])
def test_cpu_nodes_get_copies_of_device_tensors(on_cpu):
    session = warm_session(whole=False, cpu_nodes=on_cpu)
    assert_same([opencl.to_host(step(session, step(session, opencl.to_device(X))))], [after_steps(2)])


@pytest.mark.parametrize("method", ["run", "run_with_ort_values"])
@pytest.mark.parametrize("on_cpu", ["MatMul", "MatMul,Tanh"])
def test_an_ordinary_session_refuses_a_device_tensor_that_a_cpu_node_would_read(on_cpu, method):
    session, value = warm_session(whole=False, cpu_nodes=on_cpu, device_tensors=False), opencl.to_device(X)
    with pytest.raises(Exception, match=r"'x' is a device tensor.*device_tensors=True"):
        getattr(session, method)(None, {"x": value})
    assert_same(session.run(None, {"x": ort.OrtValue.ortvalue_from_numpy(X)}), [after_steps(1)])
    assert_same([opencl.to_host(step(session, value))], [after_steps(1)])


def test_cpu_nodes_that_do_not_read_a_device_tensor_are_no_obstacle():
    session = warm_session(whole=False, cpu_nodes="Tanh", device_tensors=False)
    assert_same(session.run(None, {"x": opencl.to_device(X)}), [after_steps(1)])


def test_a_tensor_outlives_its_session_and_both_give_their_memory_back():
    warm_session()
    gc.collect()
    before = opencl.device_bytes()
    session = warm_session()
    value = step(session, opencl.to_device(X))
    del session
    assert opencl.device_bytes() > before
    assert_same([opencl.to_host(value)], [after_steps(1)])
    del value
    assert opencl.device_bytes() == before
