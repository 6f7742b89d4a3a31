"""`ort-opencl convert` and `ort-opencl restore`."""

from pathlib import Path
from typing import Any

from onnxruntime_ep_opencl.api.conversion import convert, restore
from onnxruntime_ep_opencl.cli.output import counted, say
from onnxruntime_ep_opencl.cli.progress import showing_builds
from onnxruntime_ep_opencl.common.messages import printable


def convert_files(source: Path, target: Path, **options: Any) -> None:
    with showing_builds() as bar:
        task = bar.add_task("Reading", total=None)
        bar.start()

        def advance(done: int, total: int, current: Path) -> None:
            bar.update(task, completed=done, total=total, description=printable(current.name))

        results = convert(source, target, progress=advance, **options)
    for result in results:
        placement = f"{counted(result.device_nodes, 'node')} in {counted(result.subgraphs, 'custom op')}"
        rounding = f"; {counted(result.rounded_weights, 'weight')} stored as float16" if result.rounded_weights else ""
        say(f"Wrote {result.target}: {placement}, {result.cpu_nodes} left on the CPU{rounding}.")


def restore_file(source: Path, target: Path, force: bool) -> None:
    result = restore(source, target, force=force)
    say(f"Wrote {target}: {counted(result.subgraphs, 'custom op')} turned back into ONNX nodes.")
    if result.rounded_weights:
        say(f"The conversion rounded {counted(result.rounded_weights, 'weight')} to float16; that cannot be undone.")
