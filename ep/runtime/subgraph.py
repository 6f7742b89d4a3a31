"""One carved subgraph: it runs on the device, and on the CPU provider when the device fails."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from onnxruntime_ep_opencl.common import observers, tracing
from onnxruntime_ep_opencl.common.cpu_provider import cpu_session, run_on_cpu
from onnxruntime_ep_opencl.common.disk_cache import cache_for
from onnxruntime_ep_opencl.common.fallback_warning import warn_of_fallback
from onnxruntime_ep_opencl.common.interrupts import interrupt_in
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.common.threads import uninterrupted
from onnxruntime_ep_opencl.compiler.pool import BuildError
from onnxruntime_ep_opencl.compiler.programs import prestart
from onnxruntime_ep_opencl.compiler.template_cache import TemplateCache
from onnxruntime_ep_opencl.device.contexts import pool_of
from onnxruntime_ep_opencl.device.copies import to_array, write_into
from onnxruntime_ep_opencl.device.device import Device, DeviceError
from onnxruntime_ep_opencl.device.driver import DriverError
from onnxruntime_ep_opencl.device.memory import DeviceTensor, Tensor, is_lack_of_memory
from onnxruntime_ep_opencl.kernels_cl.codegen.templates import keep_compiled_templates
from onnxruntime_ep_opencl.partition.graph.errors import InputError
from onnxruntime_ep_opencl.partition.graph.extract import weights
from onnxruntime_ep_opencl.runtime.constant_folding import folded
from onnxruntime_ep_opencl.runtime.executor import Executor, Terminated
from onnxruntime_ep_opencl.runtime.group_limits import with_groups_that_fit
from onnxruntime_ep_opencl.runtime.host_cache import executor_for
from onnxruntime_ep_opencl.runtime.not_built import NotBuilt
from onnxruntime_ep_opencl.runtime.self_test import trusted_profile

_LONGEST_CAUSE = 600  # a build log can run to pages
_FAILURES_BEFORE_A_REST = 3
_REST_SECONDS = 60.0
_MOST_FAILURE_RECORDS = 256


class Outputs(Protocol):
    """Where the results of one run go."""

    placed: list[Tensor]
    """Every destination given out so far."""
    is_terminated: Callable[[], bool] | None

    def place(self, numbers: Sequence[int], shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        """The destinations of some outputs. `numbers` must be hashable."""


class _Failures:
    """Spares a subgraph that keeps failing the cost of planning and uploading before each fallback."""

    def __init__(self) -> None:
        self.records: dict[Hashable, tuple[int, float]] = {}
        """Failures in a row and the time of the last, by input shapes; a failed build counts for all shapes."""

    def add(self, failure: Exception, inputs: Sequence[Tensor]) -> None:
        key = None if isinstance(failure, BuildError) else _shapes(inputs)
        count, _ = self.records.pop(key, (0, 0.0))
        self.records[key] = (count + 1, time.monotonic())
        if len(self.records) > _MOST_FAILURE_RECORDS:
            self.records = dict(list(self.records.items())[1:])

    def forget(self, inputs: Sequence[Tensor]) -> None:
        self.records.pop(None, None)
        self.records.pop(_shapes(inputs), None)

    def call_for_a_rest(self, inputs: Sequence[Tensor]) -> bool:
        records = (self.records.get(key, (0, 0.0)) for key in (None, _shapes(inputs)))
        now = time.monotonic()
        return any(count >= _FAILURES_BEFORE_A_REST and now - last < _REST_SECONDS for count, last in records)


def _shapes(inputs: Sequence[Tensor]) -> Hashable:
    return tuple(tensor.shape for tensor in inputs)


class Subgraph:
    def __init__(self, model: ir.Model, device: Device | None, options: Options) -> None:
        """With no device, every run is a fallback."""
        self.model = model
        self.device = device = device and device.current()
        self.options = options
        self._executor: Executor | None = None
        self._starting = threading.Lock()
        self._has_run = False
        self._failures = _Failures()
        self._warned = False
        if device is not None:
            self._set_up(device)

    def _set_up(self, device: Device) -> None:
        prestart(device, self.options, len(self.model.graph))
        keep_compiled_templates(TemplateCache(cache_for(device.listed.identity, self.options.cache_dir)))
        self._profile = None
        with suppress(BuildError, DeviceError, DriverError, MemoryError):  # the first run meets it again
            self._profile = trusted_profile(device, self.options)

    def renew(self) -> None:
        """Move on from a device that was lost. If that fails, so does the run."""
        if self.device is not None and self.device.failure:
            with suppress(DriverError):
                self.device = uninterrupted(self.device.current)

    def run(self, inputs: Sequence[Tensor], outputs: Outputs) -> None:
        device, failures = self.device, self._failures
        if device is not None and not (failures.records and failures.call_for_a_rest(inputs)):
            try:
                self._run_on(device, inputs, outputs)
            except (InputError, Terminated, NotBuilt):
                raise
            except Exception as failure:
                if interrupt_in(failure):
                    raise
                self._recover(failure, device, inputs, outputs)
            else:
                self._has_run = True
                if failures.records:
                    failures.forget(inputs)
                return
        self._fall_back(inputs, outputs)

    def _run_on(self, device: Device, inputs: Sequence[Tensor], outputs: Outputs) -> None:
        device.check_usable()  # before any lock, which a forked child may have inherited in a held state
        executor = self._executor
        if executor is None or executor.device is not device:
            executor = uninterrupted(lambda: self._start(device))
        for observer in observers.on_run.copy():
            observer(executor, inputs)
        try:
            run = partial(executor.run, inputs, outputs.place, outputs.is_terminated)
            return with_groups_that_fit(executor, run, lambda: not _updates_in_place(inputs, outputs))
        except Exception as failure:
            if not is_lack_of_memory(failure) or _updates_in_place(inputs, outputs) or not pool_of(device).make_room():
                raise
        executor.run(inputs, outputs.place, outputs.is_terminated)

    def _recover(self, failure: Exception, device: Device, inputs: Sequence[Tensor], outputs: Outputs) -> None:
        """Raise the failure, or prepare for a fallback."""
        if device.failure or not (self._has_run or isinstance(failure, DeviceError)):
            self._stop(device)  # weights that are of no use should not crowd out other subgraphs
        if self.options.on_error == "raise" or (device.closed and not device.failure):
            raise failure
        if _updates_in_place(inputs, outputs):
            raise RuntimeError(f"state that is updated in place may be half written: {failure}") from failure
        self._failures.add(failure, inputs)
        self.renew()
        if not self._warned:
            self._warned = True
            cause = f"{type(failure).__name__}: {failure}"[:_LONGEST_CAUSE]
            warn_of_fallback(f"a subgraph of {len(self.model.graph)} nodes failed on the OpenCL device", cause)

    def _stop(self, device: Device) -> None:
        executor = self._executor
        if executor is not None and executor.device is device:
            self._executor = None
            executor.close()

    def release(self) -> None:
        """Let go of the weights now: graphs are full of cycles, so they would wait for the garbage collector."""
        for model in (self.model, self._executor.model) if self._executor else (self.model,):
            for value in weights(model):
                value.const_value = None
        if self._executor:
            self._stop(self._executor.device)

    def _start(self, device: Device) -> Executor:
        with self._starting:
            executor = self._executor
            if executor is None or executor.device is not device:
                profile = self._profile or trusted_profile(device, self.options)
                self._executor = executor = executor_for(folded(self.model.clone()), device, self.options, profile)
                self._has_run = False
            return executor

    @cached_property
    def _cpu_session(self) -> ort.InferenceSession:
        return uninterrupted(lambda: cpu_session(self.model))

    def _fall_back(self, inputs: Sequence[Tensor], outputs: Outputs) -> None:
        self._run_on_cpu(inputs, outputs)
        tracing.count(fallbacks=1)

    def _run_on_cpu(self, inputs: Sequence[Tensor], outputs: Outputs) -> None:
        results = run_on_cpu(self._cpu_session, self.model, [to_array(tensor) for tensor in inputs])
        targets = outputs.place(range(len(results)), [result.shape for result in results])
        for target, result in zip(targets, results, strict=True):
            write_into(target, result)


def _updates_in_place(inputs: Sequence[Tensor], outputs: Outputs) -> bool:
    return any(overlap(output, tensor) for output in outputs.placed for tensor in inputs)


def overlap(first: Tensor, second: Tensor) -> bool:
    if isinstance(first, DeviceTensor) and isinstance(second, DeviceTensor):
        starts = first.offset_bytes, second.offset_bytes
        return first.buffer is second.buffer and max(starts) < min(starts[0] + first.nbytes, starts[1] + second.nbytes)
    return isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and np.may_share_memory(first, second)
