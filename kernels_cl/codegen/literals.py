"""Marks the integers in generated code that could just as well be arguments. A kernel's source has no marks."""

import re
from enum import Enum


class Role(Enum):
    OFFSET = "\x01"
    """It is only added to a place."""
    SIZE = "\x02"
    DIVISOR = "\x03"
    """It stands in `(uint)x / (uint)divisor`, or the same with %."""


_END = "\x04"
_ROLES = "".join(role.value for role in Role)
_NO_MARKS = str.maketrans("", "", _ROLES + _END)
_MARKED = re.compile(f"([{_ROLES}])\\(?(-?\\d+)\\)?{_END}")


def marked(number: int, role: Role) -> str:
    return f"{role.value}{number if number >= 0 else f'({number})'}{_END}"


def unmarked(code: str) -> str:
    return code.translate(_NO_MARKS)


def taken_apart(code: str) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The text before each integer, which ends in its role, and after the last; and the integers."""
    parts = _MARKED.split(code)
    return (*map(str.__add__, parts[::3], parts[1::3]), parts[-1]), tuple(map(int, parts[2::3]))
