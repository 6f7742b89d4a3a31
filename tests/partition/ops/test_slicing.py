import itertools

import numpy as np
import pytest
from onnx.helper import make_node

from support.helpers import assert_matches_cpu, build_model, random_array
from support.one_node import node_model
from support.operator_cases import ints


@pytest.mark.parametrize("step", [-1, 2])
def test_extreme_ends_that_arrive_as_inputs(step):
    model, feeds = node_model("Slice", random_array(6), ints(3), ints(0), ints(0), ints(step))
    places = [3, -2, 2**31 - 1, 2**31, -(2**31), 2**63 - 2, 2**63 - 1, -(2**63)]
    pairs = itertools.product(places, places)
    assert_matches_cpu(model, [{**feeds, "in1": ints(start), "in2": ints(end)} for start, end in pairs])


@pytest.mark.parametrize("lengths", [[3] * 500, list(range(60))], ids=["equal", "unequal"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_many_parts_of_a_split_share_their_kernels(lengths, dynamic, tmp_path):
    x = random_array(2, sum(lengths), 5)
    model, feeds = node_model("Split", x, split=lengths, axis=1, outputs=len(lengths), version=11, dynamic=dynamic)
    assert assert_matches_cpu(model, feeds, cache_dir=str(tmp_path)).compilations < 12


def test_many_rows_gathered_one_by_one_share_their_kernels(tmp_path):
    feeds, places = {"x": random_array(100, 7)}, {f"place{n}": np.int64(n) for n in range(100)}
    nodes = [make_node("Gather", ["x", name], [f"at_{name}"]) for name in places]
    model = build_model(nodes, feeds, weights=places)
    assert assert_matches_cpu(model, feeds, optimize=False, cache_dir=str(tmp_path)).compilations < 4
