"""Tells the exceptions of the program's own signal handlers from the provider's failures."""

import signal
import traceback
from collections import deque
from functools import partial
from types import CodeType, FrameType


def interrupt_in(error: BaseException) -> BaseException | None:
    """`error`, or the exception that it was made from, if a signal handler raised that."""
    if not isinstance(error, Exception):
        return error
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    if any(frame.f_code in handlers or _was_given_its_caller(frame) for frame in frames[1:]):
        return error
    earlier = error.__context__
    # One that was caught elsewhere is only what the program was handling when it called.
    if earlier and earlier.__traceback__ and earlier.__traceback__.tb_frame in frames:
        return interrupt_in(earlier)
    return None


def pop_or_none[Item](stack: list[Item] | deque[Item]) -> Item | None:
    """Safe among threads, and does not mistake a handler's IndexError for an empty stack."""
    try:
        return stack.pop()
    except IndexError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        return None


def _code_of(handler: object) -> CodeType | None:
    while isinstance(handler, partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _was_given_its_caller(frame: FrameType) -> bool:
    """A handler gets the frame that it interrupts. That shows one which has since been replaced."""
    given = list(frame.f_locals.values())
    given += [item for value in given if type(value) is tuple for item in value[-1:]]
    return frame.f_back is not None and any(value is frame.f_back for value in given)
