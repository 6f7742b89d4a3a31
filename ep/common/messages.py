"""Messages that are safe to print."""

import re

_LONGEST_LINE = 700
_RUNTIME_PREAMBLE = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (.*Status Message: (?=OpenCL provider))?")


def printable(text: object) -> str:
    """Names come from the model's file, so control characters in them must not reach the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(text))


def one_line(message: object) -> str:
    text = " ".join(line.strip() for line in str(message).splitlines() if line.strip())
    return printable(_RUNTIME_PREAMBLE.sub("", text)[:_LONGEST_LINE])
