"""Building small models, and comparing the device with the CPU provider."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxruntime_ep_opencl as opencl

IR_VERSION = 10


def parse_model(text, weights=None, opset=21):
    """A model from a graph in ONNX's text format, such as `g (float[N] x) => (float[N] y) { y = Relu(x) }`."""
    header = f'<ir_version: {IR_VERSION}, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(text if text.lstrip().startswith("<") else header + text)
    model.graph.initializer.extend(_initializers(weights))
    return model


def build_model(nodes, inputs, outputs=None, weights=None, opset=21):
    """A model from `onnx.helper.make_node` nodes.

    `inputs` maps each name to an example array, or to `(dtype, shape)`, where a shape may hold names or be None.
    `outputs` are names, by default of the values that no node reads. ONNX Runtime infers their types.
    """
    if outputs is None:
        read = {name for node in nodes for name in node.input}
        outputs = [name for node in nodes for name in node.output if name and name not in read]
    graph = onnx.helper.make_graph(
        nodes,
        "test",
        [_value_info(name, example) for name, example in inputs.items()],
        [onnx.helper.make_empty_tensor_value_info(name) for name in outputs],
        _initializers(weights),
    )
    opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)


def _initializers(weights):
    return [onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()]


def _value_info(name, example):
    dtype, shape = example if isinstance(example, tuple) else (example.dtype, example.shape)
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def random_array(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def _loadable(model):
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


def cpu_session(model):
    return ort.InferenceSession(_loadable(model), providers=["CPUExecutionProvider"])


def device_session(model, *, whole=True, optimize=True, **options):
    """A session that raises when the device fails. Unless `whole` is false, every node must be on the device."""
    session_options = opencl.session_options(**{"on_error": "raise", **options})
    if whole:
        session_options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    if not optimize:
        session_options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(_loadable(model), session_options, enable_fallback=False)


def run_on_device(model, feeds, **options):
    with opencl.trace() as counters:
        (result,) = device_session(model, **options).run(None, feeds)
    assert counters.dispatches > 0
    return result


def assert_same(results, expected, rtol=1e-4, atol=1e-5, names=None):
    """Shapes, types and integers must be equal, and floats close."""
    for name, result, wanted in zip(names or range(len(expected)), results, expected, strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(result, wanted, rtol, atol, err_msg=f"output {name}", strict=True)
        else:
            np.testing.assert_array_equal(result, wanted, err_msg=f"output {name}", strict=True)


def assert_matches_cpu(model, feeds, *, rtol=1e-4, atol=1e-5, **session_arguments):
    """Run one dictionary of feeds, or each of a list in one session. Returns the trace of the last run."""
    session, reference = device_session(model, **session_arguments), cpu_session(model)
    names = [output.name for output in reference.get_outputs()]
    dispatches = 0
    for one_run in [feeds] if isinstance(feeds, dict) else feeds:
        with opencl.trace() as counters:
            results = session.run(None, one_run)
        assert_same(results, reference.run(None, one_run), rtol, atol, names)
        assert counters.fallbacks == 0
        dispatches += counters.dispatches
    assert dispatches > 0
    return counters


def is_pocl(device):
    return device.listed.handle.platform.name == "Portable Computing Language"


def skip_where_decoding_is_miscompiled(device):
    if is_pocl(device) and device.info.is_cpu:
        pytest.skip("PoCL miscompiles flash decoding's loops with barriers, which only GPUs are given")


def relative_error(result, expected):
    """Relative L2."""
    result, expected = np.asarray(result, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(result - expected) / np.linalg.norm(expected))


def run_python(source, timeout=120, **environment):
    """Run a script, which can import these helpers, in a new process that must succeed."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")]))
    finished = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert finished.returncode == 0, f"status {finished.returncode}\n{finished.stdout}{finished.stderr}"
    return finished


def layer_model():
    """One dense layer from `x[N, 8]` to `y[N, 8]`. Tests of the plumbing share it, so its kernels are built once."""
    return parse_model(
        "g (float[N,8] x) => (float[N,8] y) { a = MatMul(x, w)  y = Tanh(a) }", {"w": random_array(8, 8)}
    )
