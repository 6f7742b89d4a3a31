"""`ort-opencl run`."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxruntime_ep_opencl.api.adoption_settings import LOG_VARIABLE, environment_for
from onnxruntime_ep_opencl.cli.errors import CommandError
from onnxruntime_ep_opencl.cli.output import counted, say
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.device.devices import open_device


def run_program(program: list[str], is_module: bool, small_models: bool, options: Mapping[str, str | None]) -> int:
    command = [sys.executable, "-m", *program] if is_module else _command_for(program)
    environment = os.environ | environment_for(small_models, options)
    resolved = Options.resolve(options)
    device = open_device(resolved.device, resolved.cache_dir)
    device.close()
    with tempfile.TemporaryDirectory(prefix="ort-opencl-", ignore_cleanup_errors=True) as folder:
        status = _wait(subprocess.Popen(command, env=environment | {LOG_VARIABLE: folder}))
        lines = [line for log in sorted(Path(folder).iterdir()) for line in log.read_text("utf-8").splitlines()]
    _summarise([json.loads(line) for line in lines if line.endswith("}")], device.info.name)
    return status if status >= 0 else 128 - status


def _command_for(program: list[str]) -> list[str]:
    """A Python script, or else a command of this environment or on the PATH. A folder may share a command's name."""
    path = Path(program[0])
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if (path.is_file() and path.suffix.lower() != ".exe") or (path / "__main__.py").exists():
        return [sys.executable, "--", *program]
    if found := shutil.which(program[0], path=folders):
        return [found, *program[1:]]
    raise CommandError(f"there is no script or command {program[0]!r}; for a module, put -m before its name")


def _wait(process: subprocess.Popen) -> int:
    """The terminal sends Ctrl-C to the program too, and what happens then is the program's choice."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    return process.wait()


def _summarise(records: list[dict[str, Any]], device_name: str) -> None:
    by_model = defaultdict(list)
    for record in records:
        by_model[record["model"]].append(record)
    if not by_model:
        say("ort-opencl: the program made no ONNX Runtime session that could be moved.", stderr=True)
    for model, entries in by_model.items():
        processes = len({entry["process"] for entry in entries})
        suffix = f" ({counted(processes, 'process')})" if processes > 1 else ""
        say(f"ort-opencl: {model}: {_outcome(entries, device_name)}{suffix}", stderr=True)


def _outcome(entries: list[dict[str, Any]], device_name: str) -> str:
    facts = {key: value for entry in entries for key, value in entry.items()}
    if "device_nodes" not in facts:
        return f"on the CPU: {facts.get('on_cpu', 'no node was offered to the device')}"
    text = (
        f"{facts['device_nodes']:,} of {counted(facts['device_nodes'] + facts['cpu_nodes'], 'node')} on {device_name}"
    )
    if "on_cpu" in facts:
        text += ", after a start on the CPU"
    if any(entry.get("fallbacks") for entry in entries):
        return f"{text}, but it FAILED there and fell back to the CPU"
    return f"{text}, {counted(facts['launches'], 'launch')} in the first run" if "launches" in facts else text
