"""Tries a profile once before trusting it, if it reaches the hardware by an unofficial path."""

import itertools
import threading
import warnings
import weakref
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.common import tracing
from onnxruntime_ep_opencl.common.compare import distance
from onnxruntime_ep_opencl.common.disk_cache import cache_for
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.compiler.pool import BuildError
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.device.driver import DriverError
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.kernels_cl.target.profiles import profile_for
from onnxruntime_ep_opencl.runtime.calibration import calibrated_profile
from onnxruntime_ep_opencl.runtime.executor import Executor

_SIZES = (2048, 384, 384, 384, 8)
"""Rows, and the widths of a chain of products: two for the tiles of large products, and one small."""
_TOLERANCE = {"fp32": 1e-5, "tf32": 5e-3, "fp16": 5e-3}
_lock = threading.Lock()
_trusted: weakref.WeakKeyDictionary[Device, dict[Hashable, Profile]] = weakref.WeakKeyDictionary()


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


def _fault(device: Device, profile: Profile, options: Options) -> str:
    model, given, expected = _chain()
    executor = Executor(model, device, options, profile)
    try:
        (result,) = executor.outputs_for([given])
    except (BuildError, DriverError) as error:
        return str(error).splitlines()[0]
    finally:
        executor.close()
    return "" if distance(result, expected) <= _TOLERANCE[options.precision] else "a small product came out wrong"


def _passes(device: Device, profile: Profile, options: Options) -> bool:
    """Only a success is remembered across processes."""
    cache = cache_for(device.listed.identity, options.cache_dir)
    key = f"the profile {profile.name} works in {options.precision}"
    if cache.read(key) is None:
        if fault := _fault(device, profile, options):
            warnings.warn(f"the tensor cores of {device.info.name} are not used: {fault}", RuntimeWarning, 3)
            return False
        cache.write(key, b"")
    return True


def trusted_profile(device: Device, options: Options) -> Profile:
    """The device's profile as calibrated, or its fallback if it computes wrongly at this precision."""
    profile = device.profile
    if profile.fallback is None and not profile.calibrates:
        return profile
    key = profile, options.precision, options.cache_dir  # each cache must learn of it, for the next process
    with _lock, tracing.uncounted():
        trusted = _trusted.setdefault(device, {})
        if key not in trusted:
            if profile.calibrates:
                trusted[key] = calibrated_profile(device, options)
            else:
                works = _passes(device, profile, options)
                trusted[key] = profile if works else profile_for(device.info, profile.fallback)
        return trusted[key]
