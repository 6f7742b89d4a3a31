from onnxruntime_ep_opencl.partition.oplib.registry import OPERATORS
from onnxruntime_ep_opencl.partition.ops import find_operator


def test_every_lowering_is_found_whatever_its_family():
    assert find_operator("com.example", "Unknown") is None
    assert {("", "Add"), ("", "LSTM"), ("com.microsoft", "MoE")} <= OPERATORS.keys()
    assert {key: find_operator(*key) for key in OPERATORS} == OPERATORS
