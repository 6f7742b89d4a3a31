"""Large copies within host memory, on ONNX Runtime's threads: each is a run of a model that copies its input.

They are prepared as calls of the C interface, so that they happen among a run's OpenCL calls, without Python's lock.
"""

import ctypes
import os
import threading
from ctypes import addressof, c_char_p, c_int64, c_size_t

import onnx

from onnxruntime_ep_opencl.common.threads import uninterrupted
from onnxruntime_ep_opencl.device.driver import Function
from onnxruntime_ep_opencl.device.queue import Queue
from onnxruntime_ep_opencl.plugin.abi import api, fetch

_THREADS = min(12, -(-3 * (os.cpu_count() or 1) // 4))
_SPIN_MICROSECONDS = 10_000  # threads that have not gone to sleep by the next run start at once
_COPY = '<ir_version: 10, opset_import: ["": 21]> copy (uint8[N] x) => (uint8[N] y) { y = Concat<axis=0>(x) }'
_NAMES = (c_char_p * 2)(b"x", b"y")
_WARNING, _FATAL = 2, 4
_ACTION = "a copy in host memory"


class _Copier:
    """Its session is never released: in a forked child, that would wait for threads that are not there."""

    def __init__(self, spins: bool) -> None:
        model = onnx.parser.parse_model(_COPY).SerializeToString()
        environment, options = fetch(api.CreateEnv, _WARNING, b"opencl"), fetch(api.CreateSessionOptions)
        try:
            api.SetSessionLogSeverityLevel(options, _FATAL)
            api.SetSessionGraphOptimizationLevel(options, 0)
            api.SetIntraOpNumThreads(options, _THREADS)
            setting = (b"spin_duration_us", b"%d" % _SPIN_MICROSECONDS) if spins else (b"allow_spinning", b"0")
            api.AddSessionConfigEntry(options, b"session.intra_op." + setting[0], setting[1])
            self._session = fetch(api.CreateSessionFromArray, environment, model, len(model), options)
        finally:
            api.ReleaseSessionOptions(options)
            api.ReleaseEnv(environment)  # ONNX Runtime's Python module holds it too
        self._memory = fetch(api.CreateCpuMemoryInfo, 0, 0)
        self._wrap = Function(api.quick["CreateTensorWithDataAsOrtValue"], _ACTION, c_size_t, arrays=(1,))
        self._run = Function(api.quick["Run"], _ACTION, c_size_t)
        self._release = api.quick["ReleaseValue"]

    def prepare(self, queue: Queue, target: int, source: int, nbytes: int) -> bytes:
        queue.held.append(shape := c_int64(nbytes))
        x, y = addressof(queue.new_handle(self._release)), addressof(queue.new_handle(self._release))
        tensor, names = (nbytes, addressof(shape), 1, onnx.TensorProto.UINT8), addressof(_NAMES)
        return (
            self._wrap.call(self._memory, source, *tensor, x)
            + self._wrap.call(self._memory, target, *tensor, y)
            + self._run.call(self._session, 0, names, x, 1, names + ctypes.sizeof(c_char_p), 1, y)
        )


_copiers: dict[bool, _Copier] = {}
_lock = threading.Lock()


def _create(spins: bool) -> _Copier:
    with _lock:
        return _copiers.get(spins) or _copiers.setdefault(spins, _Copier(spins))


def copy_on_threads(queue: Queue, target: int, source: int, nbytes: int, may_spin: bool) -> bytes:
    copier = _copiers.get(may_spin) or uninterrupted(lambda: _create(may_spin))
    return copier.prepare(queue, target, source, nbytes)
