"""Observing the provider for the length of a block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any


@contextmanager
def watching(observers: list[Any], observer: Callable[..., None]) -> Iterator[None]:
    """Add `observer` to one of the lists in `observers.py`. It sees only what is done for this thread."""
    is_ours = ContextVar("is_ours", default=False)
    token = is_ours.set(True)

    def on_this_thread(*arguments: Any) -> None:
        if is_ours.get():
            observer(*arguments)

    observers.append(on_this_thread)
    try:
        yield
    finally:
        observers.remove(on_this_thread)
        is_ours.reset(token)
