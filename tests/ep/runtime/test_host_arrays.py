"""A CPU device works in the caller's arrays, and so must stay inside them."""

import mmap

import numpy as np
import onnxruntime as ort
import pytest

from onnxruntime_ep_opencl.common import pages
from onnxruntime_ep_opencl.device.transfers import Transfers
from support.helpers import assert_matches_cpu, assert_same, cpu_session, device_session, parse_model, random_array

X = random_array(2, 37, 63, 61)


@pytest.fixture(autouse=True)
def _needs_system_svm(device):
    if not device.profile.works_in_host_arrays:
        pytest.skip("the device's kernels do not work in host arrays")


def fenced(array, at_end):
    """A copy that touches inaccessible memory at one end."""
    room = array.nbytes + -array.nbytes % mmap.PAGESIZE
    start = pages.reserve(room + 2 * mmap.PAGESIZE) + mmap.PAGESIZE
    assert pages.commit(start, room)
    memory = (np.ctypeslib.as_ctypes_type(np.uint8) * array.nbytes).from_address(start + at_end * (room - array.nbytes))
    copy = np.ndarray(array.shape, array.dtype, memory)
    copy[...] = array
    return copy


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Relu(x)",
        "y = Softmax(x)",
        "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)",
        "y = Pad(x, margins)",
        "y = MatMul(x, matrix)",
    ],
)
def test_nothing_is_copied_and_nothing_outside_is_read(nodes, monkeypatch):
    monkeypatch.delattr(Transfers, "upload")
    monkeypatch.delattr(Transfers, "download")
    weights = {"margins": np.array([0, 0, 1, 3, 0, 0, 2, 1]), "matrix": random_array(61, 70)}
    model = parse_model(
        f"g (float[2,37,63,61] x) => (y) {{ {nodes} }}", {k: v for k, v in weights.items() if k in nodes}
    )
    counters = assert_matches_cpu(model, [{"x": fenced(X * n, n == 2)} for n in (1, 2)], atol=1e-4)
    assert counters.uploads == counters.downloads == 1


def test_sizes_on_both_sides_of_the_limit_take_turns():
    model = parse_model("g (float[N] x) => (y, z) { y = Neg(x)  z = Identity(y) }")
    counts = [1 << 19, 9, 9, 9, 9, 1 << 19, 1 << 19, 1 << 19, 9]
    assert_matches_cpu(model, [{"x": random_array(count, seed=n)} for n, count in enumerate(counts)])


def test_an_input_that_is_read_again_after_a_read_back():
    model = parse_model("g (float[N] x) => (y) { a = Greater(x, zero)  y = Compress(x, a) }", {"zero": np.float32(0)})
    assert_matches_cpu(model, [{"x": random_array(1 << 19, seed=n)} for n in range(3)])


def test_an_output_that_is_bound_to_its_input():
    model = parse_model("g (float[600,600] x) => (float[600,600] y) { y = Transpose(x) }")
    x, session = random_array(600, 600), device_session(model)
    expected, binding = cpu_session(model).run(None, {"x": x}), session.io_binding()
    value = ort.OrtValue.ortvalue_from_numpy(x)
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    session.run_with_iobinding(binding)
    assert_same([x], expected)
