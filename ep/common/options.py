"""The provider options: their values, their defaults, and the environment variables behind them."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

import platformdirs

Precision = Literal["fp32", "tf32", "fp16"]
PRECISIONS = get_args(Precision)
MAX_COMPILE_WORKERS = 256
_DEFAULT_WORKERS_CAP = 16  # a plan seldom has enough kernels to repay starting more processes


class OptionError(ValueError):
    """A provider option is unknown or has a wrong value."""


def _default_workers() -> int:
    return min(os.cpu_count() or 1, _DEFAULT_WORKERS_CAP)


def _default_cache_dir() -> Path:
    return platformdirs.user_cache_path("onnxruntime-ep-opencl", appauthor=False)


@dataclass(frozen=True)
class Options:
    device: str | None = None
    """An index, `gpu`, `cpu` or part of a name; None for the best device."""
    precision: Precision = "fp32"
    on_error: Literal["fallback", "raise"] = "fallback"
    cpu_nodes: frozenset[str] = frozenset()
    """Node names and operator types to leave on the CPU provider."""
    compile_workers: int = field(default_factory=_default_workers)
    cache_dir: Path = field(default_factory=_default_cache_dir)
    background_builds: bool = False
    """Whether the CPU provider answers runs that would have to wait for a build."""

    @classmethod
    def resolve(cls, given: Mapping[str, Any] | None = None) -> Options:
        """Each option from `given`, else from `ORT_OPENCL_<NAME>`, else its default. None counts as not given."""
        given = given or {}
        for name in given:
            if name not in OPTION_NAMES:
                raise OptionError(f"unknown OpenCL provider option {name!r}; the options are {', '.join(OPTION_NAMES)}")
        values = {}
        for name, parse in _PARSERS.items():
            variable = _variable_for(name)
            if given.get(name) is not None:
                source, text = f"the option {name}", as_text(given[name])
            else:
                source, text = f"the environment variable {variable}", os.environ.get(variable, "")
            try:
                if text.strip():
                    values[name] = parse(text.strip())
            except ValueError as error:
                raise OptionError(f"{source} is {text!r}, but must be {error}") from None
        return cls(**values)


def _variable_for(name: str) -> str:
    return f"ORT_OPENCL_{name.upper()}"


def is_given(name: str, given: Mapping[str, Any]) -> bool:
    """Whether an option was chosen, by the caller or in the environment, and is not just the default."""
    return bool(given.get(name) or os.environ.get(_variable_for(name)))


def as_text(value: object) -> str:
    """An option's value as ONNX Runtime carries it: a string."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return str([str(item) for item in value])
    return str(value)


def _one_of(text: str, choices: tuple[str, ...]) -> str:
    if text.lower() not in choices:
        raise ValueError(f"one of {', '.join(choices)}")
    return text.lower()


def _name_set(text: str) -> frozenset[str]:
    """Names with commas between them, or a list as Python prints it, which is how ONNX Runtime passes one on."""
    if text.startswith(("['", '["', "('", '("')) or text == "[]":
        try:
            return frozenset(str(item) for item in ast.literal_eval(text))
        except (SyntaxError, ValueError):
            raise ValueError("a list of names, or names with commas between them") from None
    return frozenset(item.strip() for item in text.split(",") if item.strip())


def _worker_count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MAX_COMPILE_WORKERS):
        raise ValueError(f"a whole number from 1 to {MAX_COMPILE_WORKERS}")
    return int(text)


_PARSERS: dict[str, Any] = {
    "device": str,
    "precision": lambda text: _one_of(text, PRECISIONS),
    "on_error": lambda text: _one_of(text, ("fallback", "raise")),
    "cpu_nodes": _name_set,
    "compile_workers": _worker_count,
    "cache_dir": lambda text: Path(text).expanduser(),
    "background_builds": lambda text: _one_of(text, ("true", "false", "1", "0")) in ("true", "1"),
}
OPTION_NAMES = tuple(option.name for option in fields(Options))
