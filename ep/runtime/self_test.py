"""Tries the tensor cores once before trusting them: their instructions reach the driver by an unofficial path."""

import itertools
import warnings

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.common.compare import distance
from onnxruntime_ep_opencl.common.disk_cache import cache_for
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.compiler.pool import BuildError
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.device.driver import DriverError
from onnxruntime_ep_opencl.kernels_cl.target.profiles import profile_for
from onnxruntime_ep_opencl.runtime.executor import Executor

_SIZES = (2048, 384, 384, 384, 8)
"""Rows, and the widths of a chain of products: two large enough for warp groups, and one small."""
_TOLERANCE = {"fp32": 1e-5, "tf32": 5e-3, "fp16": 5e-3}


def _chain() -> tuple[ir.Model, np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    given = random.standard_normal(_SIZES[:2], np.float32)
    expected: np.ndarray = given
    start = value = ir.val("x", ir.DataType.FLOAT, given.shape)
    nodes, weights = [], []
    for number, shape in enumerate(itertools.pairwise(_SIZES[1:])):
        array = random.standard_normal(shape, np.float32) / 20
        weights.append(ir.Value(name=f"w{number}", const_value=ir.tensor(array)))
        nodes.append(ir.node("MatMul", [value, weights[-1]], outputs=[ir.val(f"y{number}", ir.DataType.FLOAT)]))
        value, expected = nodes[-1].outputs[0], expected @ array
    graph = ir.Graph([start], [value], nodes=nodes, initializers=weights, opset_imports={"": 21})
    return ir.Model(graph, ir_version=10), given, expected


def _fault(device: Device, options: Options) -> str:
    model, given, expected = _chain()
    executor = Executor(model, device, options)
    try:
        (result,) = executor.outputs_for([given])
    except (BuildError, DriverError) as error:
        return str(error).splitlines()[0]
    finally:
        executor.close()
    return "" if distance(result, expected) <= _TOLERANCE[options.precision] else "a small product came out wrong"


def verify_tensor_cores(device: Device, options: Options) -> None:
    """If they fail, the device gets the portable profile. Only a success is remembered across processes."""
    if not device.profile.inline_ptx or options.precision in device.verified:
        return
    cache, key = cache_for(device.listed.identity, options.cache_dir), f"tensor cores work in {options.precision}"
    with device.lock:
        if cache.read(key) is None:
            if fault := _fault(device, options):
                warnings.warn(f"the tensor cores of {device.info.name} are not used: {fault}", RuntimeWarning, 2)
                device.profile = profile_for(device.info, "nvidia-portable")
                return
            cache.write(key, b"")
        device.verified.add(options.precision)
