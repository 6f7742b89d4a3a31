"""Running programs as a user would: in a new environment, after the commands that their instructions give."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, input=None, cwd=None, **environment):
    environment = os.environ | {"ORT_OPENCL_ON_ERROR": "raise"} | environment
    finished = subprocess.run(
        command, input=input, cwd=cwd, env=environment, capture_output=True, text=True, timeout=1800
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished


def uv(*arguments):
    return run(sys.executable, "-m", "uv", *arguments)


def fresh_python(folder, wheel, instructions):
    """A Python that has the wheel and what the `pip install` lines name, and nothing else."""
    uv("venv", "--python", sys.executable, folder / "venv")
    python = folder / "venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    for packages in [[wheel], *map(shlex.split, re.findall(r"^pip install (.*)", instructions, re.MULTILINE))]:
        uv("pip", "install", "--python", python, *packages)
    return python


def assert_ran_wholly_on_the_device(summary, name):
    """`summary` is that of `ort-opencl run`."""
    assert re.search(rf"{name}[^:]*: ([\d,]+) of \1 nodes on .*, [1-9][\d,]* launches", summary), summary
