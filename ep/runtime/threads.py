"""Work on several threads. `concurrent.futures` refuses work once the main thread has ended, while others still run."""

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_on_threads(work: Callable[[Item], Result], items: Sequence[Item], thread_count: int) -> list[Result]:
    """The results in order, started in order. A failure or Ctrl-C is raised once the work in progress has ended."""
    pending = list(enumerate(items))[::-1]
    results: dict[int, Result] = {}
    failures: list[BaseException] = []

    def drain() -> None:
        while not failures:
            try:
                place, item = pending.pop()
            except IndexError:
                return
            try:
                results[place] = work(item)
            except BaseException as failure:
                failures.append(failure)

    helpers = [threading.Thread(target=drain, name="opencl") for _ in range(min(thread_count, len(items)) - 1)]
    try:
        for helper in helpers:
            helper.start()
        drain()
    finally:
        pending.clear()
        for helper in helpers:
            if helper.is_alive():
                helper.join()
    if failures:
        failures.sort(key=lambda failure: isinstance(failure, Exception))  # Ctrl-C comes first
        del failures[1:]
        results.clear()
        raise failures.pop()  # popped, or its traceback and this frame would keep each other alive
    return [results[place] for place in range(len(items))]


class Helpers:
    """Threads that wait for jobs too short to start a thread for."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._threads: list[threading.Thread] = []
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def _serve(self) -> None:
        while call := self._calls.get():
            call()
            del call

    def run(self, jobs: Sequence[Callable[[], None]]) -> None:
        """The caller takes part. A failure or Ctrl-C is raised once no job is in progress."""
        pending, failures = list(jobs)[::-1], []
        busy = [threading.Lock() for _ in range(min(self._count, len(jobs) - 1))]

        def drain() -> None:
            while True:
                try:
                    job = pending.pop()
                except IndexError:
                    return
                job()

        def assist(lock: threading.Lock) -> None:
            with lock:
                try:
                    drain()
                except Exception as failure:
                    failures.append(failure)

        with contextlib.suppress(RuntimeError):  # no thread starts once the interpreter is exiting
            while len(self._threads) < len(busy):
                thread = threading.Thread(target=self._serve, name="opencl-copy", daemon=True)
                thread.start()
                self._threads.append(thread)
        try:
            for lock in busy[: len(self._threads)]:
                self._calls.put(partial(assist, lock))
            drain()
        finally:
            pending.clear()
            for lock in busy:
                with lock:
                    pass
        if failures:
            raise failures.pop()

    def stop(self) -> None:
        while self._threads:
            self._threads.pop()
            self._calls.put(None)
