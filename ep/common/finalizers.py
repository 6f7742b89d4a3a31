"""Finalizers that run no Python code. A signal handler can run inside any that does, and its exception is then lost."""

import atexit
import os
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, starmap

_pending: dict[object, weakref.ref] = {}
atexit.register(_pending.clear)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pending.clear)  # a forked child must not call the driver


def on_collection(owner: object, function: Callable[..., object], calls: Iterable[tuple[object, ...]]) -> None:
    """Once `owner` is gone, call a C `function` with each of these arguments."""
    key = object()
    steps = chain(starmap(function, calls), map(_pending.pop, [key], [None]))
    _pending[key] = weakref.ref(owner, partial(next, map(list, [steps])))  # the reference becomes `next`'s default
