from pathlib import Path

import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.common.options import OptionError, Options
from support.helpers import layer_model


def test_an_argument_beats_the_environment_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("ORT_OPENCL_PRECISION", "TF32")
    monkeypatch.setenv("ORT_OPENCL_COMPILE_WORKERS", "3")
    monkeypatch.delenv("ORT_OPENCL_ON_ERROR", raising=False)
    options = Options.resolve({"compile_workers": 5, "device": 0, "cache_dir": Path("a b"), "precision": None})
    assert (options.precision, options.compile_workers, options.on_error) == ("tf32", 5, "fallback")
    assert (options.device, options.cache_dir) == ("0", Path("a b"))


@pytest.mark.parametrize("given", ["Conv, /a/b", ["Conv", "/a/b"], "['Conv', '/a/b']"])
def test_cpu_nodes_is_a_list_or_its_text(given):
    assert Options.resolve({"cpu_nodes": given}).cpu_nodes == {"Conv", "/a/b"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp8"}, "precision is 'fp8', but must be one of fp32, tf32, fp16"),
        ({"on_error": "ignore"}, "one of fallback, raise"),
        ({"compile_workers": 0}, "a whole number from 1"),
        ({"precison": "fp16"}, "unknown OpenCL provider option 'precison'; the options are device, precision"),
    ],
)
def test_a_wrong_option_is_an_error_however_the_provider_is_chosen(options, message):
    with pytest.raises(OptionError, match=message):
        opencl.session_options(**options)
    opencl.register()
    with pytest.raises(InvalidArgument, match=message):
        ort.InferenceSession(layer_model().SerializeToString(), providers=[(opencl.get_ep_name(), options)])


def test_a_wrong_environment_variable_is_named(monkeypatch):
    monkeypatch.setenv("ORT_OPENCL_ON_ERROR", "no")
    with pytest.raises(OptionError, match="ORT_OPENCL_ON_ERROR is 'no'"):
        Options.resolve()


def test_a_device_that_was_asked_for_is_never_replaced_by_the_cpu():
    with pytest.raises(InvalidArgument, match="no OpenCL device matches device='no such thing'"):
        ort.InferenceSession(layer_model().SerializeToString(), opencl.session_options(device="no such thing"))


def test_session_options_adds_to_the_base():
    base = ort.SessionOptions()
    assert opencl.session_options(base=base) is base
    assert base.has_providers()
