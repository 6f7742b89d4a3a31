"""Work on several threads. `concurrent.futures` refuses work once the main thread has ended, while others still run."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_on_threads(work: Callable[[Item], Result], items: Sequence[Item], thread_count: int) -> list[Result]:
    """The results in order, started in order. A failure or Ctrl-C is raised once the work in progress has ended."""
    pending = list(range(len(items)))[::-1]
    results: dict[int, Result] = {}
    failures: list[BaseException] = []
    busy = [threading.Lock() for _ in range(min(thread_count, len(items)) - 1)]

    def drain() -> None:
        while True:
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
                threading.Thread(target=assist, args=(lock,), name="opencl", daemon=True).start()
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


class Background(Generic[Result]):
    """One job that starts at once, on a thread of its own."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self._outcome: Future[Result] = Future()
        try:
            threading.Thread(target=self._run, args=(work,), name="opencl").start()
        except RuntimeError:  # no thread starts once the interpreter is exiting
            self._run(work)

    def _run(self, work: Callable[[], Result]) -> None:
        try:
            self._outcome.set_result(work())
        except BaseException as failure:
            self._outcome.set_exception(failure)

    def result(self) -> Result:
        """Ctrl-C is raised once the job has ended, unless it is pressed again."""
        try:
            self._outcome.exception()
        finally:
            self._outcome.exception()
        return self._outcome.result()
