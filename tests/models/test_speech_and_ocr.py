"""Published speech and OCR models, wholly on the device. Those from a package are skipped unless it is installed."""

from importlib import metadata

import numpy as np
import onnx
import pytest

import onnxruntime_ep_opencl as opencl
from helpers import cpu_session, device_session, random_array, relative_error
from scripts.benchmark.published import MODELS, page

pytestmark = pytest.mark.slow
SIZES = range(21)


def packaged(package, file):
    try:
        return metadata.distribution(package).locate_file(file)
    except metadata.PackageNotFoundError:
        pytest.skip(f"the model is in the package {package}")


def assert_matches_on_every_size(model, calls, each_call=True):
    """Speech meets the bound only over all calls: on some sentences the CPU provider is nearly 1e-4 from float64."""
    session, reference = device_session(model), cpu_session(model)
    pairs = []
    for number, feeds in enumerate(calls):
        with opencl.trace() as counters:
            results = session.run(None, feeds)
        assert counters.dispatches > 0
        assert number == 0 or counters.compilations == 0
        pairs.append(list(zip(results, reference.run(None, feeds), strict=True)))
    for output in zip(*pairs, strict=True):
        assert all(result.shape == expected.shape for result, expected in output)
        error = relative_error(*(np.concatenate(side, axis=None) for side in zip(*output, strict=True)))
        worst = max(relative_error(*pair) for pair in output)
        print(f"error {error:.2g}; in the worst call {worst:.2g}")
        assert (worst if each_call else error) < 1e-4


def tokens(length):
    return np.random.default_rng(length).integers(43, 120, (1, length))


def test_piper():
    quiet = np.float32([0, 1, 0])
    calls = [{"input": tokens(n + 2), "input_lengths": np.array([n + 2]), "scales": quiet} for n in SIZES]
    assert_matches_on_every_size(MODELS["piper"].path(), calls, each_call=False)


def kokoro_feeds(length):
    return {"input_ids": tokens(length), "style": random_array(1, 256) / 10, "speed": np.float32([2])}


def test_kokoro_up_to_its_phases():
    """Their sine turns the last digit of values near 8,000 into a difference of 1e-3."""
    model = onnx.load(MODELS["kokoro"].path())
    names = ["/decoder/decoder/generator/m_source/l_sin_gen/Resize_1_output_0", "/decoder/decoder/Concat_4_output_0"]
    model.graph.ClearField("output")
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    assert_matches_on_every_size(model, [kokoro_feeds(n + 3) for n in SIZES], each_call=False)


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
    assert_matches_on_every_size(model, calls, each_call=False)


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
