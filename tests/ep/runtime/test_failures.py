import gc
import tempfile
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime as ort
import pyopencl as cl
import pytest

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.compiler import programs
from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.runtime import io_binding, subgraph
from support.faults import intercepting, refusing
from support.helpers import assert_same, device_session, layer_model, parse_model, random_array, run_python

X = random_array(3, 8)
EXPECTED = [np.tanh(X @ random_array(8, 8))]


def raising(error_type, message):
    def fail(*arguments, **keywords):
        raise error_type(message)

    return fail


FAULTS = {
    "build": (lambda: patch.object(programs._Compiler, "program", raising(programs.BuildError, "the log")), "the log"),
    "allocation": (lambda: patch.object(cl, "Buffer", raising(MemoryError, "the device is full")), "device is full"),
    "upload": (lambda: refusing(driver.write), "upload failed: OUT_OF_RESOURCES"),
    "launch": (lambda: refusing(driver.launch), "launch failed: OUT_OF_RESOURCES"),
    "read-back": (lambda: refusing(driver.read), "read-back failed: OUT_OF_RESOURCES"),
}


@pytest.fixture(autouse=True)
def _built(monkeypatch):
    monkeypatch.setattr(io_binding, "SHARED_LIMIT", 0)  # or tensors this small might never be copied
    assert_on_device(device_session(layer_model()))
    gc.collect()


def assert_on_device(session):
    with opencl.trace() as counters:
        assert_same(session.run(None, {"x": X}), EXPECTED)
    assert counters.dispatches > 0
    assert counters.fallbacks == 0


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_falls_back_with_one_warning_and_the_next_run_is_on_the_device(fault):
    failing, cause = FAULTS[fault]
    session, before = device_session(layer_model(), on_error="fallback"), opencl.device_bytes()
    with failing(), opencl.trace() as counters, pytest.warns(opencl.FallbackWarning, match=cause) as caught:
        for _ in range(2):
            assert_same(session.run(None, {"x": X}), EXPECTED)
    assert (counters.fallbacks, len(caught)) == (2, 1)
    assert opencl.device_bytes() <= before
    assert_on_device(session)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_raised_with_its_cause_and_the_next_run_is_on_the_device(fault):
    failing, cause = FAULTS[fault]
    session = device_session(layer_model())
    if fault not in ("build", "allocation"):
        assert_on_device(session)
    with failing(), pytest.raises(Exception, match=cause):
        session.run(None, {"x": X})
    assert_on_device(session)


@pytest.mark.filterwarnings("ignore::onnxruntime_ep_opencl.FallbackWarning")
def test_a_subgraph_that_keeps_failing_rests_for_a_while(monkeypatch):
    session, attempts = device_session(layer_model(), on_error="fallback"), []
    with intercepting(driver.launch, lambda *_: attempts.append(1) or -5):
        for _ in range(10):
            assert_same(session.run(None, {"x": X}), EXPECTED)
    assert len(attempts) == 3
    monkeypatch.setattr(subgraph, "_REST_SECONDS", 0)
    assert_on_device(session)


def test_a_tensor_larger_than_any_allocation_runs_on_the_cpu_and_says_so(device, monkeypatch, copied):
    session, x = device_session(layer_model(), on_error="fallback"), random_array(5000, 8)
    assert_on_device(session)
    monkeypatch.setattr(device, "info", replace(device.info, max_allocation_bytes=100_000))
    with pytest.warns(opencl.FallbackWarning, match="larger than the device's largest allocation"):
        assert_same(session.run(None, {"x": x}), [np.tanh(x @ random_array(8, 8))])
    assert_on_device(session)


@pytest.mark.parametrize("on_error", ["fallback", "raise"])
def test_state_on_the_device_is_updated_once_or_not_at_all(on_error):
    session, state = device_session(layer_model(), device_tensors=True, on_error=on_error), opencl.to_device(X)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    outcome = pytest.warns(opencl.FallbackWarning) if on_error == "fallback" else pytest.raises(RuntimeError)
    with intercepting(driver.launch, lambda launch, *arguments: launch(*arguments) or -5), outcome:
        session.run_with_iobinding(binding)
    assert_same([opencl.to_host(state)], EXPECTED if on_error == "fallback" else [X])


def test_state_on_the_host_that_may_be_half_written_is_an_error():
    session, state = device_session(layer_model(), on_error="fallback"), ort.OrtValue.ortvalue_from_numpy(X.copy())
    assert_on_device(session)  # a first run may read addresses back before it has touched the state
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    with refusing(driver.read), pytest.raises(RuntimeError, match="half written"):
        session.run_with_iobinding(binding)


def test_a_full_disk_costs_only_memory(monkeypatch, tmp_path):
    weight = random_array(300_000)
    model = parse_model("g (float[300000] x) => (float[300000] y) { y = Mul(x, w) }", {"w": weight})
    with monkeypatch.context() as briefly:
        briefly.setattr(tempfile, "TemporaryFile", raising(OSError, "no space left"))
        session = device_session(model, cache_dir=tmp_path)
    assert_same(session.run(None, {"x": weight}), [weight**2])


def test_without_a_driver_models_run_on_the_cpu_with_a_remedy_or_raise(tmp_path):
    onnx.save(layer_model(), tmp_path / "m.onnx")
    opencl.convert(tmp_path / "m.onnx", tmp_path / "converted.onnx")
    run_python(
        f"""
        import pyopencl, pytest
        from support.helpers import *

        pyopencl.get_platforms = list
        feeds = {{"x": random_array(3, 8)}}
        for model in (layer_model(), {str(tmp_path / "converted.onnx")!r}):
            with pytest.warns(opencl.FallbackWarning, match="Install"):
                session = device_session(model, whole=False, on_error="fallback")
            assert_same(session.run(None, feeds), cpu_session(layer_model()).run(None, feeds))
            with pytest.raises(Exception, match="no OpenCL device was found"):
                device_session(model)
        """,
        ORT_OPENCL_DEVICE="",
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("where", ["host", "device"])
@pytest.mark.parametrize("output", [np.zeros((4, 8), "f"), np.zeros(24, "f"), np.zeros((3, 8), "d")])
def test_a_bound_output_that_does_not_fit_is_the_callers_mistake(where, output):
    session = device_session(layer_model(), on_error="fallback", device_tensors=where == "device")
    value = opencl.to_device(output) if where == "device" else ort.OrtValue.ortvalue_from_numpy(output)
    for _ in range(4):
        with pytest.raises(Exception, match=r"shape|rank|type"):
            binding = session.io_binding()
            binding.bind_cpu_input("x", X)
            binding.bind_ortvalue_output("y", value)
            session.run_with_iobinding(binding)
    assert_on_device(session)
