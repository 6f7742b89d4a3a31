"""An infinity or NaN reaches the outputs that it does on the CPU provider, and no others."""

import numpy as np
import pytest

from support.helpers import assert_matches_cpu, random_array
from support.one_node import Weight, assert_node_matches_cpu, node_model
from support.operator_cases import case, floats, ints

IMAGE = random_array(1, 2, 7, 8)


def weights(*shape):
    return Weight(random_array(*shape))


@pytest.mark.parametrize(
    ("operator", "inputs", "arguments"),
    [
        case("ConvTranspose", IMAGE, weights(2, 3, 3, 3), dilations=[8, 8], quick=True),
        case("ConvTranspose", IMAGE, weights(2, 3, 3, 3), strides=[2, 2], output_padding=[1, 1], quick=True),
        case("ConvTranspose", IMAGE, weights(2, 3, 3, 2), strides=[4, 3], dilations=[6, 2], pads=[1, 0, 2, 1]),
        case("ConvTranspose", IMAGE, weights(2, 2, 3, 3), strides=[2, 5], dilations=[3, 1], group=2),
        case("ConvTranspose", IMAGE, random_array(2, 3, 4, 4), strides=[2, 2]),
        case(
            "Col2Im", random_array(1, 12, 6), Weight(ints(6, 9)), Weight(ints(2, 3)), strides=[2, 3], dilations=[1, 2]
        ),
        case("Conv", IMAGE, weights(3, 2, 3, 3), pads=[1] * 4, dilations=[2, 2]),
        case("AveragePool", IMAGE, kernel_shape=[3, 3], pads=[1] * 4),
        case("Resize", IMAGE, None, Weight(floats(1, 1, 2, 2)), mode="linear", quick=True),
        case("Resize", IMAGE, None, Weight(floats(1, 1, 0.5, 0.6)), mode="linear", antialias=1),
        *(case("GridSample", IMAGE, random_array(1, 5, 6, 2), padding_mode=mode) for mode in ("zeros", "border")),
        case("Clip", IMAGE, np.float32(-1), np.float32(1)),
    ],
)
def test_one_bad_element_in_each_input(operator, inputs, arguments):
    model, feeds = node_model(operator, *inputs, **arguments)
    runs = []
    for name, array in feeds.items():
        for place in (0, array.size // 3, array.size - 1):
            for value in (np.nan, np.inf):
                runs.append({**feeds, name: np.array(array)})
                runs[-1][name].flat[place] = value
    assert_matches_cpu(model, runs)


def test_a_bad_weight_of_a_transposed_convolution_does_not_meet_the_padding():
    stored = random_array(2, 3, 4, 4)
    stored[0, 0, 0, 0] = np.nan
    assert_node_matches_cpu("ConvTranspose", IMAGE, Weight(stored), strides=[2, 2])
