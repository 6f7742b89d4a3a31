"""Lets the command watch the live provider. Append a function to a list, and remove it when done."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnx_ir as ir

on_carved: list[Callable[[ir.Model, list[list[ir.Node]], dict[ir.Node, str]], None]] = []
"""Gets the main graph's model, its groups, and why each other node stays on the CPU.

The model's weights are ONNX Runtime's memory: they must not be read after the call."""

on_run: list[Callable[[Any, Sequence[Any]], None]] = []
"""Gets a subgraph's executor and its inputs before each run. The inputs must be copied to be kept."""

on_build: list[Callable[[int, int], None]] = []
"""Gets how many of a plan's programs are ready, and of how many; at the end, two zeros. Any thread may call it."""

launch_times: ContextVar[list[Any] | None] = ContextVar("launch_times", default=None)
"""While it holds a list, this thread's runs time each launch, and append a LaunchTime for it."""
