"""Worker processes for builds: some drivers serialise threads, and a compiler that crashes must not take the host.

They are plain subprocesses, because `multiprocessing` would import the user's main script again.
"""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from onnxruntime_ep_opencl.common import tracing

IDLE_SECONDS = 15.0
"""Workers hold a context each, which on a GPU is a lot of memory, so they do not stay."""
_SCRIPT = Path(__file__).with_name("worker.py")
_CAUTIOUS = {"CL_CONFIG_USE_VECTORIZER": "False"}
"""Turns off a pass that crashes one compiler on some valid kernels."""


class BuildError(RuntimeError):
    """A kernel could not be built; the message holds the compiler's log."""


class BuildRefused(BuildError):
    """The compiler rejected the source, and would do so again."""


class WorkerDied(BuildError):
    """A worker ended without an answer."""


def can_start_workers() -> bool:
    """In a frozen application, or a server that embeds Python, `sys.executable` would start that program again."""
    program = Path(sys.executable or "")
    is_python = program.name.lower().startswith("python") and not getattr(sys, "frozen", False)
    return is_python and program.is_file() and _SCRIPT.is_file()


def settings_for(group_size: int) -> dict[str, str]:
    """PoCL compiles again at a first launch, in the host and one kernel at a time, unless the binary fits it."""
    if group_size > 1 or os.environ.get("POCL_WORK_GROUP_SPECIALIZATION") == "0":
        return {}
    return {"POCL_BINARY_SPECIALIZE_WG": "1-1-1-goffs0-smallgrid"}


def _worker_environment(settings: Mapping[str, str]) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name != "PYOPENCL_BUILD_OPTIONS"}
    return environment | {
        **settings,
        "PYTHONPATH": os.pathsep.join(folder for folder in sys.path if os.path.isabs(folder)),
        "PYOPENCL_NO_CACHE": "1",
        "PYTHONWARNINGS": "ignore",
        "OPENBLAS_NUM_THREADS": "1",
    }


class Worker:
    def __init__(self, greeting: object, settings: Mapping[str, str]) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `stop`)
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(_SCRIPT)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=_worker_environment(settings),
        )
        self._send(greeting)
        self.is_between_requests = True
        """False after an interrupted request, whose late answer would be taken for the next one's."""

    def ask(self, request: tuple[str | bytes, list[str]]) -> bytes:
        """Build a source and return its binary, or load a binary."""
        assert self.process.stdout
        self.is_between_requests = False
        self._send(request)
        try:
            reply = pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            self.process.kill()
            status = self.process.wait()
            self._output.seek(0)
            last_words = self._output.read()[-2000:].decode(errors="replace").strip()
            raise WorkerDied(f"the OpenCL compiler's process ended with status {status}: {last_words}") from None
        self.is_between_requests = True
        if isinstance(reply, str):
            raise BuildRefused(reply)
        return reply

    def stop(self) -> None:
        self.process.kill()
        with contextlib.suppress(OSError), self._output, self.process:
            pass  # leaving the block closes the pipes and reaps the process

    def _send(self, message: object) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError):  # a dead worker shows when its answer is read
            pickle.dump(message, self.process.stdin)
            self.process.stdin.flush()


class CompilePool:
    """Lends workers, starting as many as are wanted at once."""

    def __init__(self, greeting: object, settings: dict[str, str]) -> None:
        self.idle: list[Worker] = []
        self._greeting, self._settings = greeting, settings
        self._busy = 0
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None
        self._owner = os.getpid()
        atexit.register(self.stop_idle)

    def start(self, count: int) -> None:
        with self._lock:
            while len(self.idle) + self._busy < count:
                self.idle.append(Worker(self._greeting, self._settings))
            self._restart_timer()

    @contextlib.contextmanager
    def worker(self, attempt: int = 0) -> Iterator[Worker]:
        """A second attempt gets a new worker, and a third a cautious one."""
        is_cautious = attempt > 1
        settings = self._settings | _CAUTIOUS if is_cautious else self._settings
        with self._lock:
            worker = self.idle.pop() if self.idle and not attempt else Worker(self._greeting, settings)
            self._busy += 1
            tracing.record_peak("peak_compile_workers", self._busy)
        try:
            yield worker
        finally:
            with self._lock:
                self._busy -= 1
                if worker.is_between_requests and not is_cautious:
                    self.idle.append(worker)
                    self._restart_timer()
                else:
                    worker.stop()

    def stop_idle(self) -> None:
        if os.getpid() != self._owner:
            return
        with self._lock:
            workers, self.idle = self.idle, []
        for worker in workers:
            worker.stop()

    def _restart_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(IDLE_SECONDS, self.stop_idle)
        self._timer.daemon = True
        self._timer.start()
