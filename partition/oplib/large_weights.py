"""How a weight that is larger than the device's largest allocation is split."""

import math

from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.partition.ir.tensor import Constant

_MOST_ELEMENTS = 2**31 - 2**24  # kernels index with 32 bits
_ALIGNMENT = 64


def most_elements(weight: Constant, profile: Profile) -> int:
    """In one buffer. Layouts pad, and one of them holds each float32 twice."""
    share = 0.45 if weight.stored_type == FLOAT32 else 0.9
    return int(min(share * profile.info.max_allocation_bytes / weight.stored_type.itemsize, _MOST_ELEMENTS))


def spans_of(weight: Constant, profile: Profile) -> tuple[int, list[range]]:
    """The longest axis, and its pieces: none if the weight fits as it is."""
    size, most = math.prod(weight.shape), most_elements(weight, profile)
    if size <= most:
        return 0, []
    extent = max(weight.shape)
    step = max(most // (size // extent), 1)
    step -= step % _ALIGNMENT if step > _ALIGNMENT else 0
    return weight.shape.index(extent), [range(start, min(start + step, extent)) for start in range(0, extent, step)]
