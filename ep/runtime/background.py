"""A subgraph that never makes a run wait for a plan or a build: the CPU provider answers that run instead."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.common import tracing
from onnxruntime_ep_opencl.common.interrupts import pop_or_none
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.common.threads import Background, uninterrupted
from onnxruntime_ep_opencl.device.copies import to_array
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.device.memory import Tensor
from onnxruntime_ep_opencl.partition.graph.errors import InputError
from onnxruntime_ep_opencl.runtime.executor import Executor, Terminated
from onnxruntime_ep_opencl.runtime.not_built import NotBuilt, check_may_build, may_build
from onnxruntime_ep_opencl.runtime.subgraph import Outputs, Subgraph

_one_at_a_time = threading.Lock()  # each build has compile workers of its own
_rehearsals: dict["BackgroundSubgraph", threading.Event] = {}
"""Those that are queued or running. The event is set at the end."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_rehearsals.clear)


def wait_for_builds(timeout: float | None = None) -> bool:
    """Whether the builds of sessions with `background_builds` have ended, after at most `timeout` seconds."""
    start = time.monotonic()
    return all(
        ended.wait(None if timeout is None else start + timeout - time.monotonic()) for ended in [*_rehearsals.values()]
    )


class _Discarded:
    """The outputs of a rehearsal."""

    def __init__(self, graph: ir.Graph, is_terminated: Callable[[], bool]) -> None:
        self.placed: list[Tensor] = []
        self.is_terminated: Callable[[], bool] | None = is_terminated
        self._types: list[Any] = [value.dtype and value.dtype.numpy() for value in graph.outputs]

    def place(self, numbers: Sequence[int], shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        return [np.empty(shape, self._types[number]) for number, shape in zip(numbers, shapes, strict=True)]


class BackgroundSubgraph(Subgraph):
    """A run that finds something missing is rehearsed on another thread, with a copy of its inputs."""

    def __init__(self, model: ir.Model, device: Device | None, options: Options) -> None:
        super().__init__(model, device, options)
        self._unreported: list[Exception] = []
        self._lock = threading.RLock()
        self._is_released = False

    def _set_up(self, device: Device) -> None:
        """Left to the first rehearsal, because a self-test may have to be built."""

    def _start(self, device: Device) -> Executor:
        check_may_build()
        super()._set_up(device)
        return super()._start(device)

    def run(self, inputs: Sequence[Tensor], outputs: Outputs) -> None:
        if self._unreported and (failure := pop_or_none(self._unreported)):
            raise failure
        token = may_build.set(False)
        try:
            return super().run(inputs, outputs)
        except NotBuilt:
            pass
        finally:
            may_build.reset(token)
        copies = None if self in _rehearsals else [np.array(to_array(tensor)) for tensor in inputs]
        self._run_on_cpu(inputs, outputs)
        tracing.count(interim_runs=1)
        if copies is not None:
            uninterrupted(lambda: self._queue(copies))

    def _queue(self, inputs: Sequence[Tensor]) -> None:
        if _rehearsals.setdefault(self, ended := threading.Event()) is ended:
            Background(lambda: self._rehearse(inputs))

    def _rehearse(self, inputs: Sequence[Tensor]) -> None:
        try:
            with _one_at_a_time, suppress(InputError, Terminated):
                if not self._is_released:
                    super().run(inputs, _Discarded(self.model.graph, lambda: self._is_released))
        except Exception as failure:
            self._unreported = [failure]
        finally:
            with self._lock:
                ended = _rehearsals.pop(self)
                if self._is_released:
                    super().release()
            ended.set()

    def release(self) -> None:
        with self._lock:
            self._is_released = True
            if self not in _rehearsals:
                super().release()
