"""Observing the provider for the length of a block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def watching(observers: list[Any], observer: Callable[..., None]) -> Iterator[None]:
    """Add `observer` to one of the lists in `observers.py`. It sees only what this thread does."""
    thread = threading.get_ident()

    def on_this_thread(*arguments: Any) -> None:
        if threading.get_ident() == thread:
            observer(*arguments)

    observers.append(on_this_thread)
    try:
        yield
    finally:
        observers.remove(on_this_thread)
