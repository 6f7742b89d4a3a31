"""Making the driver fail."""

import ctypes
from contextlib import contextmanager
from unittest.mock import patch

import pyopencl as cl

from onnxruntime_ep_opencl.device.contexts import pool_of
from onnxruntime_ep_opencl.device.queue import Queue

_NINE_WORDS = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * 9)
_replacements = []  # another thread may still be about to call one


@contextmanager
def intercepting(function, replacement):
    """Calls of one of the driver's prepared functions go to `replacement(real, *arguments)`, which returns a status."""
    address = function.entry[0]
    _replacements.append(callback := _NINE_WORDS(lambda *arguments: replacement(_NINE_WORDS(address), *arguments)))
    function.entry[0] = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield
    finally:
        function.entry[0] = address


def refusing(function, status=cl.status_code.OUT_OF_RESOURCES):
    return intercepting(function, lambda *_: status)


def block(queue):
    """Hold up an OpenCL queue until the returned event is given a status."""
    gate = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, wait_for=[gate])
    return gate


def fail_a_command(device):
    """On Rusticl, everything that follows in that queue then fails too."""
    pool_of(device.current()).run(None, lambda context: block(context.queue.opencl).set_status(-5))


def ending_in_a_failed_event():
    """For any driver: each submission's last event reports a failure, as one behind a failed command does."""

    take_marker = Queue._take_marker

    def failed(queue):
        take_marker(queue)
        event = cl.UserEvent(queue.opencl.context)
        event.set_status(-5)
        return event

    return patch.object(Queue, "_take_marker", failed)
