import gc
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.plugin.allocator import VENDOR_ID
from support.helpers import assert_same, cpu_session, device_session, layer_model, parse_model, random_array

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


def test_a_small_host_output_beside_state_on_the_device_costs_no_second_wait():
    body = "row = Gather(table, token) next = Add(state, row) y = Neg(next)"
    table = random_array(5, 8)
    model = parse_model(
        f"g (int64[1] token, float[1,8] state) => (float[1,8] next, float[1,8] y) {{ {body} }}", {"table": table}
    )
    session, state = device_session(model, device_tensors=True), opencl.to_device(np.zeros((1, 8), np.float32))
    binding = session.io_binding()
    binding.bind_ortvalue_input("state", state)
    binding.bind_ortvalue_output("next", state)
    for token in range(5):
        binding.bind_cpu_input("token", np.array([token]))
        binding.bind_output("y") if token < 4 else opencl.bind_output(binding, "y")
        with opencl.trace() as counters:
            session.run_with_iobinding(binding)
        assert token < 3 or (counters.uploads, counters.waits) == (1, 1)
        assert_same([opencl.to_host(binding.get_outputs()[1])], [-table[: token + 1].sum(0, keepdims=True)])
    binding.bind_ortvalue_input("state", binding.get_outputs()[1])  # which was expected to go to the host
    opencl.bind_output(binding, "y")
    for _ in range(2):
        session.run_with_iobinding(binding)
        assert_same([opencl.to_host(state)], [table[4:] - table.sum(0, keepdims=True)])


def test_a_host_input_that_stays_bound_is_copied_once_and_moves_to_the_device():
    session, x = warm_session(), np.tile(X, (100, 1))
    binding, expected = session.io_binding(), np.tile(after_steps(1), (100, 1))
    binding.bind_cpu_input("x", x)
    x[:] = 0
    for uploads in (1, 1, 0):
        opencl.bind_output(binding, "y")
        with opencl.trace() as counters:
            session.run_with_iobinding(binding)
        assert (counters.uploads, counters.waits) == (uploads, 0)
        assert_same([opencl.to_host(binding.get_outputs()[0])], [expected])


def test_scratch_memory_has_no_room_for_tensors_that_are_used_where_they_lie():
    body = "a = ReduceMax<keepdims=0>(x) b = Add(a, w) c = CumSum(b, zero) d = CumSum(c, zero) y = CumSum(d, zero)"
    weights = {"w": random_array(1 << 20), "zero": np.int64(0)}
    session = device_session(parse_model(f"g (float[N] x) => (float[M] y) {{ {body} }}", weights), device_tensors=True)
    x = opencl.to_device(random_array(1 << 22))
    before = opencl.device_bytes()
    with opencl.trace() as counters:
        step(session, x)
    assert counters.peak_device_bytes - before < 20 << 20  # w, y and two slots have 4 MiB each, and x 16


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


def run_async(session, value):
    answers = queue.Queue()
    session.run_async(["y"], {"x": value}, lambda results, _, error: answers.put(error or results), None)
    return answers.get(timeout=60)


RUNS = {
    "run": lambda session, value: session.run(None, {"x": value}),
    "ort values": lambda session, value: [session.run_with_ort_values(None, {"x": value})[0].numpy()],
    "binding": lambda session, value: [opencl.to_host(step(session, value))],
    "async": run_async,
}


@pytest.mark.parametrize("method", RUNS)
@pytest.mark.parametrize("on_cpu", ["MatMul", "MatMul,Tanh"])
def test_cpu_nodes_of_an_ordinary_session_read_device_tensors(on_cpu, method):
    options = opencl.session_options(on_error="raise", cpu_nodes=on_cpu)
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(layer_model().SerializeToString(), options)
    assert_same(RUNS[method](session, opencl.to_device(X)), [after_steps(1)])
    assert_same(RUNS[method](session, step(warm_session(), opencl.to_device(X))), [after_steps(2)])


@pytest.mark.parametrize("on_cpu", ["Tanh", "Neg", "Tanh,Neg"])
def test_cpu_nodes_of_an_ordinary_session_write_and_read_bound_outputs(on_cpu):
    model = parse_model("g (float[N,8] x) => (float[N,8] y, float[N,8] z) { y = Tanh(x)  a = Neg(y)  z = Exp(a) }")
    session = device_session(model, whole=False, optimize=False, cpu_nodes=on_cpu)
    y = opencl.to_device(X)
    z = ort.OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32, "gpu", 0, VENDOR_ID)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_output("y", y)
    binding.bind_ortvalue_output("z", z)
    with opencl.trace() as counters:
        session.run_with_iobinding(binding)
    assert counters.dispatches > 0
    assert_same([opencl.to_host(y), opencl.to_host(z)], [np.tanh(X), np.exp(-np.tanh(X))])


def test_only_tensors_that_fit_a_cpu_node_are_copied_for_it():
    session = warm_session(whole=False, cpu_nodes="MatMul,Tanh", device_tensors=False)
    gc.collect()
    with opencl.trace() as others:  # tensors that earlier tests have left
        session.run(None, {"x": X})
    values = [opencl.to_device(array) for array in (X, X.T, X.astype(np.int32), X[None])]
    with opencl.trace() as counters:
        assert_same(session.run(None, {"x": values[0]}), [after_steps(1)])
    assert (counters.downloads - others.downloads, counters.uploads) == (1, 0)


def test_threads_pass_their_own_device_tensors_to_cpu_nodes():
    session = warm_session(whole=False, cpu_nodes="MatMul", device_tensors=False)
    weight = random_array(8, 8)

    def work(seed):
        x = random_array(3, 8, seed=seed)
        assert_same(session.run(None, {"x": opencl.to_device(x)}), [np.tanh(x @ weight)])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(400)))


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
