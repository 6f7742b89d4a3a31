"""A small model that needs each kind of kernel, at the sizes of real ones."""

import numpy as np
import onnx

_GRAPH = """
<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
sample (float[N,64,56,56] image, float[N,L,384] tokens, uint8[196,512] bytes)
    => (float[N,128,56,56] features, float[N,L,384] encoded, float[N,L,384] reduced, int32[196,256] sums) {
    window = Conv<group=64, pads=[3,3,3,3]>(image, depthwise)
    convolved = Conv<pads=[1,1,1,1]>(window, filters)
    features = Gelu(convolved)

    projected = MatMul(tokens, dense)
    split = Reshape(projected, heads)
    query = Transpose<perm=[0,2,1,3]>(split)
    key = Transpose<perm=[0,2,3,1]>(split)
    scores = MatMul(query, key)
    weights = Softmax(scores)
    mixed = MatMul(weights, query)
    joined = Transpose<perm=[0,2,1,3]>(mixed)
    merged = Reshape(joined, width)
    encoded = LayerNormalization(merged, gain)

    reduced = com.microsoft.MatMulNBits<K=384, N=384, bits=4, block_size=32>(encoded, nibbles, scales)
    sums = MatMulInteger(bytes, integers, zero)
}"""


def sample_model() -> onnx.ModelProto:
    random = np.random.default_rng(0)
    shapes = {"depthwise": (64, 1, 7, 7), "filters": (128, 64, 3, 3), "dense": (384, 384), "gain": 384, "scales": 4608}
    weights = {name: random.standard_normal(shape, np.float32) / 20 for name, shape in shapes.items()} | {
        "heads": np.array([0, 0, 6, 64]),
        "width": np.array([0, 0, 384]),
        "nibbles": random.integers(0, 256, (384, 12, 16), np.uint8),
        "integers": random.integers(-128, 128, (512, 256), np.int8),
        "zero": np.array(120, np.uint8),
    }
    model = onnx.parser.parse_model(_GRAPH)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model
