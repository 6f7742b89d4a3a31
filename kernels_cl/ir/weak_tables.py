"""Tables that keep nothing alive, and run no Python code when an entry dies.

The standard library's do, on whichever thread collects garbage, and an interrupt that arrives there is swallowed.
"""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

_FEWEST_TO_SWEEP = 4096


class Notes:
    """A mapping whose values lie in an attribute of each key."""

    def __init__(self, attribute: str) -> None:
        self._attribute = attribute

    def __contains__(self, key: object) -> bool:
        return hasattr(key, self._attribute)

    def __getitem__(self, key: object) -> Any:
        return getattr(key, self._attribute)

    def __setitem__(self, key: object, value: Any) -> None:
        setattr(key, self._attribute, value)


class Interned[Item]:
    """One living item for each key. Only a key's hash is kept, since the key may refer to much else."""

    def __init__(self, make: Callable[..., Item], key_of: Callable[[Item], Hashable]) -> None:
        self._make, self._key_of = make, key_of
        self._by_hash: dict[int, tuple[weakref.ref[Item], ...]] = {}
        self._limit, self._lock = _FEWEST_TO_SWEEP, threading.Lock()

    def get(self, *key: Any) -> Item:
        number = hash(key)
        for reference in self._by_hash.get(number, ()):
            if (item := reference()) is not None and self._key_of(item) == key:
                return item
        item = self._make(*key)
        with self._lock:
            self._by_hash[number] = (*_living(self._by_hash.get(number, ())), weakref.ref(item))
            if len(self._by_hash) > self._limit:
                self._by_hash = {n: living for n, some in self._by_hash.items() if (living := _living(some))}
                self._limit = max(2 * len(self._by_hash), _FEWEST_TO_SWEEP)
        return item


def _living[Item](references: tuple[weakref.ref[Item], ...]) -> tuple[weakref.ref[Item], ...]:
    return tuple(reference for reference in references if reference() is not None)
