"""One carved subgraph: it runs on the device, and on the CPU provider when the device fails."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from onnxruntime_ep_opencl import observers, tracing
from onnxruntime_ep_opencl.cpu_provider import cpu_session, run_on_cpu
from onnxruntime_ep_opencl.options import Options
from onnxruntime_ep_opencl.partition.errors import InputError
from onnxruntime_ep_opencl.runtime.devices import Device
from onnxruntime_ep_opencl.runtime.executor import Executor
from onnxruntime_ep_opencl.runtime.memory import DeviceTensor, download, upload

Tensor = np.ndarray | DeviceTensor
_LONGEST_CAUSE = 600  # a build log can run to pages


class FallbackWarning(RuntimeWarning):
    """Something that was meant for the OpenCL device runs on the CPU provider."""


class Outputs(Protocol):
    """Where the results of one run go."""

    placed: list[Tensor]
    """Every destination given out so far."""

    def place(self, index: int, shape: tuple[int, ...]) -> Tensor: ...


class Subgraph:
    def __init__(self, model: ir.Model, device: Device | None, options: Options) -> None:
        """With no device, every run is a fallback."""
        self.model = model
        self.device = device
        self.options = options
        self._executor: Executor | None = None
        self._warned = False

    def run(self, inputs: Sequence[Tensor], outputs: Outputs) -> None:
        if self.device is not None:
            try:
                executor = self._executor or self._start(self.device)
                for observer in observers.on_run.copy():
                    observer(executor, inputs)
                executor.run(inputs, outputs.place)
                return
            except InputError:
                raise
            except Exception as failure:
                if self.options.on_error == "raise" or self.device.closed:
                    raise
                if any(overlap(output, tensor) for output in outputs.placed for tensor in inputs):
                    raise RuntimeError(f"state that is updated in place may be half written: {failure}") from failure
                self._warn_once(failure)
        self._fall_back(inputs, outputs)

    def close(self) -> None:
        executor, self._executor = self._executor, None
        if executor is not None:
            executor.close()

    def _start(self, device: Device) -> Executor:
        device.check_usable()  # before the lock, which a forked child may have inherited in a held state
        with device.lock:
            self._executor = self._executor or Executor(self.model.clone(), device, self.options)
            return self._executor

    def _warn_once(self, failure: Exception) -> None:
        if not self._warned:
            self._warned = True
            cause = f"{type(failure).__name__}: {failure}"[:_LONGEST_CAUSE]
            warn_of_fallback(f"a subgraph of {len(self.model.graph)} nodes failed on the OpenCL device", cause)

    @cached_property
    def _cpu_session(self) -> ort.InferenceSession:
        return cpu_session(self.model)

    def _fall_back(self, inputs: Sequence[Tensor], outputs: Outputs) -> None:
        results = run_on_cpu(self._cpu_session, self.model, [to_array(tensor) for tensor in inputs])
        for index, result in enumerate(results):
            write_into(outputs.place(index, result.shape), result)
        tracing.count(fallbacks=1)


def warn_of_fallback(what_happened: str, cause: object) -> None:
    message = f"{what_happened} and runs on the CPU provider (set on_error=raise to stop instead): {cause}"
    warnings.warn(message, FallbackWarning, stacklevel=2)


def overlap(first: Tensor, second: Tensor) -> bool:
    if isinstance(first, DeviceTensor) and isinstance(second, DeviceTensor):
        starts = first.offset_bytes, second.offset_bytes
        return first.buffer is second.buffer and max(starts) < min(starts[0] + first.nbytes, starts[1] + second.nbytes)
    return isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and np.may_share_memory(first, second)


def to_array(tensor: Tensor) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return tensor
    array = np.empty(tensor.shape, tensor.dtype)
    read_into(array, tensor)
    return array


def read_into(array: np.ndarray, tensor: DeviceTensor) -> None:
    device = tensor.buffer.device
    device.check_usable()
    with device.lock:
        download(device, tensor, array)


def write_into(destination: Tensor, array: np.ndarray) -> None:
    if isinstance(destination, np.ndarray):
        destination[...] = array
        return
    device = destination.buffer.device
    device.check_usable()
    with device.lock:
        upload(device, array, destination)
