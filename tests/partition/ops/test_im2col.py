"""The convolution's patch gathering (im2col), bit for bit. The quick tests take a seeded sample of the sweep."""

import json
import math
import random

import numpy as np
import onnx_ir as ir
import pytest

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.device import copies, memory
from onnxruntime_ep_opencl.partition.ir.tensor import Pointwise
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import lowers
from onnxruntime_ep_opencl.partition.oplib.windows import sliding_window
from onnxruntime_ep_opencl.runtime.executor import Executor
from support.im2col_reference import CASES, DIGESTS
from support.marks import RELEASE

FROZEN = json.loads(DIGESTS.read_text())
TYPES = [(np.float32, np.float32), (np.float32, np.float16), (np.float16, np.float16)]
POISON, GUARD_BYTES, CHUNK = 0xA5, 64, 32


@lowers("test.Patches")
def patches(node, buffer, *, number):
    """The left operand of a convolution's product, as a tensor."""
    case = CASES[number]
    x = algebra.reshape(algebra.narrow(buffer, 0, case.offset, math.prod(case.shape)), case.shape)
    window = sliding_window(node, x, case.kernel, pads=case.pads, strides=case.strides, dilations=case.dilations)
    rank = len(case.image)
    shape = (case.batch, *window.output, *window.size, case.channels)
    return Pointwise(shape, lambda image, *at: window.patch(x, (image, at[-1]), at[:rank], at[rank:-1], 0))


def typed_value(name, dtype, shape=None):
    return ir.val(name, ir.DataType.from_numpy(np.dtype(dtype)), shape)


def sweep_model(jobs):
    nodes = []
    for place, (number, given, wanted) in enumerate(jobs):
        source, result = (
            typed_value(f"x{place}", given, CASES[number].buffer(1).shape),
            typed_value(f"y{place}", wanted),
        )
        nodes.append(ir.node("Patches", [source], {"number": number}, domain="test", outputs=[result]))
    inputs, outputs = [node.inputs[0] for node in nodes], [node.outputs[0] for node in nodes]
    return ir.Model(ir.Graph(inputs, outputs, nodes=nodes, opset_imports={"": 21, "test": 1}), ir_version=10)


def test_the_fixture_has_exactly_the_cases():
    assert sorted(FROZEN) == sorted(case.name for case in CASES)
    assert max(case.batch for case in CASES) == 257
    assert any(case.pads[0] > case.image[0] and case.kernel[0] < case.image[0] for case in CASES)


SAMPLE = pytest.param(random.Random(0).sample(range(len(CASES)), 5), id="sample")
CHUNKS = [pytest.param(range(len(CASES))[n : n + CHUNK], id=str(n), marks=RELEASE) for n in range(0, len(CASES), CHUNK)]


@pytest.mark.parametrize("numbers", [SAMPLE, *CHUNKS])
def test_patches_equal_the_reference(device, numbers):
    assert {number: CASES[number].digest() for number in numbers} == {n: FROZEN[CASES[n].name] for n in numbers}
    jobs = [(number, *types) for number in numbers for types in TYPES]
    executor = Executor(sweep_model(jobs), device, Options.resolve(), device.profile)
    for sign in (1, -1):
        targets = {}

        def poisoned(place, shape, targets=targets):
            dtype = np.dtype(jobs[place][2])
            poison = np.full(math.prod(shape) * dtype.itemsize + GUARD_BYTES, POISON, np.uint8)
            targets[place] = memory.DeviceTensor(
                memory.DeviceBuffer(device, poison.size), 0, poison.shape, poison.dtype
            )
            copies.write_into(targets[place], poison)
            return memory.DeviceTensor(targets[place].buffer, 0, shape, dtype)

        with opencl.trace() as counters:
            inputs = [CASES[number].buffer(sign).astype(given) for number, given, _ in jobs]
            executor.run(inputs, lambda *outputs, poisoned=poisoned: list(map(poisoned, *outputs)))
        assert counters.dispatches == len(jobs)
        for place, (number, given, wanted) in enumerate(jobs):
            found = np.empty(targets[place].shape, np.uint8)
            copies.read_into(found, targets[place])
            targets[place].buffer.release()
            expected = CASES[number].patches(sign, wanted).tobytes() + bytes([POISON] * GUARD_BYTES)
            assert found.tobytes() == expected, f"{CASES[number].name}, from {given} to {wanted}, times {sign}"
    executor.close()
