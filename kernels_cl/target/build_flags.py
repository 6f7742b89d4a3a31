"""A source can name, in a comment, a flag that it must be built with."""

import re

_REQUEST = re.compile(r"^// Build with (-cl-std=CL\d\.\d)$", re.MULTILINE)


def flags_of(source: str) -> list[str]:
    return _REQUEST.findall(source)[:1]
