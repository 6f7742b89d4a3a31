"""Progress bars, on a terminal only."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from onnxruntime_ep_opencl.cli.output import console
from onnxruntime_ep_opencl.common import observers
from onnxruntime_ep_opencl.common.watching import watching


@contextmanager
def showing_builds() -> Iterator[Progress]:
    """Shows a bar while programs are built. A task that is added to the result is shown for as long as it is there."""
    terminal, lock = console(stderr=True), threading.Lock()
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=terminal, transient=True, disable=not terminal.is_terminal, redirect_stdout=False)
    builds = bar.add_task("Building kernels", visible=False)

    def show(done: int, total: int) -> None:
        with lock:
            if done:
                return bar.update(builds, completed=done)
            bar.reset(builds, total=total, visible=bool(total))
            if total:
                bar.start()
            elif len(bar.tasks) == 1:
                bar.stop()

    if not terminal.is_terminal:
        yield bar
        return
    try:
        with watching(observers.on_build, show):
            yield bar
    finally:
        bar.stop()
