"""An exception from the program's own signal handler reaches the caller as itself, and harms nothing."""

import cProfile
import gc
import itertools
import os
import signal
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial

import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.common.interrupts import interrupt_in
from onnxruntime_ep_opencl.compiler import programs
from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.plugin import allocator, claims
from onnxruntime_ep_opencl.runtime import executor, plan_cache
from support.faults import refusing
from support.helpers import assert_same, cpu_session, device_session, layer_model, parse_model, random_array
from support.planning import plan_of

pytestmark = pytest.mark.filterwarnings("error::onnxruntime_ep_opencl.FallbackWarning")
SIGNAL = signal.SIGTERM if os.name == "nt" else signal.SIGALRM
FEEDS = {"x": random_array(3, 8)}
EXPECTED = [np.tanh(FEEDS["x"] @ random_array(8, 8))]
LOOP = """g (int64 n, float[N,8] x, int64[2] at) => (float[2,N,8] y) {
    last, all = Loop(n, "", x) <body = b (int64 i, bool c, float[N,8] s) => (bool d, float[N,8] r, float[N,8] o) {
        d = Identity(c)  r = Tanh(s)  o = Neg(s) }>
    y = Gather(all, at) }"""


class Everything(TimeoutError, RuntimeError, ValueError, IndexError):
    """Of every type that some `except` on the way is meant for."""


@contextmanager
def handling(handler):
    previous = signal.signal(SIGNAL, handler)
    try:
        yield
    finally:
        signal.signal(SIGNAL, previous)


@pytest.fixture
def raised():
    """What the signal's handler has raised."""
    errors = []

    def handler(number, frame):
        errors.append(Everything())
        raise errors[-1]

    with handling(handler):
        yield errors


def signal_the_main_thread():
    if os.name == "nt":  # where Ctrl-C also arrives on some other thread
        signal.raise_signal(SIGNAL)
    else:
        signal.pthread_kill(threading.main_thread().ident, SIGNAL)


def assert_on_device(session):
    with opencl.trace() as counters:
        assert_same(session.run(None, FEEDS), EXPECTED)
    assert counters.dispatches and not counters.fallbacks


def signal_at(step):
    """Python handles signals as a function starts, and as one written in C returns."""
    steps = itertools.count()

    def count(frame, event, argument):
        is_ours = frame.f_globals.get("__name__", "").startswith("onnxruntime_ep_opencl")
        if event in ("call", "c_return") and is_ours and next(steps) == step:
            signal.raise_signal(SIGNAL)

    sys.setprofile(count)


@pytest.mark.parametrize("case", ["host", "staged", "device tensors", "loop"])
def test_at_every_step_of_a_run(case, raised, request):
    if case == "staged":
        request.getfixturevalue("staged")
    model = parse_model(LOOP) if case == "loop" else layer_model()
    extra = {"n": np.array(2), "at": np.array([1, 0])} if case == "loop" else {}
    session = device_session(model, on_error="fallback", device_tensors=case == "device tensors")
    calls = [{"x": random_array(rows, 8), **extra} for rows in (3, 5)]
    expected = [cpu_session(model).run(None, feeds) for feeds in calls]
    for feeds in calls:
        session.run(None, feeds)
    gc.collect()
    allocations, remembered = len(allocator.allocations), len(allocator.recent)
    with opencl.trace() as counters:
        for step in itertools.count(step=7 if case == "loop" else 1):
            signal_at(step)
            try:
                session.run(None, calls[0])
            except Everything as error:
                assert error is raised.pop()
            else:
                break
            finally:
                sys.setprofile(None)
            for feeds, wanted in zip(calls, expected, strict=True):
                assert_same(session.run(None, feeds), wanted)
    assert step > 50 and not raised and not counters.fallbacks
    gc.collect()
    assert len(allocator.allocations) == allocations and len(allocator.recent) <= remembered


def test_collecting_a_plan_runs_no_callbacks_that_would_swallow_one(device):
    model = parse_model("g (float[N,4,H,W] x) => (y) { c = Conv(x, w)  y = Relu(c) }", {"w": random_array(4, 4, 3, 3)})
    gc.collect()
    plan = plan_of(model, {"x": random_array(1, 4, 5, 5)}, device.profile)
    called = []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_qualname))
    del plan
    gc.collect()
    sys.setprofile(None)
    assert not called


def signal_from(monkeypatch, owner, name):
    """The signal comes while this function is at work."""
    real = getattr(owner, name)

    def interrupted(*arguments, **keywords):
        monkeypatch.setattr(owner, name, real)
        signal_the_main_thread()
        time.sleep(0.05)
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, name, interrupted)


@pytest.mark.parametrize(
    "place", [(plan_cache, "first_plan"), (programs._Compiler, "program"), (executor, "PlanCache")]
)
def test_while_planning_and_building(place, raised, monkeypatch):
    session = device_session(layer_model(), on_error="fallback")
    signal_from(monkeypatch, *place)
    with pytest.raises(Everything) as caught:
        session.run(None, FEEDS)
    assert [caught.value] == raised
    assert_on_device(session)


@pytest.mark.parametrize("name", ["carve", "_make_op"])
def test_while_a_session_is_made(name, raised, monkeypatch):
    signal_from(monkeypatch, claims, name)
    with pytest.raises(Everything) as caught:
        ort.InferenceSession(layer_model().SerializeToString(), opencl.session_options())
    assert [caught.value] == raised
    assert_on_device(device_session(layer_model()))


def test_a_profiler_stays_in_place(raised):
    session = device_session(layer_model())
    assert_on_device(session)
    profiler = cProfile.Profile()
    with profiler:
        hooks = sys.getprofile(), sys.gettrace()
        with pytest.raises(Everything):
            threading.Timer(0.01, signal_the_main_thread).start()
            while True:
                session.run(None, FEEDS)
        assert (sys.getprofile(), sys.gettrace()) == hooks


def test_a_real_failure_is_still_one_while_the_program_handles_an_interrupt(raised):
    session = device_session(layer_model(), on_error="fallback")
    try:
        signal.raise_signal(SIGNAL)
    except Everything:
        with refusing(driver.launch), pytest.warns(opencl.FallbackWarning):
            assert_same(session.run(None, FEEDS), EXPECTED)


def _forgets_its_arguments(number, frame, *_):
    del number, frame
    raise Everything


def _replaces_itself(*arguments):
    signal.signal(SIGNAL, signal.SIG_IGN)
    raise Everything


class _Timeout:
    def __call__(self, number, frame):
        del frame
        raise Everything


@pytest.mark.parametrize(
    "handler",
    [
        _forgets_its_arguments,
        _replaces_itself,
        _Timeout(),
        _Timeout().__call__,
        partial(_Timeout()),
    ],
)
def test_handlers_of_every_form_are_recognised(handler):
    with handling(handler):
        with pytest.raises(KeyError) as caught:
            try:
                signal.raise_signal(SIGNAL)
            except OSError as error:
                assert interrupt_in(error) is error
                raise KeyError from None
        assert isinstance(interrupt_in(caught.value), Everything)
