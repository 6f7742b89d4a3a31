"""Threads, signals, forks and exits."""

import gc
import os
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_opencl as opencl
from support.helpers import assert_same, device_session, layer_model, random_array, run_python
from support.marks import needs_fork

W = random_array(8, 8)


def check_run(session, rows):
    x = random_array(rows, 8)
    assert_same(session.run(None, {"x": x}), [np.tanh(x @ W)])


@pytest.mark.parametrize("shared", [True, False], ids=["one session", "a session each"])
def test_eight_threads_with_mixed_shapes_all_get_the_right_answer(shared):
    common = device_session(layer_model())

    def work(thread):
        session = common if shared else device_session(layer_model(), device_tensors=thread % 2 == 0)
        for run in range(200):
            check_run(session, 1 + (thread * 7 + run) % 23)

    with opencl.trace() as counters, ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    assert counters.dispatches >= 8 * 200


def test_run_async():
    options = opencl.session_options(on_error="raise")
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(layer_model().SerializeToString(), options)
    answers, feeds = queue.Queue(), [{"x": random_array(rows, 8)} for rows in (1, 2, 3)]
    with opencl.trace() as counters:
        for one_run in feeds:
            session.run_async(["y"], one_run, lambda results, x, error: answers.put((results, x, error)), one_run["x"])
        for results, x, error in (answers.get(timeout=60) for _ in feeds):
            assert not error
            assert_same(results, [np.tanh(x @ W)])
    assert counters.dispatches >= 3


@pytest.mark.skipif(os.name == "nt", reason="needs an interval timer")
def test_ctrl_c_at_any_moment_is_a_keyboard_interrupt_and_the_session_still_works():
    finished = run_python("""
        import faulthandler, signal, time
        from support.helpers import *

        faulthandler.dump_traceback_later(110, exit=True)
        session, feeds = device_session(layer_model()), {"x": random_array(3, 8)}
        expected = cpu_session(layer_model()).run(None, feeds)
        session.run(None, feeds)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        end = time.monotonic() + 15  # a device that other processes use too is slow to answer
        for attempt in range(300):
            if time.monotonic() > end:
                break
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001 + attempt * 1e-6)
                while time.monotonic() < end + 30:
                    session.run(None, {"x": np.ones((1 + attempt % 5, 8), np.float32)})
                sys.exit("the interrupt was swallowed")
            except KeyboardInterrupt:
                pass
            assert_same(session.run(None, feeds), expected)
    """)
    assert "Traceback" not in finished.stderr


@pytest.mark.skipif(os.name == "nt", reason="signals the main thread")
@pytest.mark.parametrize("module", ["pyopencl._cl", "onnx.helper"])
def test_ctrl_c_while_the_first_session_imports_leaves_the_provider_usable(module):
    run_python(f"""
        import gc, signal, sys, threading, time
        import onnxruntime as ort
        import onnxruntime_ep_opencl as opencl

        awaited = [{module!r}]

        def interrupt(event, arguments):
            if event == "import" and arguments[0] in awaited:
                awaited.clear()  # a native module is reported twice, and a slow machine gets that too late
                time.sleep(0.2)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.2)
                gc.collect()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(interrupt)
        try:
            ort.InferenceSession({layer_model().SerializeToString()!r}, opencl.session_options())
            sys.exit("it was not interrupted")
        except KeyboardInterrupt:
            pass
        from support.helpers import *
        assert_matches_cpu(layer_model(), {{"x": random_array(3, 8)}})
    """)


def test_the_process_exits_cleanly_with_sessions_and_tensors_alive():
    finished = run_python("""
        import json, threading
        from support.helpers import *

        json.session = device_session(layer_model(), device_tensors=True)
        json.session.run(None, {"x": random_array(3, 8)})
        json.value = opencl.to_device(random_array(3, 8))
        stages = opencl.compile_stages(layer_model(), [["y"], ["y"]])
        stages[0].submit({"x": random_array(3, 8)})

        def outlive_the_main_thread():
            threading.main_thread().join()
            print(assert_matches_cpu(layer_model(), {"x": random_array(3, 8)}).dispatches)

        threading.Thread(target=outlive_the_main_thread).start()
    """)
    assert finished.stderr == ""
    assert int(finished.stdout) > 0


def test_a_session_can_outlive_the_modules():
    source = """
        from support.helpers import *
        from onnxruntime_ep_opencl.runtime.executable import Executable

        session = device_session(layer_model())
        session.run(None, {"x": random_array(3, 8)})
        Executable.hook = lambda: session
    """
    overwriting_freed_memory = "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0"
    assert run_python(source, GLIBC_TUNABLES=overwriting_freed_memory).stderr == ""


def test_registering_loads_neither_a_driver_nor_a_large_library():
    finished = run_python("""
        import sys
        import onnxruntime_ep_opencl as opencl
        from onnxruntime_ep_opencl.plugin.starting import import_early

        opencl.session_options()
        import_early().result()
        print(*sorted({"pyopencl", "onnx", "onnx_ir", "jinja2"} & sys.modules.keys()))
    """)
    assert finished.stdout.split() == []


@needs_fork
def test_a_child_forked_after_register_uses_the_device():
    run_python("""
        from support.helpers import *

        opencl.register()
        if os.fork() == 0:
            assert_matches_cpu(layer_model(), {"x": random_array(3, 8)})
        else:
            assert os.wait()[1] == 0
    """)


@needs_fork
def test_a_child_forked_after_the_device_was_used_gets_the_cpu_or_a_clear_error():
    run_python("""
        import pytest
        from support.helpers import *

        feeds = {"x": random_array(3, 8)}
        strict, lenient = device_session(layer_model()), device_session(layer_model(), on_error="fallback")
        expected = strict.run(None, feeds)
        lenient.run(None, feeds)
        value = opencl.to_device(feeds["x"])
        if os.fork() == 0:
            with pytest.raises(Exception, match="do not survive a fork"):
                strict.run(None, feeds)
            with pytest.raises(Exception, match="do not survive a fork"):
                opencl.to_host(value)
            with pytest.warns(opencl.FallbackWarning, match="fork"):
                assert_same(lenient.run(None, feeds), expected)
            del value
            os._exit(0)
        assert os.wait()[1] == 0
        assert_same(strict.run(None, feeds), expected)
    """)


def test_closing_the_device_releases_everything_and_survivors_say_so():
    run_python("""
        import pytest
        from support.helpers import *

        feeds = {"x": random_array(3, 8)}
        session, value = device_session(layer_model(), on_error="fallback"), opencl.to_device(feeds["x"])
        session.run(None, feeds)
        opencl.close_device()
        assert opencl.device_bytes() == 0
        for use in (lambda: session.run(None, feeds), lambda: opencl.to_host(value)):
            with pytest.raises(Exception, match="retired"):
                use()
        assert_matches_cpu(layer_model(), feeds)
        del session, value
        assert opencl.device_bytes() == 0
    """)


def test_sessions_can_be_dropped_in_any_order():
    check_run(device_session(layer_model()), 3)
    gc.collect()
    before = opencl.device_bytes()
    sessions = [device_session(layer_model()) for _ in range(3)]
    for dropped in (1, 0, 0):
        for session in sessions:
            check_run(session, 3)
        del session, sessions[dropped]
    assert opencl.device_bytes() == before


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs the resource module")
def test_many_shapes_and_sessions_leak_nothing():
    script = """
        import gc, resource
        from support.helpers import *

        session = device_session(layer_model())

        def churn(runs, sessions):
            for run in range(runs):
                session.run(None, {"x": np.ones((1 + run * 37 % 500, 8), np.float32)})
            for _ in range(sessions):
                device_session(layer_model()).run(None, {"x": random_array(3, 8)})
            gc.collect()
            return np.array([resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, opencl.device_bytes()])

        warm, later = churn(1000, 20), churn(10_000, 200)
        assert (later <= 1.05 * warm).all(), (warm, later)
    """
    run_python(script)


def test_stages_run_where_all_sessions_share_one_pool_of_threads():
    run_python("""
        from support.helpers import *
        ort.set_global_thread_pool_sizes(2, 1)
        x = random_array(3, 8)
        (stage,) = opencl.compile_stages(layer_model(), [["y"]], on_error="raise")
        with opencl.trace() as counters:
            assert_same(stage.run({"x": x}), [np.tanh(x @ random_array(8, 8))])
        assert counters.dispatches > 0
    """)
