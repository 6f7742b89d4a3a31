"""Runs a model that is held as onnx-ir in ONNX Runtime, usually on its CPU provider."""

import atexit
import gc
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from onnxruntime_ep_opencl.partition.graph.errors import InputError
from onnxruntime_ep_opencl.partition.graph.model_file import data_path_for, needs_external_data, serialized, write_model

LOG_ID = "opencl-cpu-provider"
"""Marks the provider's own sessions, which must stay on the CPU whatever else is moved to the device."""
_PREFIX, _MODEL = "ort-opencl-", Path("model.onnx")


def cpu_options() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.logid = LOG_ID
    options.log_severity_level = 4  # errors are raised, so logging them too would say everything twice
    return options


def cpu_session(model: ir.Model, options: ort.SessionOptions | None = None) -> ort.InferenceSession:
    return open_session(model, options or cpu_options(), ["CPUExecutionProvider"])


def open_session(
    model: ir.Model, options: ort.SessionOptions, providers: list[str] | None = None
) -> ort.InferenceSession:
    """A session of a model of any size."""
    if not needs_external_data(model):
        return _open(serialized(model), options, providers)
    if sys.platform == "win32":
        _delete_leftovers()
        atexit.unregister(_delete_leftovers)
        atexit.register(_delete_leftovers)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as folder:
        (path := folder / _MODEL).touch()
        write_model(model, path)
        return _open(path, options, providers)


def _delete_leftovers() -> None:
    """Windows deletes no mapped file, so a session's weights stay behind when the rest of its folder goes."""
    found = Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{data_path_for(_MODEL)}")
    if folders := [data.parent for data in found if not (data.parent / _MODEL).exists()]:
        gc.collect()  # graphs are cycles, which keep their weights mapped
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _open(model: bytes | Path, options: ort.SessionOptions, providers: list[str] | None) -> ort.InferenceSession:
    try:
        return ort.InferenceSession(model, options, providers, enable_fallback=False)
    except RuntimeError as refusal:  # the only sign that the process has one pool of threads for all its sessions
        if "global thread pool" not in str(refusal):
            raise
    options.use_per_session_threads = False
    return ort.InferenceSession(model, options, providers, enable_fallback=False)


def run_on_cpu(session: ort.InferenceSession, model: ir.Model, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    feeds = {value.name: array for value, array in zip(model.graph.inputs, inputs, strict=True)}
    try:
        return session.run(None, feeds)
    except (Fail, InvalidArgument, RuntimeException) as error:
        raise InputError(str(error)) from None
