"""Long transforms are compared with NumPy's in float64, because the CPU provider's are less exact."""

import numpy as np
import pytest

import onnxruntime_ep_opencl as opencl
from support.helpers import device_session, random_array, relative_error
from support.one_node import Weight, assert_node_matches_cpu, node_model


def as_complex(x):
    return x.astype(np.float64) @ np.array([1, 1j])[: x.shape[-1]]


def assert_close(result, expected, tolerance=2e-6):
    expected = np.stack([expected.real, expected.imag], axis=-1)[..., : 1 + np.iscomplexobj(expected)]
    assert result.shape == expected.shape
    assert relative_error(result, expected) < tolerance


@pytest.mark.parametrize(
    "length", [2048, *(pytest.param(n, marks=pytest.mark.slow) for n in (1031, 2 * 1009, 3 * 1031, 44100))]
)
def test_a_long_transform(length):
    x = random_array(2, length, 2)
    model, feeds = node_model("DFT", x)
    assert_close(device_session(model).run(None, feeds)[0], np.fft.fft(as_complex(x)), 4e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-13)])
def test_one_sided_transforms_down_columns_that_are_filled_up(dtype, tolerance):
    x = random_array(1, 700, 3, 1, dtype=dtype)
    model, feeds = node_model("DFT", x, Weight(np.array(1500)), axis=1, onesided=1, version=17)
    (spectrum,) = device_session(model).run(None, feeds)
    assert_close(spectrum, np.fft.rfft(as_complex(x).real, 1500, axis=1), tolerance)
    model, feeds = node_model("DFT", spectrum, axis=1, onesided=1, inverse=1, version=17)
    assert_close(device_session(model).run(None, feeds)[0], np.fft.irfft(as_complex(spectrum), axis=1), tolerance)


@pytest.mark.slow
def test_lengths_that_change_share_a_plan_for_each_power_of_two():
    session = device_session(node_model("DFT", random_array(1, 1, 1), dynamic=True)[0])
    for length, is_planned in [(300, False), (512, True), (257, True), (513, False), (256, False), (7, True)]:
        x = random_array(2, length, 1)
        with opencl.trace() as counters:
            assert_close(session.run(None, {"in0": x})[0], np.fft.fft(as_complex(x)), 4e-6)
        assert counters.compilations == 0 or not is_planned


@pytest.mark.slow
def test_long_frames():
    inputs = random_array(1, 9000, 1), Weight(np.array(700)), Weight(random_array(2048))
    assert_node_matches_cpu("STFT", *inputs, atol=2e-3)
