"""Sources in, programs out: from memory, from the disk cache, or built on the pool."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
import threading
import uuid
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pyopencl as cl

from onnxruntime_ep_opencl.common import observers, tracing
from onnxruntime_ep_opencl.common.disk_cache import DiskCache, cache_for
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.common.threads import map_on_threads
from onnxruntime_ep_opencl.compiler.pool import (
    BuildError,
    BuildRefused,
    CompilePool,
    WorkerDied,
    can_start_workers,
    settings_for,
)
from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.kernels_cl.target.build_flags import build_flags

__all__ = ["BuildError", "build_programs", "prestart"]

_PROGRAMS_KEPT = 2048
_ATTEMPTS = 3
_FIRST_WORKERS, _BUILDS_WORTH_A_WORKER = 5, 8  # a driver may create contexts one at a time, in 0.2 s each
_MOST_FIRST_WORKERS, _NODES_WORTH_A_WORKER = 8, 12
_HOLDS_PROGRAMS = "a program was built for this cache"
_lock = threading.Lock()
_compilers: dict[Device, _Compiler] = {}


def build_programs(device: Device, sources: Sequence[str], options: Options) -> list[cl.Program]:
    """One program for each source, in order. Raises BuildError, with the log, if any cannot be built."""
    compiler = _compiler_of(device)
    cache = cache_for(device.listed.identity, options.cache_dir)
    longest_first = sorted(set(sources), key=len, reverse=True)  # so that no long build starts last
    worthwhile = max(_FIRST_WORKERS, len(compiler.pool.idle), len(longest_first) // _BUILDS_WORTH_A_WORKER)
    workers = min(options.compile_workers, worthwhile)
    programs: dict[str, cl.Program] = {}

    def get(source: str) -> None:
        programs[source] = compiler.program(cache, source)
        _report(len(programs), len(longest_first))

    _report(0, len(longest_first))
    try:
        map_on_threads(get, longest_first, workers)
    finally:
        _report(0, 0)
    return [programs[source] for source in sources]


def _report(done: int, total: int) -> None:
    for observer in observers.on_build.copy():
        observer(done, total)


def prestart(device: Device, options: Options, nodes: int = 0) -> None:
    """Start the workers now, to overlap with planning, if builds are certain to follow."""
    if cache_for(device.listed.identity, options.cache_dir).read(_HOLDS_PROGRAMS) is None and can_start_workers():
        worthwhile = max(_FIRST_WORKERS, min(nodes // _NODES_WORTH_A_WORKER, _MOST_FIRST_WORKERS))
        with contextlib.suppress(OSError):  # the first build reports it, as `on_error` says
            _compiler_of(device).pool.start(min(options.compile_workers, worthwhile))


@dataclass
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    program: cl.Program | None = None
    refusal: str | None = None


class _Isolation:
    """PoCL's binary is an archive of a folder that is named for the source and flags. Another writer can damage it.

    So the workers get a cache that only this process uses. A unique flag isolates a build too, but loading its binary
    leaves one more folder in PoCL's own cache for ever.
    """

    def __init__(self, is_needed: bool) -> None:
        self.settings: dict[str, str] = {}
        self._is_needed = is_needed
        self._unfinished: dict[str, object] = {}
        if is_needed and _can_run_temporary_files():
            folder = Path(tempfile.gettempdir(), f"ort-opencl-builds-{uuid.uuid4().hex}")
            self.settings["POCL_CACHE_DIR"] = str(folder)  # the first worker makes it, for this user alone
            weakref.finalize(self, _delete_own, folder)

    def unique_flags(self) -> list[str]:
        return [f"-DBUILD_{uuid.uuid4().hex}"] if self._is_needed else []

    @contextlib.contextmanager
    def worker_flags(self, source: str) -> Iterator[list[str]]:
        """Unique if another build is using the source's folder, or has failed and may have left half a file in it."""
        token = object()
        if self.settings and self._unfinished.setdefault(source, token) is token:
            yield []
            del self._unfinished[source]
        else:
            yield self.unique_flags()


def _can_run_temporary_files() -> bool:
    """PoCL loads each library that it builds."""
    try:
        folder = tempfile.gettempdir()
        return sys.platform != "linux" or not os.statvfs(folder).f_flag & os.ST_NOEXEC
    except OSError:
        return False


def _delete_own(folder: Path) -> None:
    if not driver.is_inherited:
        shutil.rmtree(folder, ignore_errors=True)


class _Compiler:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._refuses_binaries = False
        self._entries: dict[tuple[DiskCache, str], _Entry] = {}
        greeting = device.listed.position, device.listed.handle.name
        self._isolation = _Isolation(device.info.archives_binaries)
        self.pool = CompilePool(greeting, settings_for(device.profile.group_size) | self._isolation.settings)

    def program(self, cache: DiskCache, source: str) -> cl.Program:
        entry = self._entry(cache, source)
        with entry.lock:
            if entry.refusal:
                raise BuildRefused(entry.refusal)
            if entry.program is None:
                try:
                    entry.program = self._load_or_build(cache, source)
                except BuildRefused as error:
                    entry.refusal = str(error)
                    raise
            return entry.program

    def _entry(self, cache: DiskCache, source: str) -> _Entry:
        with _lock:
            entry = self._entries.pop((cache, source), None) or _Entry()
            self._entries[cache, source] = entry
            if len(self._entries) > _PROGRAMS_KEPT:
                del self._entries[next(iter(self._entries))]
            return entry

    def _load_or_build(self, cache: DiskCache, source: str) -> cl.Program:
        if self._refuses_binaries:
            tracing.count(compilations=1)
            return self._from_source(source)
        key = "\n".join([*self._flags(source), source])
        if binary := cache.read(key):
            try:
                return self._load(binary, source)
            except BuildError:
                pass  # a driver can change without changing its version
        binary = self._build(source)
        tracing.count(compilations=1)
        try:
            program = self._load(binary, source)
        except BuildError:
            if self._finished(binary, source) != binary:  # the source alone is not the program
                raise
            program, self._refuses_binaries = self._from_source(source), True
            return program
        cache.write(key, binary)
        cache.write(_HOLDS_PROGRAMS, b"")
        return program

    def _build(self, source: str) -> bytes:
        if not can_start_workers():
            return bytes(self._from_source(source, *self._isolation.unique_flags()).binaries[0])
        for attempt in range(_ATTEMPTS - 1):
            with contextlib.suppress(WorkerDied):
                return self._build_in_worker(source, attempt)
        return self._build_in_worker(source, _ATTEMPTS - 1)

    def _build_in_worker(self, source: str, attempt: int) -> bytes:
        with self._isolation.worker_flags(source) as more_flags, self.pool.worker(attempt) as worker:
            binary = worker.ask((source, self._flags(source) + more_flags))
            if self._device.info.compiles_on_load:  # which makes our own load a hit in the driver's cache
                worker.ask((self._finished(binary, source), self._flags(source)))
            return binary

    def _flags(self, source: str) -> list[str]:
        return build_flags(self._device.info, source)

    def _from_source(self, source: str, *more_flags: str) -> cl.Program:
        try:
            return driver.build(self._device.context, source, [*self._flags(source), *more_flags])
        except (cl.Error, driver.DriverError) as error:
            raise BuildError(str(error)) from error

    def _finished(self, binary: bytes, source: str) -> bytes:
        from onnxruntime_ep_opencl.kernels_cl.backends.protocol import backend_of  # too slow to import with the device

        return backend_of(self._device.profile).finish_binary(binary, source)

    def _load(self, binary: bytes, source: str) -> cl.Program:
        try:
            return driver.build(self._device.context, self._finished(binary, source), self._flags(source))
        except (cl.Error, driver.DriverError) as error:
            raise BuildError(f"the driver refused a program that it had built: {error}") from error


def _compiler_of(device: Device) -> _Compiler:
    device.check_usable()
    with _lock:
        if device not in _compilers:
            _compilers[device] = _Compiler(device)
            device.on_close.append(lambda: _compilers.pop(device).pool.stop_idle())
        return _compilers[device]
