"""Run ONNX models on any OpenCL device through ONNX Runtime."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxruntime_ep_opencl.api.adoption import adopt as adopt
    from onnxruntime_ep_opencl.api.conversion import convert as convert
    from onnxruntime_ep_opencl.api.conversion import restore as restore
    from onnxruntime_ep_opencl.api.device_tensors import bind_output as bind_output
    from onnxruntime_ep_opencl.api.device_tensors import close_device as close_device
    from onnxruntime_ep_opencl.api.device_tensors import to_device as to_device
    from onnxruntime_ep_opencl.api.device_tensors import to_host as to_host
    from onnxruntime_ep_opencl.api.genai import genai_config as genai_config
    from onnxruntime_ep_opencl.api.registration import get_ep_name as get_ep_name
    from onnxruntime_ep_opencl.api.registration import get_ep_names as get_ep_names
    from onnxruntime_ep_opencl.api.registration import get_library_path as get_library_path
    from onnxruntime_ep_opencl.api.registration import register as register
    from onnxruntime_ep_opencl.api.registration import session_options as session_options
    from onnxruntime_ep_opencl.api.session_device import device_of as device_of
    from onnxruntime_ep_opencl.api.stages import StageOrderError as StageOrderError
    from onnxruntime_ep_opencl.api.stages import compile_stages as compile_stages
    from onnxruntime_ep_opencl.common.fallback_warning import FallbackWarning as FallbackWarning
    from onnxruntime_ep_opencl.common.tracing import device_bytes as device_bytes
    from onnxruntime_ep_opencl.common.tracing import trace as trace
    from onnxruntime_ep_opencl.partition.graph.model_file import ModelFileError as ModelFileError
    from onnxruntime_ep_opencl.runtime.background import wait_for_builds as wait_for_builds

# Each name is imported on first use, so that the command's help and the compile workers start quickly.
_MODULE_OF = {
    "FallbackWarning": "common.fallback_warning",
    "ModelFileError": "partition.graph.model_file",
    "StageOrderError": "api.stages",
    "adopt": "api.adoption",
    "bind_output": "api.device_tensors",
    "close_device": "api.device_tensors",
    "compile_stages": "api.stages",
    "convert": "api.conversion",
    "device_bytes": "common.tracing",
    "device_of": "api.session_device",
    "genai_config": "api.genai",
    "get_ep_name": "api.registration",
    "get_ep_names": "api.registration",
    "get_library_path": "api.registration",
    "register": "api.registration",
    "restore": "api.conversion",
    "session_options": "api.registration",
    "to_device": "api.device_tensors",
    "to_host": "api.device_tensors",
    "trace": "common.tracing",
    "wait_for_builds": "runtime.background",
}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
