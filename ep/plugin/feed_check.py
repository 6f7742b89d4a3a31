"""Stops a run before a node on the CPU reads a device tensor, which would crash the process.

ONNX Runtime neither copies nor checks the inputs of a session whose providers all take host tensors. Its C interface
does not show them to a provider either, so they are looked up among the arguments of the Python method that runs.
"""

from collections.abc import Collection
from types import FrameType

import onnxruntime as ort

from onnxruntime_ep_opencl.partition.graph.errors import InputError
from onnxruntime_ep_opencl.plugin import allocator

_FEEDS_PARAMETERS = ("input_feed", "input_dict_ort_values")


def refuse_device_feeds(caller: FrameType | None, read_on_cpu: Collection[str]) -> None:
    if caller is None or not allocator.is_in_use():
        return
    for parameter in _FEEDS_PARAMETERS:
        feeds = caller.f_locals.get(parameter, {})
        for name in read_on_cpu:
            value = feeds.get(name)
            if isinstance(value, ort.OrtValue) and value.is_tensor() and allocator.holds(value.data_ptr()):
                raise InputError(
                    f"the input {name!r} is a device tensor, but a node on the CPU reads it; "
                    "make the session with device_tensors=True, or pass the tensor through an IOBinding"
                )
