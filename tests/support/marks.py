"""For tests of what some systems do not have, and for cases that not every run can afford."""

import os

import pytest

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
changes_a_mapped_file = pytest.mark.skipif(os.name == "nt", reason="a mapped file cannot be changed")

SLOW = [pytest.mark.slow]
RELEASE = [pytest.mark.release]


def seeds(quick, in_ci, total):
    """The first few run in the quick tests, more in CI, and the rest before a release."""
    return [pytest.param(n, marks=RELEASE if n >= in_ci else SLOW if n >= quick else []) for n in range(total)]
