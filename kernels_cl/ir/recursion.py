"""Memoised recursion over graphs of any depth, in a few frames of Python's stack."""

from collections.abc import Callable
from typing import Any

type _Call = tuple[dict[Any, Any], Any, Callable[..., Any], tuple[Any, ...]]


class _TooDeep(Exception):
    def __init__(self, owner: "Trampoline", call: _Call) -> None:
        self.owner, self.call = owner, call


class Trampoline:
    """A call that is nested more than `limit` deep unwinds the stack and runs first. Its callers then start again."""

    __slots__ = ("_depth", "_limit")

    def __init__(self, limit: int) -> None:
        self._depth, self._limit = 0, limit

    def fill[Result](self, memo: dict[Any, Any], key: Any, compute: Callable[..., Result], *arguments: Any) -> Result:
        """`memo[key] = compute(*arguments)`, where `compute` looks in the memo before it comes back here."""
        depth = self._depth
        if depth == self._limit:
            raise _TooDeep(self, (memo, key, compute, arguments))
        self._depth = depth + 1
        waiting: list[_Call] = []
        try:
            while True:
                try:
                    result = memo[key] = compute(*arguments)
                except _TooDeep as deep:
                    if depth or deep.owner is not self:
                        raise
                    waiting.append((memo, key, compute, arguments))
                    memo, key, compute, arguments = deep.call
                else:
                    if not waiting:
                        return result
                    memo, key, compute, arguments = waiting.pop()
        finally:
            self._depth = depth
