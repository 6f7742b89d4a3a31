"""Drivers that fail to load or to answer."""

import pyopencl as cl
import pytest

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.device import devices
from support.helpers import (
    assert_matches_cpu,
    assert_same,
    cpu_session,
    device_session,
    layer_model,
    random_array,
    run_python,
)

X = {"x": random_array(3, 8)}


def refuse(*arguments):
    cl.Buffer(cl.Context(cl.get_platforms.working()[0].get_devices()[:1]), cl.mem_flags.READ_WRITE, 0)


class Mute:
    """A platform or a device that fails one query."""

    def __init__(self, real, query, **answers):
        vars(self).update(answers, real=real, query=query)

    def __getattr__(self, name):
        return refuse() if name == self.query else getattr(self.real, name)


@pytest.fixture
def install(device, monkeypatch):
    """Puts a driver that fails a query after the real ones, or in their place."""

    def add(query, alone):
        handle, working = device.listed.handle, cl.get_platforms
        answers = {} if query == "get_devices" else {"get_devices": lambda: [Mute(handle, query)]}
        broken = Mute(handle.platform, query, **answers)

        def get_platforms():
            return refuse() if query == "platforms" else [broken] if alone else [*working(), broken]

        get_platforms.working = working
        monkeypatch.setattr(cl, "get_platforms", get_platforms)
        listing = devices._enumerate.__wrapped__()
        monkeypatch.setattr(devices, "_enumerate", lambda: listing)
        return listing

    return add


QUERIES = ["get_devices", "name", "version", "driver_version", "extensions", "max_work_item_sizes", "type"]


@pytest.mark.parametrize("query", QUERIES)
def test_a_mute_driver_hides_no_other(install, query):
    assert "does not answer" in install(query, alone=False).faults[0]
    assert_matches_cpu(layer_model(), X)


@pytest.mark.parametrize("query", ["max_clock_frequency", "host_unified_memory", "half_fp_config"])
def test_a_device_can_do_without_some_answers(install, query):
    listing = install(query, alone=True)
    assert (len(listing.devices), listing.faults) == (1, [])


@pytest.mark.parametrize("query", ["platforms", *QUERIES])
def test_with_only_a_mute_driver_sessions_follow_on_error(install, query):
    install(query, alone=True)
    with pytest.warns(opencl.FallbackWarning, match="does not answer.*INVALID_BUFFER_SIZE"):
        session = device_session(layer_model(), whole=False, on_error="fallback")
    assert_same(session.run(None, X), cpu_session(layer_model()).run(None, X))
    with pytest.raises(Exception, match="does not answer"):
        device_session(layer_model())


def test_a_loader_that_cannot_be_loaded_follows_on_error():
    run_python("""
        import pytest
        from support.helpers import *

        sys.modules["pyopencl._cl"] = None
        feeds = {"x": random_array(3, 8)}
        with pytest.warns(opencl.FallbackWarning, match="OpenCL cannot be loaded"):
            session = device_session(layer_model(), whole=False, on_error="fallback")
        assert_same(session.run(None, feeds), cpu_session(layer_model()).run(None, feeds))
        with pytest.raises(Exception, match="OpenCL cannot be loaded"):
            device_session(layer_model())
    """)
