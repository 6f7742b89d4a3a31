"""Tables of single nodes, each compared with the CPU provider."""

import numpy as np
import pytest

from support.one_node import assert_node_matches_cpu


def ints(*numbers):
    return np.array(numbers, np.int64)


def floats(*numbers):
    return np.array(numbers, np.float32)


def case(operator, *inputs, quick=False, **arguments):
    """Each case builds kernels, so only a few are in the quick tests."""
    described = [f"{name}={value}" for name, value in arguments.items() if not isinstance(value, np.ndarray)]
    name = "-".join([operator, *described]).replace(" ", "")
    return pytest.param(operator, inputs, arguments, id=name, marks=[] if quick else [pytest.mark.slow])


def comparing_with_cpu(*cases):
    """A test function for a table of cases."""

    @pytest.mark.parametrize(("operator", "inputs", "arguments"), cases)
    def test(operator, inputs, arguments):
        assert_node_matches_cpu(operator, *inputs, **arguments)

    return test
