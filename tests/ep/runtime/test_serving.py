"""Runs beside other threads, other models and builds."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.compiler import programs
from onnxruntime_ep_opencl.device import contexts, driver, queue
from onnxruntime_ep_opencl.runtime import plan_cache
from scripts.benchmark.serving_models import products
from support.faults import block, intercepting
from support.helpers import assert_same, device_session, layer_model, parse_model, random_array

X, W = random_array(3, 8), random_array(8, 8)
PATIENCE = 60
ENDLESS = """g (int64 n, float[64] x) => (float[64] y) {
    y = Loop(n, "", x) <body = b (int64 i, bool c, float[64] s) => (bool d, float[64] r) {
        d = Identity(c)  r = Tanh(s) }> }"""


def check_run(session, x=X):
    assert_same(session.run(None, {"x": x}), [np.tanh(x @ W)])


def warm(**options):
    check_run(session := device_session(layer_model(), **options))
    return session


def bound(session, value):
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value)
    opencl.bind_output(binding, "y")
    return binding


@contextmanager
def held_up(pool):
    """What this thread submits does not start."""
    gate = pool.run(None, lambda context: block(context.queue.opencl))
    try:
        yield
    finally:
        gate.set_status(0)


@pytest.mark.parametrize("rows", [3, 200, 100_000])
@pytest.mark.parametrize("memory", ["pool", "staged"])
def test_a_run_lets_go_of_pythons_lock_once(memory, rows, request):
    request.getfixturevalue(memory)
    session, feeds = device_session(layer_model()), {"x": random_array(rows, 8)}
    for _ in range(50):
        session.run(None, feeds)
    runner, places, interval = threading.get_ident(), set(), sys.getswitchinterval()
    done = threading.Event()

    def look():
        while not done.wait(1e-5):
            frame = sys._current_frames()[runner]
            if frame.f_globals.get("__name__", "").startswith("onnxruntime_ep_opencl"):
                places.add(frame.f_code.co_name)

    (looker := threading.Thread(target=look)).start()
    sys.setswitchinterval(PATIENCE)  # so that it runs only when the lock is given up freely
    try:
        deadline = time.monotonic() + PATIENCE
        while not places and time.monotonic() < deadline:
            for _ in range(100):
                session.run(None, feeds)
    finally:
        sys.setswitchinterval(interval)
        done.set()
        looker.join()
    assert places - {"uninterrupted", "wait"} == {"issue"}  # the others start the threads for large copies, once


@pytest.mark.parametrize("place", [(plan_cache, "first_plan"), (programs._Compiler, "program")])
def test_warm_runs_go_on_while_another_shape_of_the_same_session_is_planned_and_built(place, monkeypatch):
    model = parse_model("g (float[] x) => (float[] y) { a = MatMul(x, w)  y = Tanh(a) }", {"w": W})
    session, other = device_session(model), warm()
    check_run(session)
    real, entered, may_go_on = getattr(*place), threading.Event(), threading.Event()
    monkeypatch.setattr(*place, lambda *given: entered.set() or (may_go_on.wait(PATIENCE) and real(*given)))
    with ThreadPoolExecutor(1) as threads:
        cold = threads.submit(check_run, session, X[None])
        assert entered.wait(PATIENCE)
        check_run(session), check_run(other)
        assert not cold.done()
        may_go_on.set()
        cold.result()


def test_a_build_leaves_another_threads_context_to_it(pool, monkeypatch):
    monkeypatch.setattr(contexts, "_IN_USE_SECONDS", PATIENCE)
    warm()
    with ThreadPoolExecutor(1) as threads:
        threads.submit(warm).result()
    assert [context.last_thread == threading.get_ident() for context in pool.contexts] == [True, False]


def test_four_runs_of_one_session_are_in_progress_at_once(pool):
    session, meeting = warm(), threading.Barrier(4, timeout=PATIENCE)
    with intercepting(driver.finish, lambda finish, *given: 0 * meeting.wait() + finish(*given)):  # noqa: SIM117
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(check_run, [session] * 4, [random_array(3, 8, seed=seed) for seed in range(4)]))
    assert len(pool.contexts) == 4 and not meeting.broken


def test_a_model_answers_while_another_waits_for_the_device(pool):
    slow, quick = warm(), warm()
    with ThreadPoolExecutor(1) as threads, held_up(pool):
        waiting = threads.submit(check_run, slow)
        while not pool._busy:
            time.sleep(0.001)
        check_run(quick)
        assert not waiting.done()
    waiting.result()


def test_a_long_run_pauses_for_a_short_one(pool, monkeypatch):
    monkeypatch.setattr(contexts, "_YOUNG_SECONDS", PATIENCE)
    model = products(3, 8, 30)
    long, short, order = device_session(model.data), warm(), []
    expected = long.run(None, model.feeds)
    with ThreadPoolExecutor(1) as threads:
        pool.run(None, lambda _: threads.submit(check_run, short).result())  # so that it is warm in a second context
        main = threading.get_ident()

        def slowly(launch, *arguments):
            order.append("long" if threading.get_ident() == main else "short")
            if order.count("long") == 35 and order[-1] == "long":
                threads.submit(check_run, short)
            time.sleep(0.01 if order[-1] == "long" else 0.3)
            order.append("short has launched") if threading.get_ident() != main else None
            return launch(*arguments)

        with intercepting(driver.launch, slowly):
            for _ in range(2):  # the first shows that it is long
                assert_same(long.run(None, model.feeds), expected)
    assert order.index("short has launched") - order.index("short") < 5 and order[-1] == "long"


@pytest.mark.parametrize(("work", "pauses"), [((1, 100), False), ((1, 10), True), ((2, 100), True)])
def test_a_long_run_does_not_pause_for_its_like(pool, monkeypatch, work, pauses):
    monkeypatch.setattr(contexts, "_YOUNG_SECONDS", PATIENCE)
    old, young = pool.contexts[0], pool._add_context()
    old.work, young.work, young.last_run = (1, 100), work, time.perf_counter()
    pool._busy["young"] = young
    monkeypatch.setattr(time, "sleep", lambda _: pool._busy.clear())
    old.queue.give_way()
    assert (pool._busy.pop("young", None) is None) == pauses


def test_a_tensor_is_read_in_another_queue_only_once_it_has_been_written(pool):
    session = warm(device_tensors=True)
    binding = bound(session, opencl.to_device(X))
    session.run_with_iobinding(binding)
    binding = bound(session, opencl.to_device(2 * X))
    with ThreadPoolExecutor(1) as threads:
        with held_up(pool):
            session.run_with_iobinding(binding)
            value = binding.get_outputs()[0]
            reading = pool.run(None, lambda _: (job := threads.submit(opencl.to_host, value), time.sleep(0.2)) and job)
            assert not reading.done()
        assert_same([reading.result()], [np.tanh(2 * X @ W)])


def test_runs_whose_outputs_stay_on_the_device_start_by_themselves(pool):
    session = warm(device_tensors=True)
    session.run_with_iobinding(bound(session, opencl.to_device(X)))
    event, deadline = pool.contexts[0].queue.in_flight[-1].event, time.monotonic() + PATIENCE
    while event.command_execution_status:
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize("calls", ["runs", "synchronising"])
def test_the_host_gets_only_a_few_runs_ahead_and_synchronising_waits(pool, calls):
    session, started = warm(device_tensors=True), []
    binding = bound(session, opencl.to_device(X))
    session.run_with_iobinding(binding)

    def go_on():
        for _ in range(100 if calls == "runs" else 1):
            session.run_with_iobinding(binding)
            started.append(None)
        binding.synchronize_outputs()

    with ThreadPoolExecutor(1) as threads:
        with held_up(pool):
            job = threads.submit(go_on)
            time.sleep(0.3)
            assert not job.done() and len(started) <= queue.MOST_IN_FLIGHT
        job.result()
    assert_same([opencl.to_host(binding.get_outputs()[0])], [np.tanh(X @ W)])


@pytest.mark.parametrize("mode", ["ORT_SEQUENTIAL", "ORT_PARALLEL"])
@pytest.mark.filterwarnings("error")
def test_terminate_ends_a_loop(mode):
    options = opencl.session_options()
    options.execution_mode = getattr(ort.ExecutionMode, mode)
    session, stop = ort.InferenceSession(parse_model(ENDLESS).SerializeToString(), options), ort.RunOptions()
    x = random_array(64)
    with ThreadPoolExecutor(1) as threads, opencl.trace() as counters:
        job = threads.submit(session.run, None, {"n": np.array(2_000_000), "x": x}, stop)
        while counters.dispatches < 100 and not job.done():
            time.sleep(0.001)
        stop.terminate = True
        launched = counters.dispatches
        with pytest.raises(Exception, match="terminate flag"):
            job.result()
        assert counters.dispatches < launched + 10_000 and not counters.fallbacks
        stop.terminate = False
        assert_same(session.run(None, {"n": np.array(2), "x": x}, stop), [np.tanh(np.tanh(x))])
