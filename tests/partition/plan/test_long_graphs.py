"""Planning takes work in proportion to the graph, a few frames of the stack, and gives kernels of bounded size."""

import cProfile
import inspect
import sys

import pytest

from onnxruntime_ep_opencl.kernels_cl.codegen.arguments import argument_bytes
from support.helpers import assert_matches_cpu, run_python
from support.long_graphs import LONG_GRAPHS
from support.planning import plan_of

FRAMES = 350


def every_graph(*quick):
    names = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in LONG_GRAPHS]
    return pytest.mark.parametrize("name", names)


def planned(model, feeds, profile):
    """The first plan, and how many calls it took."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + FRAMES)
    try:
        with cProfile.Profile() as profiler:
            plan = plan_of(model, feeds, profile)
    finally:
        sys.setrecursionlimit(limit)
    return plan, sum(entry.callcount for entry in profiler.getstats())


@every_graph("reflect_pads", "newton_steps_on_an_input", "gathers")
def test_planning_grows_linearly(name, device):
    make, count = LONG_GRAPHS[name]
    _, calls = planned(*make(count), device.profile)
    plan, more_calls = planned(*make(3 * count), device.profile)
    assert more_calls < 4.5 * calls
    assert max(len(kernel.source) for kernel in plan.kernels) < 300_000
    assert max(map(argument_bytes, plan.kernels)) <= 1024
    assert len({kernel.source for kernel in plan.kernels}) <= 12


@every_graph("shuffles_of_unknown_size", "newton_steps_on_an_input", "joined_inputs")
def test_the_result_is_right(name):
    make, count = LONG_GRAPHS[name]
    assert_matches_cpu(*make(count), optimize=False, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_a_deep_caller_keeps_its_recursion_limit():
    run_python("""
        import sys
        from support.helpers import assert_matches_cpu
        from support.long_graphs import activations, slices

        def deep(frames, make):
            return deep(frames - 1, make) if frames else assert_matches_cpu(*make(100))

        deep(0, slices)
        sys.setrecursionlimit = None
        deep(650, activations)
        assert sys.getrecursionlimit() == 1000
    """)
