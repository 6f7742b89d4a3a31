import numpy as np
import pytest

from support.helpers import assert_matches_cpu, random_array
from support.one_node import Weight, assert_node_matches_cpu, node_model, random_integers


@pytest.fixture(params=["cpu", "gpu", pytest.param("adreno", marks=pytest.mark.slow)], autouse=True)
def _profile(request, use_profile):
    use_profile(request.param)


def test_float64_of_any_size(needs_float64):
    def operands(batch, rows, columns, depth):
        left, right = random_array(batch, rows, depth), random_array(batch, depth, columns, seed=1)
        return {"in0": left.astype(np.float64), "in1": right.astype(np.float64)}

    model, _ = node_model("MatMul", *operands(1, 1, 1, 1).values(), dynamic=True)
    sizes = [(2, 1, 1, 1), (2, 7, 33, 17), (3, 200, 16, 300), (2, 5, 5, 0)]
    assert_matches_cpu(model, [operands(*size) for size in sizes], rtol=0, atol=1e-12)


@pytest.mark.oclgrind
def test_integers_wrap_around():
    assert_node_matches_cpu("MatMul", random_integers(np.int32, 2, 19, 21), Weight(random_integers(np.int32, 21, 35)))
