"""Scratch memory is shared, and is given back."""

import gc
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest
from onnx.helper import make_node

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.device import contexts, driver
from support.faults import intercepting
from support.helpers import assert_matches_cpu, assert_same, build_model, device_session, layer_model, random_array

pytestmark = pytest.mark.usefixtures("copied")  # arrays that are used in place take no scratch memory
W, SMALL, LARGE = random_array(8, 8), random_array(3, 8), random_array(30_000, 8)


def check_run(session, x):
    assert_same(session.run(None, {"x": x}), [np.tanh(x @ W)])


def scratch_bytes(pool):
    return sum(context.scratch.nbytes for context in pool.contexts)


def test_fifty_subgraphs_need_no_more_than_one(pool):
    names = ["x", *(f"v{number}" for number in range(100))]
    nodes = [make_node("Sin" if n % 2 else "Tanh", [names[n]], [names[n + 1]]) for n in range(100)]
    gc.collect()
    before = opencl.device_bytes()
    counters = assert_matches_cpu(build_model(nodes, {"x": LARGE}), {"x": LARGE}, whole=False, cpu_nodes="Sin")
    assert counters.dispatches == 50
    assert counters.peak_device_bytes - before <= 2 * LARGE.nbytes


def test_idle_sessions_share_it_and_the_last_takes_it_along(pool):
    sessions = [device_session(layer_model()) for _ in range(5)]
    for session in sessions:
        check_run(session, LARGE)
    assert scratch_bytes(pool) == 2 * LARGE.nbytes
    del session, sessions
    assert scratch_bytes(pool) == 0


def test_what_one_large_input_needed_goes_after_many_small_ones(pool):
    session = device_session(layer_model())
    check_run(session, LARGE)
    for _ in range(200):
        check_run(session, SMALL)
    assert scratch_bytes(pool) < 1000
    check_run(session, LARGE)


def test_it_stays_while_large_inputs_recur(pool):
    session = device_session(layer_model())
    check_run(session, LARGE)
    version = pool.contexts[0].scratch.version
    for run in range(300):
        check_run(session, SMALL if run % 40 else LARGE)
    assert pool.contexts[0].scratch.version == version


def test_contexts_that_a_burst_of_threads_has_left_are_emptied(pool, monkeypatch):
    monkeypatch.setattr(contexts, "_IDLE_SECONDS", 0.05)
    session = device_session(layer_model())
    check_run(session, LARGE)
    with ThreadPoolExecutor(1) as threads:
        pool.run(None, lambda _: threads.submit(check_run, session, LARGE).result())
    deadline = time.monotonic() + 60
    while scratch_bytes(pool) > 2 * LARGE.nbytes:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert len(pool.contexts) == 2
    check_run(session, LARGE)


@pytest.mark.parametrize("sign", ["the device looks full", "creating fails", "first use fails"])
def test_it_goes_at_once_when_memory_is_short(pool, device, sign, monkeypatch):
    check_run(session := device_session(layer_model()), LARGE)
    create, x = cl.Buffer, random_array(1 << 19)

    def create_if_room(*arguments):
        return create(*arguments) if not scratch_bytes(pool) else create(device.context, 0, 0)

    def write_if_room(write, *arguments):
        is_full = scratch_bytes(pool) and sign == "first use fails"
        return cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE if is_full else write(*arguments)

    with monkeypatch.context() as briefly, intercepting(driver.write, write_if_room):
        if sign == "the device looks full":
            briefly.setattr(device, "info", replace(device.info, memory_bytes=x.nbytes))
        elif sign == "creating fails":
            briefly.setattr(cl, "Buffer", create_if_room)
        value = opencl.to_device(x)
    assert scratch_bytes(pool) == 0
    np.testing.assert_array_equal(opencl.to_host(value), x)
    check_run(session, LARGE)


def test_a_run_that_lacks_memory_is_repeated_without_the_others_scratch(pool):
    large, small = device_session(layer_model()), device_session(layer_model())
    check_run(small, SMALL), check_run(large, LARGE)

    def launch_if_room(launch, *arguments):
        is_full = scratch_bytes(pool) > LARGE.nbytes
        return cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE if is_full else launch(*arguments)

    with intercepting(driver.launch, launch_if_room):
        check_run(small, SMALL)


def test_threads_that_race_to_have_idle_contexts_emptied_leave_one_timer(pool, monkeypatch):
    monkeypatch.setattr(contexts, "_IDLE_SECONDS", 0.05)
    before = set(threading.enumerate())
    for context in (pool.contexts[0], pool._add_context()):
        context.last_run = math.inf  # so the reviews go on
    for _ in range(8):
        pool._review_later()
    deadline = time.monotonic() + 60
    while len(set(threading.enumerate()) - before) > 2:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    pool.contexts[1].last_run = 0
