"""Large copies within host memory, on ONNX Runtime's threads. Python's would take longer to wake than to copy."""

import os
import weakref
from collections.abc import Callable

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from onnxruntime_ep_opencl.common.cpu_provider import cpu_options, cpu_session
from onnxruntime_ep_opencl.common.immortal import immortal

_THREADS = min(12, -(-3 * (os.cpu_count() or 1) // 4))
_SPIN_MICROSECONDS = 10_000  # threads that have not gone to sleep by the next run start at once
_COPY = '<ir_version: 10, opset_import: ["": 21]> copy (uint8[N] x) => (uint8[N] y) { y = Concat<axis=0>(x) }'
_sessions: weakref.WeakSet[ort.InferenceSession] = weakref.WeakSet()

if hasattr(os, "register_at_fork"):
    # A child that destroyed one would wait for ever for threads that it does not have.
    os.register_at_fork(after_in_child=lambda: immortal([*_sessions]))


def threaded_copier() -> Callable[[int, int, int], None]:
    """A function of a target's address, a source's, and their bytes. It is for one thread at a time."""
    options = cpu_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = _THREADS
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS))
    session = cpu_session(ir.from_onnx_text(_COPY), options)
    _sessions.add(session)
    binding = session.io_binding()

    def copy(target: int, source: int, nbytes: int) -> None:
        binding.bind_input("x", "cpu", 0, np.uint8, [nbytes], source)
        binding.bind_output("y", "cpu", 0, np.uint8, [nbytes], target)
        session.run_with_iobinding(binding)

    return copy
