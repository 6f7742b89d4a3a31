"""Replaying launches from a command buffer."""

import math

import pytest

from onnxruntime_ep_opencl.device import command_buffers, driver
from onnxruntime_ep_opencl.runtime import pacing, recording
from scripts.benchmark.serving_models import products
from support.faults import intercepting, refusing
from support.helpers import assert_same, cpu_session, device_session, random_array, run_python

MODEL = products(3, 8, 12).data


@pytest.fixture
def run(device, pool, monkeypatch):
    """Checks some runs, and tells whether the last one was replayed."""
    if not device.info.has_command_buffers:
        pytest.skip("this driver has no command buffers that work")
    for name in ("_RUNS_TO_SETTLE", "_TRIALS"):
        monkeypatch.setattr(recording, name, 2)
    monkeypatch.setattr(recording, "_WORTH_IT", math.inf)
    monkeypatch.setattr(pacing, "LONG_SECONDS", math.inf)
    session, reference = device_session(MODEL), cpu_session(MODEL)

    def run_and_check(rows, count=10, session=session):
        for seed in range(count):
            feeds, launches = {"x": random_array(rows, 8, seed=seed)}, []
            with intercepting(driver.launch, lambda launch, *given, seen=launches: seen.append(1) or launch(*given)):
                assert_same(session.run(None, feeds), reference.run(None, feeds))
        return not launches

    return run_and_check


def test_settled_runs_are_replayed_until_a_size_or_the_scratch_memory_changes(run):
    assert run(3)
    assert not run(5, 1) and run(5)
    run(5000, 1, device_session(MODEL))
    assert not run(5, 1) and run(5)


def test_it_is_not_kept_where_it_is_no_faster(run, monkeypatch):
    monkeypatch.setattr(recording, "_WORTH_IT", 0)
    assert not run(3) and not run(3, 1)


def test_it_is_not_tried_again_after_a_failure(run, device):
    assert run(3)
    with refusing(command_buffers._functions_of(device.listed.handle.platform).enqueue):
        with pytest.raises(Exception, match="a launch failed"):
            run(3, 1)
        assert not run(3)


@pytest.mark.slow
def test_settled_runs_leak_nothing():
    run_python("""
        import math, resource
        from onnxruntime_ep_opencl.runtime import recording
        from scripts.benchmark.serving_models import products
        from support.helpers import device_session

        recording._WORTH_IT = math.inf
        model, peaks = products(3, 8, 12), []
        session = device_session(model.data)
        for runs in (200, 4000):
            for _ in range(runs):
                session.run(None, model.feeds)
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        assert peaks[1] <= 1.02 * peaks[0], peaks
    """)
