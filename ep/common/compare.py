"""How far one result is from another."""

import math
from typing import Any

import numpy as np


def distance(result: Any, expected: Any) -> float:
    """Relative L2 for floats, whose NaNs and infinities must agree. Anything else is equal or infinitely far."""
    if isinstance(expected, dict):
        same_keys = isinstance(result, dict) and list(result) == list(expected)
        return distance(np.array([*result.values()]), np.array([*expected.values()])) if same_keys else math.inf
    if isinstance(expected, list):
        same_length = isinstance(result, list) and len(result) == len(expected)
        return max(map(distance, result, expected), default=0.0) if same_length else math.inf
    result, expected = np.asarray(result), np.asarray(expected)
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(result, expected) else math.inf
    finite = np.isfinite(expected)
    if not (np.array_equal(result[~finite], expected[~finite], equal_nan=True) and np.isfinite(result[finite]).all()):
        return math.inf
    result, expected = result[finite].astype(np.float64), expected[finite].astype(np.float64)
    scale = np.abs(expected).max(initial=0) or 1.0  # squares of large doubles overflow
    return float(np.linalg.norm(result / scale - expected / scale) / (np.linalg.norm(expected / scale) or 1.0))


def distance_text(value: float) -> str:
    return "in shape, in integers, or in NaNs and infinities" if math.isinf(value) else f"by {value:.1e}"
