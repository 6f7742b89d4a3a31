from dataclasses import replace

import numpy as np
import pytest

from onnxruntime_ep_opencl.partition.ops import recurrent
from support.helpers import assert_matches_cpu, random_array
from support.one_node import Weight, node_model


@pytest.mark.parametrize(
    ("operator", "gates", "outputs"),
    [pytest.param("LSTM", 4, 3, marks=pytest.mark.oclgrind), pytest.param("GRU", 3, 2, marks=pytest.mark.slow)],
)
def test_a_large_layer_takes_a_launch_for_each_step(operator, gates, outputs, device, use_profile, monkeypatch):
    use_profile("mali", info=replace(device.profile.info, compute_units=16))
    monkeypatch.setattr(recurrent, "_WEIGHTS_WORTH_A_LAUNCH", 1)
    units = 11
    weights = [Weight(random_array(2, *shape) / 3) for shape in [(gates * units, 5), (gates * units, units)]]

    def feeds(steps):
        return {
            "in0": random_array(steps, 2, 5),
            "in4": np.int32([steps, steps // 2]),
            "in5": random_array(2, 2, units),
        }

    x, lengths, hidden = feeds(1).values()
    inputs = x, *weights, Weight(random_array(2, 2 * gates * units)), lengths, hidden
    attributes = {"direction": "bidirectional", "hidden_size": units}
    model, _ = node_model(operator, *inputs, outputs=outputs, dynamic=True, **attributes)
    for value, axis in zip(model.graph.input, (1, 0, 1), strict=True):
        value.type.tensor_type.shape.dim[axis].dim_value = 2
    assert assert_matches_cpu(model, [feeds(steps) for steps in (1, 6, 65)]).dispatches > 65
