"""An opt-in that puts the provider first in every session, for libraries that hard-code their providers."""

import functools
import glob
import inspect
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort

from onnxruntime_ep_opencl.api.adoption_settings import LOG_VARIABLE, MODE_VARIABLE, environment_for
from onnxruntime_ep_opencl.api.genai import genai_config
from onnxruntime_ep_opencl.api.registration import get_ep_name, register
from onnxruntime_ep_opencl.common import observers, tracing
from onnxruntime_ep_opencl.common.cpu_provider import LOG_ID
from onnxruntime_ep_opencl.common.watching import watching

SMALL_MODEL_BYTES = 4 * 2**20
SLOW_RUN_SECONDS = 0.005
SLOW_RUNS_TO_MOVE = 3
"""Launches and copies would slow a small model down, so it starts on the CPU and moves only if it proves slow."""

_original_init: Callable[..., None] = getattr(
    ort.InferenceSession.__init__, "replaced_init", ort.InferenceSession.__init__
)
"""ONNX Runtime's own, even if startup/sitecustomize.py has put its trigger in its place."""
_original_run: Callable[..., Any] = ort.InferenceSession.run


def adopt(*, small_models: bool = False, **provider_options: Any) -> None:
    """From now on, every session of this process and of the Python processes it starts tries the device first.

    The options become the process's defaults. With `small_models`, even models of under 4 MiB move at once.
    """
    os.environ.update(environment_for(small_models, provider_options))
    patch_sessions()
    if genai := sys.modules.get("onnxruntime_genai"):
        patch_genai(genai)


def patch_sessions() -> None:
    register()
    ort.InferenceSession.__init__ = init_session
    ort.InferenceSession.run = _run


def patch_genai(genai: Any) -> None:
    """ONNX Runtime GenAI makes its sessions in native code."""
    original = inspect.unwrap(genai.Model.__init__)

    @functools.wraps(original)
    def init_model(self: Any, model: Any) -> None:
        name = "an ONNX Runtime GenAI model" if isinstance(model, genai.Config) else os.fspath(model)
        with watching(observers.on_carved, functools.partial(_log_placement, name)):
            original(self, genai_config(model))

    genai.Model.__init__ = init_model


@dataclass
class _Adopted:
    """What is kept beside one session."""

    name: str
    reopen_on_device: Callable[[], ort.InferenceSession] | None = None
    """Set while a small model is on the CPU."""
    replacement: ort.InferenceSession | None = None
    slow_runs: int = 0
    has_run: bool = False


@functools.wraps(_original_init)
def init_session(
    self: ort.InferenceSession,
    path_or_bytes: Any,
    sess_options: ort.SessionOptions | None = None,
    providers: Sequence[Any] | None = None,
    provider_options: Sequence[Any] | None = None,
    **keywords: Any,
) -> None:
    as_asked = (path_or_bytes, sess_options, providers, provider_options)
    if not isinstance(path_or_bytes, str | bytes | os.PathLike) or _chooses_for_itself(sess_options, providers):
        return _original_init(self, *as_asked, **keywords)
    name = f"{len(path_or_bytes):,} bytes in memory" if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
    if sess_options is not None and sess_options.optimized_model_filepath:
        _original_init(self, *as_asked, **keywords)
        return _log(name, on_cpu="it saves an optimised model, which cannot hold the provider's subgraphs")

    def open_on_device(session: ort.InferenceSession) -> ort.InferenceSession:
        ours_first = [get_ep_name(), *(providers or ["CPUExecutionProvider"])]
        with watching(observers.on_carved, functools.partial(_log_placement, name)):
            options: list[Any] | None = [{}, *provider_options] if provider_options else None
            _original_init(session, path_or_bytes, sess_options, ours_first, options, **keywords)
        session._opencl = _Adopted(name)
        return session

    if os.environ.get(MODE_VARIABLE) == "all" or not _is_small(path_or_bytes):
        open_on_device(self)
    else:
        _original_init(self, *as_asked, **keywords)
        self._opencl = _Adopted(name, lambda: open_on_device(object.__new__(ort.InferenceSession)))
        _log(name, on_cpu="it is too small to gain")


@functools.wraps(_original_run)
def _run(self: ort.InferenceSession, *arguments: Any, **keywords: Any) -> Any:
    adopted: _Adopted | None = getattr(self, "_opencl", None)
    if adopted is None or adopted.has_run:
        return _original_run(self, *arguments, **keywords)
    if adopted.replacement is not None:
        return _run(adopted.replacement, *arguments, **keywords)
    if adopted.reopen_on_device is None:
        with tracing.trace() as counters:
            results = _original_run(self, *arguments, **keywords)
        adopted.has_run = True
        _log(adopted.name, launches=counters.dispatches, fallbacks=counters.fallbacks)
        return results
    start = time.perf_counter()
    results = _original_run(self, *arguments, **keywords)
    adopted.slow_runs = adopted.slow_runs + 1 if time.perf_counter() - start > SLOW_RUN_SECONDS else 0
    if adopted.slow_runs == SLOW_RUNS_TO_MOVE:
        _move(adopted, adopted.reopen_on_device)
    return results


def _move(adopted: _Adopted, reopen: Callable[[], ort.InferenceSession]) -> None:
    """The program's own run has succeeded, so nothing that goes wrong here may reach it."""
    try:
        adopted.replacement = reopen()
    except Exception as error:
        adopted.has_run = True
        _log(adopted.name, on_cpu=f"it could not be opened again on the device: {error}")


def _chooses_for_itself(options: ort.SessionOptions | None, providers: Sequence[Any] | None) -> bool:
    if options is not None and (options.logid == LOG_ID or options.has_providers()):
        return True
    return get_ep_name() in [entry if isinstance(entry, str) else entry[0] for entry in providers or ()]


def _is_small(model: bytes | str | os.PathLike) -> bool:
    """A converted model, which names the provider, runs nowhere else and never counts as small."""
    if not isinstance(model, bytes):
        path = Path(model)
        with_external_data = path.parent.glob(f"{glob.escape(path.name)}*")
        if (
            not path.is_file()
            or sum(part.stat().st_size for part in with_external_data if part.is_file()) >= SMALL_MODEL_BYTES
        ):
            return False
        model = path.read_bytes()
    return len(model) < SMALL_MODEL_BYTES and get_ep_name().encode() not in model


def _log_placement(name: str, model: Any, groups: list[list[Any]], reasons: dict[Any, str]) -> None:
    if groups:
        _log(name, device_nodes=sum(map(len, groups)), cpu_nodes=len(reasons))
    else:
        _log(name, on_cpu=next(iter(reasons.values()), "it computes nothing"))


def _log(name: str, **facts: object) -> None:
    """Written at once, in a file for each process, because workers are often killed without warning."""
    folder = os.environ.get(LOG_VARIABLE)
    if folder and os.path.isdir(folder):
        with open(Path(folder, f"{os.getpid()}.jsonl"), "a", encoding="utf-8") as log:
            log.write(json.dumps({"model": name, "process": os.getpid(), **facts}) + "\n")
