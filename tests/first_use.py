"""What a new user does with the installed package. `python -m scripts.platforms` runs this on each system."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.device import driver
from support.faults import refusing
from support.helpers import assert_matches_cpu, assert_same, cpu_session, device_session, parse_model, random_array

ROOT = Path(__file__).resolve().parents[1]
MODEL = "g (float[N,64] x) => (float[N,64] y) { a = MatMul(x, w)  b = Relu(a)  y = Softmax(b) }"
AFTER_THE_README = """
import numpy as np
with opencl.trace() as counters:
    np.save("y.npy", session.run(None, {"x": np.load("x.npy")})[0])
assert counters.dispatches > 0 and counters.fallbacks == counters.compilations == 0, counters
"""


def main() -> None:
    assert not any(map(shutil.which, ("cc", "gcc", "cl")))
    subprocess.run([Path(sysconfig.get_path("scripts"), "ort-opencl"), "devices"], check=True)

    onnx.save(parse_model(MODEL, {"w": random_array(64, 64) / 8}), "model.onnx")
    feeds = {"x": random_array(5, 64)}
    expected = cpu_session("model.onnx").run(None, feeds)
    assert assert_matches_cpu("model.onnx", feeds).compilations > 0
    if sys.platform == "win32":
        assert not ctypes.windll.kernel32.GetModuleHandleW("OpenCL.dll"), "a loader beside pyopencl's own"
    print("A model ran wholly on the device.")

    np.save("x.npy", feeds["x"])
    first_screen = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[0]
    subprocess.run([sys.executable, "-c", first_screen + AFTER_THE_README], check=True)
    assert_same([np.load("y.npy")], expected)
    print("A second process ran the README's program, and built nothing.")

    opencl.convert("model.onnx", "converted.onnx")
    assert [node.op_type for node in onnx.load("converted.onnx").graph.node] == ["EPContext"]
    with opencl.trace() as counters:
        assert_same(device_session("converted.onnx").run(None, feeds), expected)
    assert counters.dispatches > 0
    print("A converted model ran.")

    session = ort.InferenceSession("model.onnx", opencl.session_options())
    with refusing(driver.launch), opencl.trace() as counters, warnings.catch_warnings(record=True) as caught:
        assert_same(session.run(None, feeds), expected)
    assert counters.fallbacks == 1 and opencl.FallbackWarning in [warning.category for warning in caught]
    print("A failed launch fell back to the CPU provider.")


if __name__ == "__main__":
    os.chdir(tempfile.mkdtemp(prefix="first use é ", dir=ROOT))
    os.environ["ORT_OPENCL_CACHE_DIR"] = os.path.abspath("cache")
    main()
