"""Layers that differ only in sizes or offsets are built once."""

import numpy as np
import pytest
from onnx.helper import make_node

from onnxruntime_ep_opencl.kernels_cl.codegen.sharing import _reciprocal
from support.helpers import assert_matches_cpu, build_model, random_array
from support.operator_cases import ints
from support.planning import plan_of

WIDTHS = (80, 112, 144, 208, 240)


def sources(model, feeds, profile):
    assert_matches_cpu(model, feeds, optimize=False)
    return len({kernel.source for kernel in plan_of(model, feeds, profile).kernels})


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_maps_of_five_widths_are_one_kernel(profile, use_profile):
    nodes = [make_node("Sum", [f"x{n}", f"bias{n}", f"column{n}", f"other{n}"], [f"y{n}"]) for n in WIDTHS]
    feeds = {f"x{n}": random_array(7, n) for n in WIDTHS} | {f"column{n}": random_array(7, 1, seed=n) for n in WIDTHS}
    weights = {f"{name}{n}": random_array(n, seed=len(name)) for n in WIDTHS for name in ("bias", "other")}
    assert sources(build_model(nodes, feeds, weights=weights), feeds, use_profile(profile)) == 1


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_reductions_over_any_number_of_rows_are_one_kernel(profile, use_profile):
    feeds = {f"x{n}": random_array(n, 96) for n in WIDTHS}
    model = build_model([make_node("Softmax", [f"x{n}"], [f"y{n}"]) for n in WIDTHS], feeds)
    assert sources(model, feeds, use_profile(profile)) == 1


def test_products_that_read_at_other_offsets_are_one_kernel(device):
    nodes, weights = [], {"w": random_array(32, 24), "axis": ints(1)}
    for n in range(1, 6):
        weights |= {f"start{n}": ints(32 * n), f"end{n}": ints(32 * n + 32)}
        nodes.append(make_node("Slice", ["x", f"start{n}", f"end{n}", "axis"], [f"part{n}"]))
        nodes.append(make_node("MatMul", [f"part{n}", "w"], [f"y{n}"]))
    feeds = {"x": random_array(9, 192)}
    assert sources(build_model(nodes, feeds, weights=weights), feeds, device.profile) == 1


@pytest.mark.parametrize("divisor", [3, 7, 641, 65_537, 2**30 + 1, 2**31 - 1])
def test_a_reciprocal_divides_every_index_exactly(divisor):
    factor, shift = _reciprocal(divisor)
    multiples = np.random.default_rng(0).integers(1, 2**31 // divisor + 1, 1000).astype(object) * divisor
    x = np.concatenate([multiples, multiples - 1, [0, 2**31 - 1]])
    assert factor < 2**32
    assert (2 * x * factor >> 32 >> shift == x // divisor).all()
