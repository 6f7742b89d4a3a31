"""Text, tables and JSON that the commands produce."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from onnxruntime_ep_opencl.common.messages import printable

_LONGEST_UNBROKEN, _USUAL_WIDTH = 16, 80  # in a narrower terminal, unbroken columns would be cut short


def console(stderr: bool = False) -> Console:
    """Output that goes to a file or a pipe is not squeezed into 80 columns."""
    result = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not result.is_terminal:
        result.width = 200
    return result


def say(text: str = "", stderr: bool = False) -> None:
    console(stderr).print(printable(text), soft_wrap=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], stderr: bool = False) -> None:
    """A heading that starts with `>` marks a column of numbers."""
    target = console(stderr)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    cells = [[printable(cell) for cell in row] for row in rows]
    for place, heading in enumerate(header):
        justify: Any = "right" if heading.startswith(">") else "left"
        is_short = target.width >= _USUAL_WIDTH and all(len(row[place]) <= _LONGEST_UNBROKEN for row in cells)
        table.add_column(printable(heading.removeprefix(">")), justify=justify, overflow="fold", no_wrap=is_short)
    for row in cells:
        table.add_row(*row)
    target.print("", table, "")


def show_json(data: object) -> None:
    """JSON has no infinity or NaN, so they become null."""
    print(json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=2))


def counted(count: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith(("ch", "s")) else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def commonest(counts: Mapping[str, int], limit: int = 4) -> str:
    names = sorted(counts, key=lambda name: -counts[name])
    shown = [f"{counts[name]} {name}" for name in names[:limit]]
    return ", ".join([*shown, "..."] if len(names) > limit else shown)


def size_text(nbytes: float | None) -> str:
    if nbytes is None:
        return "size set at run time"
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} B"
