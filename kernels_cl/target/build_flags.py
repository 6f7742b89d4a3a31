"""The flags of a build: the device's, and one that a source can ask for in a comment."""

import re

from onnxruntime_ep_opencl.kernels_cl.target.device_info import DeviceInfo

_REQUEST = re.compile(r"^// Build with (-cl-std=CL\d\.\d)$", re.MULTILINE)


def build_flags(info: DeviceInfo, source: str) -> list[str]:
    rounding = ["-cl-fp32-correctly-rounded-divide-sqrt"] if info.rounds_division else []
    return ["-w", *rounding, *_REQUEST.findall(source)[:1]]
