"""The kernels in which a work-group shares a row. A CPU device's profile never takes these paths."""

import numpy as np
import pytest

from support.helpers import random_array
from support.one_node import Weight, assert_node_matches_cpu
from support.operator_cases import floats, ints

pytestmark = pytest.mark.oclgrind
ROWS = random_array(2, 150)
BOXES = np.concatenate([random_array(1, 150, 2), np.ones((1, 150, 2), np.float32)], axis=2)
PLACES = np.random.default_rng(0).integers(-5, 5, (2, 30))


@pytest.fixture(autouse=True)
def _small_groups(use_profile):
    use_profile("gpu", group_size=64)


def test_floats_are_scanned_in_the_order_of_the_cpu():
    assert_node_matches_cpu("CumSum", ROWS, Weight(np.int64(1)), rtol=0, atol=0)


def test_sorting_keeps_ties_in_order():
    assert_node_matches_cpu("TopK", (ROWS * 3).round(), Weight(ints(37)), outputs=2)


def test_updates_that_meet_are_applied_in_order():
    arguments = {"axis": 1, "reduction": "add", "rtol": 0, "atol": 0}
    assert_node_matches_cpu("ScatterElements", ROWS[:, :5], PLACES, random_array(2, 30), **arguments)


def test_suppression_and_its_count():
    assert_node_matches_cpu("NonMaxSuppression", BOXES, ROWS[None], ints(9), floats(0.2), center_point_box=1)


def test_a_recurrence_in_two_phases():
    weights = [Weight(random_array(2, 102, size) / 5) for size in (4, 34)]
    lengths = np.array([3, 1], np.int32)
    inputs = [random_array(3, 2, 4), *weights, None, lengths]
    assert_node_matches_cpu("GRU", *inputs, outputs=2, hidden_size=34, direction="bidirectional")
