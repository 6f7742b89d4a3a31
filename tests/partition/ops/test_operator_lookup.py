from onnxruntime_ep_opencl.partition.oplib.registry import OPERATORS
from onnxruntime_ep_opencl.partition.ops import find_operator
from support.helpers import run_python


def test_every_lowering_is_found_whatever_its_family():
    assert find_operator("com.example", "Unknown") is None
    assert {("", "Add"), ("", "LSTM"), ("com.microsoft", "MoE")} <= OPERATORS.keys()
    assert {key: find_operator(*key) for key in OPERATORS} == OPERATORS


def test_a_lookup_stops_importing_at_the_family_that_has_the_operator():
    finished = run_python("""
        import sys
        from onnxruntime_ep_opencl.partition import ops

        assert ops.find_operator("", "ConvTranspose")
        print(*(name.rpartition(".")[2] for name in sys.modules if name.startswith(f"{ops.__name__}.")))
    """)
    families = set(finished.stdout.split())
    assert "transposed_convolution" in families
    assert families.isdisjoint({"recurrent", "experts", "quantise"})
