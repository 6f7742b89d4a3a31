"""Quantised and half-precision forms of whole models, measured against their float32 originals."""

import itertools

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

import onnxruntime_ep_opencl as opencl
from scripts.benchmark.published import MODELS
from scripts.benchmark.quantised import FORMATS, quantise
from scripts.benchmark.serving_models import resnet50
from support.helpers import cpu_session, device_session, relative_error
from support.marks import RELEASE

MINILM, KOKORO = MODELS["minilm_published"], MODELS["kokoro"]


def spectrum(waveform):
    frames = np.lib.stride_tricks.sliding_window_view(waveform.ravel(), 1024)[::256]
    return np.abs(np.fft.rfft(frames * np.hanning(1024)))


def device_outputs(model, calls, **options):
    session = device_session(model, **options)
    with opencl.trace() as counters:
        outputs = [session.run(None, feeds)[0] for feeds in calls]
    assert counters.dispatches > 0
    return outputs


def cpu_outputs(model, calls):
    session = cpu_session(model)
    return [session.run(None, feeds)[0] for feeds in calls]


def joined(outputs):
    return np.concatenate([output.ravel() for output in outputs])


def assert_as_close_as_the_cpu_provider(original, reduced, calls):
    expected = joined(cpu_outputs(original, calls))
    on_device = relative_error(joined(device_outputs(reduced, calls)), expected)
    on_cpu = relative_error(joined(cpu_outputs(reduced, calls)), expected)
    print(f"error against float32: {on_device:.4g} on the device, {on_cpu:.4g} on the CPU provider")
    assert on_device < 1.1 * on_cpu


def sentences():
    return MINILM.calls(refilled=False)[:3]


@pytest.mark.slow
def test_minilm_int8_merges_its_products_and_builds_once():
    session, (first, second, _) = device_session(MODELS["minilm_int8"].path()), sentences()
    session.run(None, first)
    with opencl.trace() as counters:
        session.run(None, second)
    assert 0 < counters.dispatches <= 92 and counters.compilations == 0


@pytest.mark.slow
def test_minilm_int8():
    assert_as_close_as_the_cpu_provider(MINILM.path(), MODELS["minilm_int8"].path(), sentences())


@pytest.mark.slow
@pytest.mark.parametrize("form", ["float32", "float16", "int8"])
def test_minilm_as_the_transformer_optimiser_writes_it(form, tmp_path):
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.optimizer import optimize_model

    path = tmp_path / "fused.onnx"
    optimised = optimize_model(str(MINILM.path()), "bert", num_heads=12, hidden_size=384, opt_level=0)
    assert optimised.get_fused_operator_statistics()["Attention"] == 6
    optimised.save_model_to_file(str(path))
    if form == "float16":
        onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path)
    if form == "int8":
        quantize_dynamic(path, path, reduce_range=True, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
        assert_as_close_as_the_cpu_provider(MINILM.path(), path, sentences())
    else:
        error = relative_error(
            joined(device_outputs(path, sentences())), joined(cpu_outputs(MINILM.path(), sentences()))
        )
        assert error < (1e-4 if form == "float32" else 3e-3)


@pytest.mark.slow
def test_minilm_embeddings_keep_their_direction_at_fp16(use_profile):
    use_profile("tensor")
    calls = [{name: array[:2, :24] for name, array in sentences()[0].items()}]
    reduced = device_outputs(MINILM.path(), calls, precision="fp16")[0].mean(axis=1)
    exact = cpu_outputs(MINILM.path(), calls)[0].mean(axis=1)
    cosines = (reduced * exact).sum(axis=1) / np.linalg.norm(reduced, axis=1) / np.linalg.norm(exact, axis=1)
    assert cosines.min() > 0.9999 and relative_error(reduced, exact) > 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("ending", [pytest.param(end, marks=[] if end == "_qdq" else RELEASE) for end in FORMATS])
def test_resnet50_as_onnx_runtime_quantises_it(ending, tmp_path):
    original, reduced, model = tmp_path / "float32.onnx", tmp_path / "int8.onnx", resnet50(4)
    original.write_bytes(model.data)
    feeds = model.feeds
    quantise(original, reduced, ending, feeds)
    assert_as_close_as_the_cpu_provider(original, reduced, [feeds])


def unsteady_values(model):
    """Kokoro's rounded durations and the phases of its source. The least change in either gives other audio."""
    producers = {node.op_type: node for node in model.graph.node if node.op_type in ("Round", "Atan")}
    phases = producers["Atan"].output[0]
    while (reader := next(node for node in model.graph.node if phases in node.input)).op_type != "Concat":
        phases = reader.output[0]
    return [producers["Round"].output[0], reader.output[0]]


def with_those_as_inputs(path):
    model = onnx.load(path)
    for number, name in enumerate(unsteady_values(model)):
        for node in model.graph.node:
            node.input[:] = [f"given{number}" if read == name else read for read in node.input]
        model.graph.input.append(onnx.helper.make_tensor_value_info(f"given{number}", onnx.TensorProto.FLOAT, None))
    return model


@pytest.fixture(scope="module")
def speech():
    """Calls that also give those values, and the float32 model's audio for them."""
    model = onnx.load(KOKORO.path())
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, unsteady_values(model)))
    session, calls, expected = cpu_session(model), [], []
    # A last bit of the weights moves the int8 model's error by 7% over eight calls, on the CPU provider too.
    for whole, start in itertools.product(KOKORO.calls(refilled=False)[:8], range(1, 31, 6)):
        feeds = whole | {"input_ids": np.pad(whole["input_ids"][:, start : start + 13], [(0, 0), (1, 1)])}
        audio, durations, phases = session.run(None, feeds)
        calls.append(feeds | {"given0": durations, "given1": phases})
        expected.append(audio)
    return calls, expected


def spectral_error(speech, outputs):
    """The mean distance in decibels."""
    ratios = [spectrum(audio) / spectrum(expected) for audio, expected in zip(outputs, speech[1], strict=True)]
    return np.abs(20 * np.log10(joined(ratios))).mean()


@pytest.mark.release
def test_kokoro_int8(speech):
    model = with_those_as_inputs(hf_hub_download(KOKORO.source, "onnx/model_quantized.onnx"))
    on_device = spectral_error(speech, device_outputs(model, speech[0]))
    on_cpu = spectral_error(speech, cpu_outputs(model, speech[0]))
    print(f"error against float32: {on_device:.4g} on the device, {on_cpu:.4g} on the CPU provider")
    assert on_device < 1.1 * on_cpu


@pytest.mark.release
def test_kokoro_at_fp16(speech):
    error = spectral_error(speech, device_outputs(with_those_as_inputs(KOKORO.path()), speech[0], precision="fp16"))
    print(f"error against float32: {error:.4g}")
    assert error < 0.2
