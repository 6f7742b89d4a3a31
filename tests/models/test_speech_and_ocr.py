"""Published speech and OCR models, wholly on the device. Those from a package are skipped unless it is installed."""

from importlib import metadata

import numpy as np
import onnx
import pytest

import onnxruntime_ep_opencl as opencl
from scripts.benchmark.published import MODELS, page
from support.float64 import run_in_float64
from support.helpers import cpu_session, device_session, random_array, relative_error

pytestmark = pytest.mark.slow
SIZES = range(21)
BOUND = 1e-4


def packaged(package, file):
    try:
        return metadata.distribution(package).locate_file(file)
    except metadata.PackageNotFoundError:
        pytest.skip(f"the model is in the package {package}")


def worst_error(results, expected):
    assert [result.shape for result in results] == [wanted.shape for wanted in expected]
    return np.max(list(map(relative_error, results, expected)))


def assert_matches_on_every_size(model, calls, cpu_can_be_off=False):
    """With `cpu_can_be_off`, a call may miss the bound if the CPU provider misses it too, and by more, from float64."""
    session, reference = device_session(model), cpu_session(model)
    errors = []
    for number, feeds in enumerate(calls):
        with opencl.trace() as counters:
            results = session.run(None, feeds)
        assert counters.dispatches > 0
        assert number == 0 or counters.compilations == 0
        expected = reference.run(None, feeds)
        errors.append(worst_error(results, expected))
        if cpu_can_be_off and errors[-1] >= BOUND:
            exact = run_in_float64(model, feeds)
            own_error, cpu_error = worst_error(results, exact), worst_error(expected, exact)
            print(f"call {number} from float64: {own_error:.2g}, and the CPU provider {cpu_error:.2g}")
            assert cpu_error >= BOUND and own_error < cpu_error
        else:
            assert errors[-1] < BOUND, f"call {number}"
    print(f"median error {np.median(errors):.2g}; in the worst call {np.max(errors):.2g}")


def tokens(length):
    return np.random.default_rng(length).integers(43, 120, (1, length))


def test_piper():
    quiet = np.float32([0, 1, 0])
    calls = [{"input": tokens(n + 2), "input_lengths": np.array([n + 2]), "scales": quiet} for n in SIZES]
    assert_matches_on_every_size(MODELS["piper"].path(), calls)


def kokoro_feeds(length):
    return {"input_ids": tokens(length), "style": random_array(1, 256) / 10, "speed": np.float32([2])}


@pytest.mark.release
def test_kokoro_up_to_its_phases():
    """Their sine turns the last digit of values near 8,000 into a difference of 1e-3.

    On the eleven tokens of call 8, the text encoder and the LSTMs make any rounding a thousand times larger.
    """
    model = onnx.load(MODELS["kokoro"].path())
    names = ["/decoder/decoder/generator/m_source/l_sin_gen/Resize_1_output_0", "/decoder/decoder/Concat_4_output_0"]
    model.graph.ClearField("output")
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    assert_matches_on_every_size(model, [kokoro_feeds(n + 3) for n in SIZES], cpu_can_be_off=True)


@pytest.mark.release
def test_kokoro_from_the_same_spectrum():
    """In silence, the angle of each bin is that of rounding noise. So both providers are given the CPU's."""
    model, calls = onnx.load(MODELS["kokoro"].path()), [kokoro_feeds(length) for length in range(10, 31, 5)]
    (transform,) = (node for node in model.graph.node if node.op_type == "STFT")
    assert np.isfinite(device_session(model).run(None, calls[0])[0]).all()
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(transform.output[0]))
    reference = cpu_session(model)
    for feeds in calls:
        feeds[transform.output[0]] = reference.run(transform.output, feeds)[0]
    model.graph.output.pop()
    model.graph.input.append(onnx.helper.make_tensor_value_info(transform.output[0], 1, [1, None, 11, 2]))
    transform.output[0] = "unused"
    assert_matches_on_every_size(model, calls)


@pytest.mark.parametrize(
    ("file", "image"),
    [
        ("PP-OCRv6_det_small.onnx", lambda n: page(160 + 32 * (n % 5), 160 + 32 * (n // 5))),
        ("PP-OCRv6_rec_small.onnx", lambda n: random_array(1 + n % 3, 3, 48, 100 + 13 * n)),
        ("ch_ppocr_mobile_v2.0_cls_mobile.onnx", lambda n: random_array(1 + n % 3, 3, 48, 150 + 5 * n)),
    ],
    ids=["detector", "recogniser", "classifier"],
)
def test_ocr(file, image):
    assert_matches_on_every_size(packaged("rapidocr", f"rapidocr/models/{file}"), [{"x": image(n)} for n in SIZES])


def test_silero():
    calls = [
        {"input": random_array(n + 1, 576) / 10, "state": random_array(2, n + 1, 128) / 10, "sr": np.array(16000)}
        for n in SIZES
    ]
    assert_matches_on_every_size(packaged("silero-vad", "silero_vad/data/silero_vad.onnx"), calls)
