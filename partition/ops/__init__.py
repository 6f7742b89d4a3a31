"""One lowering for each ONNX operator, by family. Families are imported in turn, until one has the operator."""

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module

from onnxruntime_ep_opencl.partition.oplib.registry import OPERATORS, Operator

_LIKELIEST_FIRST = (
    "arithmetic",
    "shapes",
    "activations",
    "matrix",
    "convolution",
    "reductions",
    "normalisation",
    "slicing",
    "unary",
    "generators",
    "pooling",
    "padding",
    "resizing",
    "transposed_convolution",
    "transformer",
    "fused",
    "quantise",
    "integer_products",
)


def find_operator(domain: str, op_type: str) -> Operator | None:
    for family in _families():
        if operator := _operators_of(family).get((domain, op_type)):
            return operator
    return OPERATORS.get((domain, op_type))  # registered outside this package


@cache
def _families() -> list[str]:
    return [*dict.fromkeys([*_LIKELIEST_FIRST, *(module.name for module in pkgutil.iter_modules(__path__))])]


@cache
def _operators_of(family: str) -> Mapping[tuple[str, str], Operator]:
    """Without those of other families, which another thread may be half way through importing."""
    module = import_module(f"{__name__}.{family}").__name__
    return {key: operator for key, operator in OPERATORS.copy().items() if operator.lower.__module__ == module}
