"""Work on several threads. `concurrent.futures` refuses work once the main thread has ended, while others still run."""

from __future__ import annotations

import _thread
import contextlib
import contextvars
import threading
from collections.abc import Callable, Sequence
from functools import partial

from onnxruntime_ep_opencl.common.interrupts import interrupt_in

_caller_has_left: contextvars.ContextVar[Sequence[None]] = contextvars.ContextVar("caller_has_left", default=())


class _Abandoned(BaseException):
    """Ends work whose caller was interrupted."""


def map_on_threads[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item], thread_count: int
) -> list[Result]:
    """The results in order, started in order. A failure or Ctrl-C is raised once the work in progress has ended."""
    pending = list(range(len(items)))[::-1]
    results: dict[int, Result] = {}
    failures: list[BaseException] = []
    busy = [threading.Lock() for _ in range(min(thread_count, len(items)) - 1)]

    def drain() -> None:
        while True:
            if _caller_has_left.get():
                raise _Abandoned
            try:
                place = pending.pop()
            except IndexError:
                return
            results[place] = work(items[place])

    def assist(lock: threading.Lock) -> None:
        with lock:
            try:
                drain()
            except BaseException as failure:
                pending.clear()
                failures.append(failure)

    try:
        with contextlib.suppress(RuntimeError):  # no thread starts once the interpreter is exiting
            for lock in busy:
                run = contextvars.copy_context().run
                threading.Thread(target=run, args=(assist, lock), name="opencl", daemon=True).start()
        drain()
        _wait_for(busy)
        if failures:
            raise failures[0]
        return [results[place] for place in range(len(items))]
    finally:
        pending.clear()
        _wait_for(busy)
        results.clear()  # a failure's traceback would keep these alive
        failures.clear()


def _wait_for(locks: Sequence[threading.Lock]) -> None:
    for lock in locks:
        with lock:
            pass


class Background[Result]:
    """One job that starts at once, on a thread of its own."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self._results: list[Result] = []
        self._failures: list[BaseException] = []
        self._running = threading.Lock()
        self._running.acquire()
        _start(lambda: self._run(work))

    def _run(self, work: Callable[[], Result]) -> None:
        try:
            self._results.append(work())
        except BaseException as failure:
            self._failures.append(failure)
        finally:
            self._running.release()

    def wait(self, seconds: float) -> None:
        if self._running.acquire(timeout=seconds):
            self._running.release()

    def result(self) -> Result:
        """Ctrl-C is raised once the job has ended, unless it is pressed again."""
        try:
            _wait_for([self._running])
        finally:
            _wait_for([self._running])
        if self._failures:
            raise self._failures[0]
        return self._results[0]


def _start(work: Callable[[], object]) -> None:
    """A bare thread starts the real one, because an interrupt would leave `Thread.start` half way."""

    def start_thread() -> None:
        try:
            threading.Thread(target=work, name="opencl", daemon=False).start()
        except RuntimeError:
            work()

    try:
        _thread.start_new_thread(start_thread, ())
    except RuntimeError as error:  # no thread starts once the interpreter is exiting
        if interrupt_in(error):
            raise
        work()


def uninterrupted[Result](work: Callable[[], Result]) -> Result:
    """Do `work` out of the reach of signal handlers, which run on the main thread.

    There, a library could swallow a handler's exception, or be left half way. It is raised once the work has ended,
    which `map_on_threads` hastens.
    """
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    results: list[Result] = []
    failures: list[BaseException] = []
    has_left: list[None] = []
    working, ended = threading.RLock(), threading.Lock()

    def run() -> None:
        try:
            with working:
                if not has_left:
                    _caller_has_left.set(has_left)
                    results.append(work())
        except BaseException as failure:
            failures.append(failure)
        finally:
            ended.release()

    try:
        ended.acquire()
        _start(partial(contextvars.copy_context().run, run))
        ended.acquire()
        if failures:
            raise failures.pop()
        return results.pop()
    finally:
        has_left += [None]
        later = None
        while True:  # the work may be using the caller's memory, so later interrupts must wait too
            try:
                with working:
                    break
            except BaseException as interrupt:
                later = interrupt
        if later:
            raise later
