import numpy as np
import pytest

import onnxruntime_ep_opencl as opencl
from support.helpers import device_session, parse_model
from support.one_node import node_model

ZEROS = {"x": np.zeros(100_000, np.float32)}


def noise_model(seed=""):
    return parse_model(f"""g (float[N] x) => (float[N] a, float[N] b, float[N] nothing) {{
        a = RandomNormalLike<mean=1.0, scale=2.0{seed}>(x)  b = RandomUniformLike<low=-1.0, high=3.0{seed}>(x)
        copy = Add(a, x)  nothing = Sub(copy, a) }}""")


def test_noise_has_its_distribution_and_is_drawn_once_in_each_run():
    session = device_session(noise_model())
    normal, uniform, nothing = session.run(None, ZEROS)
    assert (normal.mean(), normal.std()) == pytest.approx((1, 2), abs=0.05)
    assert np.mean(np.abs(normal - 1) < 2) == pytest.approx(0.6827, abs=0.01)
    assert np.histogram(uniform, 8, (-1, 3))[0] == pytest.approx([12_500] * 8, rel=0.07)
    assert not nothing.any()
    with opencl.trace() as counters:
        again = session.run(None, ZEROS)[0]
        elsewhere = device_session(noise_model()).run(None, ZEROS)[0]
    assert counters.compilations == 0
    correlations = np.corrcoef([normal, np.roll(normal, 1), uniform, again, elsewhere]) - np.eye(5)
    assert np.abs(correlations).max() < 0.03


def test_a_seed_repeats_the_runs_of_a_session():
    sessions = [device_session(noise_model(", seed=5.0")) for _ in range(2)]
    first, second = ([session.run(None, ZEROS)[0] for _ in range(2)] for session in sessions)
    np.testing.assert_array_equal(first, second)
    assert not np.array_equal(*first)


@pytest.mark.slow
def test_multinomial_follows_its_chances():
    with np.errstate(divide="ignore"):
        model, feeds = node_model("Multinomial", np.log(np.float32([[0.1, 0, 0.6, 0.3]])), sample_size=50_000)
    (samples,) = device_session(model).run(None, feeds)
    assert np.bincount(samples[0]) / samples.size == pytest.approx([0.1, 0, 0.6, 0.3], rel=0.1)


@pytest.mark.slow
def test_dropout_in_training_scales_what_it_keeps():
    model, feeds = node_model("Dropout", np.ones(50_000, np.float32), np.float32(0.75), np.True_, outputs=2)
    result, kept = device_session(model).run(None, feeds)
    assert kept.mean() == pytest.approx(0.25, abs=0.02)
    np.testing.assert_array_equal(result, 4 * kept)
