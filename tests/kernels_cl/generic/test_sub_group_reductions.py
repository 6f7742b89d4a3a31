import numpy as np
import pytest

from onnxruntime_ep_opencl.kernels_cl.target.profiles import profile_for
from scripts.vendors.targets import TARGETS
from support.helpers import assert_matches_cpu, assert_same, device_session, parse_model, random_array
from support.planning import plan_of


def rows_model(length):
    return parse_model(
        f"""g (float[N,{length}] x) => (float[N,{length}] y, float[N,1] low, float[N,1] high) {{
            y = Softmax(x)  low = ReduceMin(x, last)  high = ReduceMax(x, last) }}""",
        {"last": np.int64([1])},
    )


@pytest.mark.parametrize("length", [250, "L", *(pytest.param(n, marks=pytest.mark.slow) for n in (20, 384, 9000))])
def test_sub_groups_reduce_rows_as_local_memory_does(use_profile, own_sub_groups, length):
    model, x = rows_model(length), random_array(7, 777 if length == "L" else length)
    odd = x.copy()
    odd[0, 0], odd[1, -1], odd[2], odd[3], odd[4, 9] = np.nan, np.nan, -np.inf, np.inf, np.inf
    use_profile("gpu", sub_groups=own_sub_groups.without("reduce"))
    expected = device_session(model).run(None, {"x": odd})
    profile = use_profile("gpu", sub_groups=own_sub_groups)
    assert length == 20 or any("sub_group_reduce" in k.code for k in plan_of(model, {"x": x}, profile).kernels)
    assert_matches_cpu(model, {"x": x})
    assert_same(device_session(model).run(None, {"x": odd}), expected)


@pytest.mark.parametrize(("target", "barriers"), [("gfx1100", 0), ("gfx90c", 0), ("dg2", 1), ("mali", 2)])
def test_a_row_that_one_sub_group_holds_needs_no_barrier(target, barriers):
    model = parse_model("g (float[8,384] x) => (float[8,1] y) { y = ReduceSum(x, last) }", {"last": np.int64([1])})
    (kernel,) = plan_of(model, {"x": random_array(8, 384)}, profile_for(TARGETS[target].info)).kernels
    assert kernel.code.count("barrier(") == barriers
