"""Lets a run give up instead of waiting for a plan or a build."""

from contextvars import ContextVar

may_build = ContextVar("may_build", default=True)


class NotBuilt(Exception):
    """The run needs something that it may not wait for."""


def check_may_build() -> None:
    if not may_build.get():
        raise NotBuilt
