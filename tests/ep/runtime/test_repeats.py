"""A settled plan issues its last calls again, for whichever arrays it is given."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.device.repeats import Repeat
from onnxruntime_ep_opencl.runtime import pacing
from support.faults import refusing
from support.helpers import assert_same, cpu_session, device_session, parse_model, random_array

MODEL = parse_model("""g (float[N, 8] x, float[N, 8] y, int64[2] i) => (float[N, 8] d, float[2, 8] g) {
    d = Sub(x, y)
    g = Gather(d, i)
}""")


@pytest.fixture(params=["pool", "staged"])
def repeats(request, device, monkeypatch, copied):
    """Grows with each repeat."""
    seen, prepare = [], Repeat.prepare
    monkeypatch.setattr(Repeat, "prepare", lambda *given: prepare(*given) and not seen.append(1))
    monkeypatch.setattr(pacing, "LONG_SECONDS", np.inf)
    monkeypatch.setattr(device, "profile", replace(device.profile, launches_in_turn=True))
    request.getfixturevalue(request.param)
    return seen


def feeds_of(rows, seed, indices=(0, -1)):
    return {"x": random_array(rows, 8, seed=seed), "y": random_array(rows, 8, seed=seed + 99), "i": np.array(indices)}


def check(session, many_feeds, model=MODEL):
    """All the arrays stay alive, so that none has another's address."""
    reference, results = cpu_session(model), [session.run(None, feeds) for feeds in many_feeds]
    for feeds, result in zip(many_feeds, results, strict=True):
        assert_same(result, reference.run(None, feeds))


@pytest.mark.parametrize("rows", [3, 2000, 60_001])
def test_new_arrays_and_new_sizes(repeats, rows):
    check(device_session(MODEL), [feeds_of(rows + seed // 12, seed) for seed in range(24)])
    assert repeats


@pytest.mark.parametrize(("rows", "is_uploaded_whole"), [(20, True), (60_000, False)])
def test_an_input_of_which_only_some_rows_are_read(repeats, rows, is_uploaded_whole):
    model = parse_model("g (float[N, 8] x, int64[2] i) => (float[2, 8] g) { g = Gather(x, i) }")
    x = random_array(rows, 8)
    check(device_session(model), [{"x": x + n, "i": np.array([n, -n])} for n in range(12)], model)
    assert bool(repeats) == is_uploaded_whole


def test_one_array_for_two_inputs(repeats):
    twice = [(feeds := feeds_of(5, seed)) | {"y": feeds["x"]} for seed in range(6)]
    check(device_session(MODEL), [*twice, *(feeds_of(5, seed) for seed in range(6)), *twice])
    assert repeats


def test_after_another_session_has_replaced_the_scratch_memory(repeats):
    session = device_session(MODEL)
    for rows in (9000, 40_000):
        check(session, [feeds_of(700, seed) for seed in range(6)])
        check(device_session(MODEL), [feeds_of(rows, 0)])
    check(session, [feeds_of(700, seed) for seed in range(6)])
    assert repeats


def test_errors_are_reported_and_hold_up_no_other_thread(repeats):
    session, good = device_session(MODEL), [feeds_of(5, seed) for seed in range(6)]
    check(session, good)
    with pytest.raises(InvalidArgument):
        session.run(None, feeds_of(5, 0, (0, 5)))
    check(session, good)
    with refusing(driver.launch), pytest.raises(Fail, match="a launch failed"):
        session.run(None, good[0])
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(check, [session] * 3, [good] * 3))
    assert repeats
