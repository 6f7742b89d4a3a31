"""Run ONNX models on any OpenCL device through ONNX Runtime."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxruntime_ep_opencl.adoption import adopt as adopt
    from onnxruntime_ep_opencl.conversion import convert as convert
    from onnxruntime_ep_opencl.conversion import restore as restore
    from onnxruntime_ep_opencl.device_tensors import bind_output as bind_output
    from onnxruntime_ep_opencl.device_tensors import close_device as close_device
    from onnxruntime_ep_opencl.device_tensors import to_device as to_device
    from onnxruntime_ep_opencl.device_tensors import to_host as to_host
    from onnxruntime_ep_opencl.fallback_warning import FallbackWarning as FallbackWarning
    from onnxruntime_ep_opencl.partition.model_file import ModelFileError as ModelFileError
    from onnxruntime_ep_opencl.registration import get_ep_name as get_ep_name
    from onnxruntime_ep_opencl.registration import get_ep_names as get_ep_names
    from onnxruntime_ep_opencl.registration import get_library_path as get_library_path
    from onnxruntime_ep_opencl.registration import register as register
    from onnxruntime_ep_opencl.registration import session_options as session_options
    from onnxruntime_ep_opencl.stages import StageOrderError as StageOrderError
    from onnxruntime_ep_opencl.stages import compile_stages as compile_stages
    from onnxruntime_ep_opencl.tracing import device_bytes as device_bytes
    from onnxruntime_ep_opencl.tracing import trace as trace

# Each name is imported on first use, so that the command's help and the compile workers start quickly.
_MODULE_OF = {
    "FallbackWarning": "fallback_warning",
    "ModelFileError": "partition.model_file",
    "StageOrderError": "stages",
    "adopt": "adoption",
    "bind_output": "device_tensors",
    "close_device": "device_tensors",
    "compile_stages": "stages",
    "convert": "conversion",
    "device_bytes": "tracing",
    "get_ep_name": "registration",
    "get_ep_names": "registration",
    "get_library_path": "registration",
    "register": "registration",
    "restore": "conversion",
    "session_options": "registration",
    "to_device": "device_tensors",
    "to_host": "device_tensors",
    "trace": "tracing",
}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
