"""For tests of what some systems do not have."""

import os

import pytest

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
changes_a_mapped_file = pytest.mark.skipif(os.name == "nt", reason="a mapped file cannot be changed")
