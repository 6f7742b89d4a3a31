import numpy as np
import pytest

from support.helpers import cpu_session, device_session, random_array, relative_error
from support.one_node import Weight, assert_node_matches_cpu, node_model, random_integers

X, OTHER = random_array(2, 5, 32), random_array(2, 5, 32, seed=1)
GAIN, SHIFT, BIAS = (Weight(random_array(32, seed=seed)) for seed in range(3))
IDS, SEGMENTS = np.int32([[1, 8, 3], [0, 2, 2]]), np.int32([[0, 1, 1], [0, 0, 1]])
MASK = np.int32([[1, 1, 0], [1, 1, 1]])
TABLES = [Weight(random_array(rows, 32)) for rows in (9, 4, 2)]
BYTE_TABLES = [Weight(random_integers(np.uint8, *shape)) for shape in ((9, 32), (4, 32), (2, 32), (32,), (32,))]
IMAGE, FILTERS = random_array(1, 4, 6, 6), Weight(random_array(32, 4, 3, 3))
CASES = [
    ("SkipLayerNormalization", [X, OTHER, GAIN, SHIFT, BIAS], {"outputs": [True, False, False, True]}),
    ("SkipLayerNormalization", [X, OTHER[0], GAIN], {"epsilon": 0.1}),
    ("SkipSimplifiedLayerNormalization", [X, OTHER, GAIN, BIAS], {"outputs": [True, False, False, True]}),
    ("EmbedLayerNormalization", [IDS, SEGMENTS, *TABLES, GAIN, SHIFT, MASK], {"outputs": 3}),
    ("EmbedLayerNormalization", [IDS, None, *TABLES[:2], None, GAIN, SHIFT, None, SEGMENTS[:1]], {"outputs": 2}),
    (
        "QEmbedLayerNormalization",
        [IDS, SEGMENTS, *BYTE_TABLES, MASK, *[Weight(np.float32(0.02))] * 5, *[Weight(np.uint8(99))] * 5],
        {"outputs": 2},
    ),
    ("FastGelu", [X * 9, BIAS], {}),
    ("BiasGelu", [X, BIAS], {}),
    ("QuickGelu", [X * 50], {"alpha": 1.2}),
    ("FusedMatMul", [X, OTHER], {"transB": 1, "alpha": 0.3}),
    ("FusedMatMul", [random_array(5, 2, 3), OTHER], {"transA": 1, "transBatchA": 1}),
    ("FusedGemm", [X[0], OTHER[0]], {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.3}),
    ("FusedConv", [IMAGE, FILTERS, BIAS], {"activation": "Clip", "activation_params": [-1.0, 2.0], "pads": [1] * 4}),
    ("FusedConv", [IMAGE, FILTERS, BIAS, random_array(1, 32, 4, 4)], {"activation": "Relu"}),
    ("Trilu", [X], {"upper": 0}),
    ("GatherND", [X, np.int64([[1, 4], [0, 2]])], {}),
]


@pytest.mark.parametrize(("operator", "inputs", "arguments"), CASES, ids=[case[0] for case in CASES])
def test_fused_operators(operator, inputs, arguments):
    assert_node_matches_cpu(f"com.microsoft.{operator}", *inputs, **arguments)


@pytest.mark.parametrize(("operator", "version"), [("RMSNormalization", 23), ("SimplifiedLayerNormalization", 21)])
def test_rms_norm_of_a_row_whose_tail_holds_all_the_weight(operator, version):
    x = np.float32([[0] * 512 + [3] * 256])
    assert assert_node_matches_cpu(operator, x, Weight(random_array(768)), version=version).dispatches == 1


@pytest.mark.parametrize("per_column", [False, True])
def test_quantised_lstm_is_the_lstm_of_its_dequantised_weights(per_column):
    x, bias = random_array(6, 2, 12), Weight(random_array(2, 128))
    weights = [random_integers(np.int8, 2, rows, 64) // 2 for rows in (12, 16)]
    scale = (1 + abs(random_array(2, 64) if per_column else random_array(2))) / 400
    parameters = [Weight(scale), Weight(np.zeros(scale.shape, np.int8))] * 2
    settings = {"outputs": 3, "direction": "bidirectional", "hidden_size": 16}
    inputs = x, *map(Weight, weights), bias, *[None] * 4, *parameters
    model, feeds = node_model("com.microsoft.DynamicQuantizeLSTM", *inputs, **settings)
    real = [Weight((w * scale.reshape(2, 1, -1)).transpose(0, 2, 1)) for w in weights]
    exact = cpu_session(node_model("LSTM", x, *real, bias, **settings)[0]).run(None, feeds)
    results = zip(device_session(model).run(None, feeds), exact, cpu_session(model).run(None, feeds), strict=True)
    for result, expected, on_cpu in results:
        assert relative_error(result, expected) < 1e-5 and relative_error(result, on_cpu) < 0.02
