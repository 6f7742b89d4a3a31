"""Fusion and index simplification against the CPU provider. RANDOM_GRAPHS=100 tries more seeds of each kind."""

import os

import numpy as np
import pytest

import onnxruntime_ep_opencl as opencl
from support.helpers import assert_same, device_session
from support.marks import seeds
from support.random_graphs import KINDS, RandomGraph, plain_cpu_session


@pytest.mark.parametrize("seed", seeds(1, 3, int(os.environ.get("RANDOM_GRAPHS", "10"))))
@pytest.mark.parametrize("operands", ["constant", "fed"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_random_graph_matches_the_cpu(kind, operands, seed):
    graph = RandomGraph(seed, kind)
    if operands == "fed":
        graph.feed_the_constants()
    model = graph.model()
    values = {value.name: value for value in graph.values}
    names = [output.name for output in model.graph.output]
    session, reference = device_session(model, optimize=False), plain_cpu_session(model)
    rounded = [array for value in graph.values if not value.exact for array in value.arrays]
    largest = max((np.abs(array[np.isfinite(array)]).max(initial=1) for array in rounded), default=1)
    slack = 1e-7 if kind == "contrasts" else 1e-4 * largest  # there, no rounded value goes into a sum
    for feeds in graph.feeds:
        with opencl.trace() as counters:
            results = session.run(None, feeds)
        for name, result, expected in zip(names, results, reference.run(None, feeds), strict=True):
            assert_same([result], [expected], 1e-5, 0 if values[name].exact else slack, [name])
        assert counters.dispatches > 0 or not any(result.size for result in results)
