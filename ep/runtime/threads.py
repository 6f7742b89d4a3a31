"""Short-lived threads. `concurrent.futures` refuses work once the main thread has ended, while others still run."""

import threading
from collections.abc import Callable, Sequence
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
