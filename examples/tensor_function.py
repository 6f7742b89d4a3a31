"""A tensor function written in Python and compiled for the device: each point's nearest centre.

pip install onnxscript
"""

import numpy as np
import onnxruntime as ort
from onnxscript import FLOAT, INT64, script
from onnxscript import opset18 as op

import onnxruntime_ep_opencl as opencl


@script()
def nearest_centre(points: FLOAT["count", 16], centres: FLOAT[32, 16]) -> INT64["count"]:  # noqa: F821
    products = op.MatMul(points, op.Transpose(centres))
    lengths = op.ReduceSum(centres * centres, [1], keepdims=0)
    return op.ArgMin(lengths - 2.0 * products, axis=1, keepdims=0)


model = nearest_centre.to_model_proto(ir_version=10)
session = ort.InferenceSession(model.SerializeToString(), opencl.session_options())

random = np.random.default_rng(0)
centres = random.normal(0, 1, (32, 16)).astype(np.float32)
labels = random.integers(32, size=100_000)
points = centres[labels] + random.normal(0, 0.1, (len(labels), 16)).astype(np.float32)
with opencl.trace() as counters:
    (found,) = session.run(None, {"points": points, "centres": centres})
print(f"{(found == labels).sum()} of {len(labels)} points found their centre")
print(f"{counters.dispatches} kernels ran on the device")
