"""Registering the provider with ONNX Runtime, and session options that choose it."""

import threading
from typing import Any

import onnxruntime as ort

from onnxruntime_ep_opencl.common.options import Options, as_text
from onnxruntime_ep_opencl.plugin import _shim
from onnxruntime_ep_opencl.plugin.abi import EP_NAME
from onnxruntime_ep_opencl.plugin.factory import TENSORS_KEY
from onnxruntime_ep_opencl.plugin.starting import import_early

_lock = threading.Lock()


def get_library_path() -> str:
    """The library for `ort.register_execution_provider_library`. It works in this Python process only."""
    return _shim.__file__


def get_ep_name() -> str:
    return EP_NAME


def get_ep_names() -> list[str]:
    return [EP_NAME]


def register() -> None:
    """Make `OpenCLExecutionProvider` known to ONNX Runtime. Calling it again does nothing."""
    with _lock:
        if not any(entry.ep_name == EP_NAME for entry in ort.get_ep_devices()):
            ort.register_execution_provider_library(EP_NAME, get_library_path())


def session_options(
    base: ort.SessionOptions | None = None, *, device_tensors: bool = False, **options: Any
) -> ort.SessionOptions:
    """Session options that put the provider first, with these provider options; `base` is changed if it is given.

    With `device_tensors`, inputs and outputs that are bound to the device stay there.
    """
    Options.resolve(options)
    register()
    tensors = "device" if device_tensors else "host"
    entries = [e for e in ort.get_ep_devices() if e.ep_name == EP_NAME and e.ep_metadata[TENSORS_KEY] == tensors]
    result = base or ort.SessionOptions()
    texts = {name: as_text(value) for name, value in options.items() if value is not None}
    result.add_provider_for_devices(entries[:1], texts)
    if device_tensors:
        # A tensor from the session's own allocator must not outlive the session; one from the shared allocator may.
        result.add_session_config_entry("session.use_env_allocators", "1")
        result.enable_mem_pattern = False  # or one small output could hold on to a block of them all
    import_early()
    return result
