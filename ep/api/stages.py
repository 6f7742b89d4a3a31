"""One graph run in ordered parts: which stage is due, the order of submitted work, and where errors come out."""

import os
import threading
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from onnxruntime_ep_opencl.api.stage_sessions import Pass, StageSessions
from onnxruntime_ep_opencl.partition.graph.model_file import from_proto, load_model

type Feeds = Mapping[str, Any]


class StageOrderError(RuntimeError):
    """A stage was skipped or repeated."""


class _WatchedFuture(Future):
    """Knows whether anybody has been given its outcome."""

    looked_at = False

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.looked_at = True
        return error


class _Pipeline:
    def __init__(self, sessions: StageSessions) -> None:
        self.sessions = sessions
        self._lock = threading.RLock()
        self._worker = ThreadPoolExecutor(1, "opencl-stages")
        self._submitted: list[_WatchedFuture] = []
        self._pass = Pass()
        self._offered: dict[str, Any] = {}
        self._has_state: set[str] = set()
        self._due = 0

    def run(self, index: int, feeds: Feeds) -> list[Any]:
        with self._lock:
            wait(self._submitted)
            return self._execute(index, *self._admit(index, feeds))

    def submit(self, index: int, feeds: Feeds) -> Future:
        copies = {name: value if isinstance(value, ort.OrtValue) else np.array(value) for name, value in feeds.items()}
        with self._lock:
            arguments = self._admit(index, copies)
            future = _WatchedFuture()
            future.set_running_or_notify_cancel()  # later stages depend on this one, so it cannot be cancelled
            self._submitted.append(future)
            self._worker.submit(self._resolve, future, index, arguments)
            return future

    def _admit(self, index: int, feeds: Feeds) -> tuple[Pass, dict[str, Any]]:
        """Check a call and move on to the next stage. A call that is refused changes nothing."""
        if index == 0:
            self._raise_unseen_error()
        elif index != self._due:
            raise StageOrderError(f"stage {index} cannot run now: stage {self._due} is due")
        offered = {**(self._offered if index else {}), **feeds}
        inputs = self.sessions.pick_inputs(index, offered, self._has_state)
        if index == 0:
            self._pass = Pass()
        self._has_state.update(self.sessions.state.keys() & inputs.keys())
        self._due = (index + 1) % len(self.sessions.plans)
        self._offered = {name: value for name, value in offered.items() if name not in inputs} if self._due else {}
        return self._pass, inputs

    def _raise_unseen_error(self) -> None:
        finished = [future for future in self._submitted if future.done()]
        self._submitted = [future for future in self._submitted if future not in finished]
        for future in finished:
            if not future.looked_at and (error := future.exception()) and not isinstance(error, StageOrderError):
                error.add_note("This comes from a stage that was submitted in an earlier pass; nobody read its Future.")
                raise error

    def _execute(self, index: int, current: Pass, inputs: dict[str, Any]) -> list[Any]:
        if current.failure is not None:
            raise StageOrderError(f"stage {index} cannot run: stage 0 is due, because {current.failure}")
        try:
            return self.sessions.run(index, current, inputs)
        except BaseException as error:
            current.failure = f"stage {index} failed: {error}"
            current.clear()
            traceback.clear_frames(error.__traceback__)  # they hold device tensors for as long as the error is kept
            raise

    def _resolve(self, future: Future, index: int, arguments: tuple[Pass, dict[str, Any]]) -> None:
        try:
            future.set_result(self._execute(index, *arguments))
        except BaseException as error:
            future.set_exception(error)


class Stage:
    """One part of a graph. `inputs` names the graph inputs that it reads, and `outputs` what it returns."""

    def __init__(self, pipeline: _Pipeline, index: int) -> None:
        self._pipeline, self._index = pipeline, index
        plan = pipeline.sessions.plans[index]
        self.inputs, self.outputs = list(plan.first_reads), list(plan.asked)

    def run(self, feeds: Feeds | None = None) -> list[Any]:
        """Run this stage, after any that were submitted before it."""
        return self._pipeline.run(self._index, feeds or {})

    def submit(self, feeds: Feeds | None = None) -> Future:
        """Copy the arrays in `feeds`, and run this stage in the background."""
        return self._pipeline.submit(self._index, feeds or {})


def compile_stages(
    model: str | os.PathLike | bytes | onnx.ModelProto,
    stages: Sequence[Sequence[str]],
    *,
    state: Mapping[str, str] | None = None,
    **provider_options: Any,
) -> list[Stage]:
    """Split a model into stages, each a list of the value names that it returns.

    `state` maps a graph input to the value that replaces it in the next pass, once the stage that lists it has run.
    """
    if not stages or any(isinstance(stage, str) or not stage for stage in stages):
        raise ValueError('stages must be lists of value names, such as [["features"], ["logits"]], and none empty')
    if isinstance(model, onnx.ModelProto):
        model = model.SerializeToString()  # onnx-ir would otherwise share, and rename, the caller's tensors
    loaded = from_proto(onnx.load_from_string(model)) if isinstance(model, bytes) else load_model(model)
    pipeline = _Pipeline(StageSessions(loaded, stages, state or {}, provider_options))
    return [Stage(pipeline, index) for index in range(len(stages))]
