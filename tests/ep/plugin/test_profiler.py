import json
from pathlib import Path

import numpy as np
import onnxruntime as ort

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.common import observers
from support.helpers import assert_same, cpu_session, parse_model, random_array


def test_each_launch_is_a_kernel_event_inside_its_node(tmp_path):
    text = "g (float[N,8] x) => (float[N,8] y) { a = MatMul(x, w)  b = Tanh(a)  c = Sign(b)  y = Softmax(c) }"
    model, feeds = parse_model(text, {"w": random_array(8, 8)}), {"x": random_array(3, 8)}
    names = ['{a "quoted"\\\nname', "tanh", "sign", "softmax"]
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    options = opencl.session_options(on_error="raise", cpu_nodes="sign")
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort.InferenceSession(model.SerializeToString(), options)
    with opencl.trace() as counters:
        for _ in range(2):
            assert_same(session.run(None, feeds), cpu_session(model).run(None, feeds))
    events = json.loads(Path(session.end_profiling()).read_text())
    kernels = [event for event in events if event["cat"] == "Kernel"]
    assert len(kernels) == counters.dispatches > 0
    assert {name for event in kernels for name in event["args"]["nodes"]} == {*names} - {"sign"}
    spans = np.array([(e["ts"], e["ts"] + e["dur"]) for e in events if e["name"].startswith("OpenCL")])
    assert all(spans.min() - 1000 <= event["ts"] <= spans.max() + 1_000_000 for event in kernels)
    assert observers.launch_times.get() is None
