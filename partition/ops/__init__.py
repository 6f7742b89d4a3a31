"""One lowering for each ONNX operator, by family. The families that few models need are imported on demand."""

import pkgutil
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import import_module

from onnxruntime_ep_opencl.partition.oplib.registry import OPERATORS, Operator

type _Table = Mapping[tuple[str, str], Operator]
_USUAL_FAMILIES = (
    "activations",
    "arithmetic",
    "convolution",
    "generators",
    "matrix",
    "normalisation",
    "padding",
    "pooling",
    "reductions",
    "resizing",
    "shapes",
    "slicing",
    "unary",
)


def find_operator(domain: str, op_type: str) -> Operator | None:
    return _usual_operators().get((domain, op_type)) or _all_operators().get((domain, op_type))


@cache
def _usual_operators() -> _Table:
    return _operators_of(_USUAL_FAMILIES)


@cache
def _all_operators() -> _Table:
    _operators_of(module.name for module in pkgutil.iter_modules(__path__))
    return OPERATORS


def _operators_of(families: Iterable[str]) -> _Table:
    """Without those of other families, which another thread may be half way through importing."""
    modules = {import_module(f"{__name__}.{family}").__name__ for family in families}
    return {key: operator for key, operator in OPERATORS.copy().items() if operator.lower.__module__ in modules}
