"""Some drivers list a device that builds nothing, or nothing but the simplest kernels."""

from pathlib import Path

import numpy as np
import pyopencl as cl

from onnxruntime_ep_opencl.common.disk_cache import cache_for
from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.device.device import Device, DeviceError
from onnxruntime_ep_opencl.kernels_cl.target.build_flags import build_flags

# It uses what every generated kernel does, and a loop of more turns than one driver allows.
_PROBE = """
typedef struct { long at[3]; } Sizes;
static inline __attribute__((always_inline)) float4 hook(global float *restrict x, const Sizes sizes) {
    return sqrt(*(global const float4 *)(x + sizes.at[1]));
}
kernel __attribute__((reqd_work_group_size(1, 1, 1))) void run(global float *restrict x, const Sizes sizes) {
    const float4 roots = hook(x, sizes);
    float turns = 0;
    for (int n = 0; n < sizes.at[2]; n++) turns += 1;
    x[8] = turns;
    _Pragma("unroll") for (int n = 0; n < 2; n++) vstore4(roots * (int)sizes.at[0], n, x);
}"""

_TURNS = 70_000


def check_builds(device: Device, cache_dir: Path) -> None:
    """Only success is remembered, so a repair takes effect."""
    if device.info.version < (1, 2):
        raise DeviceError("its driver is of OpenCL {}.{}, and 1.2 is needed".format(*device.info.version))
    verdicts = cache_for(device.listed.identity, cache_dir)
    if verdicts.read(_PROBE) is not None:
        return
    kernel = driver.kernel_of(driver.build(device.context, _PROBE, build_flags(device.info, _PROBE)))
    values = np.array([0, 0, 0, 0, 1, 4, 9, 16, 0], np.float32)
    buffer = cl.Buffer(device.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
    queue = cl.CommandQueue(device.context)
    kernel.set_arg(0, buffer)
    kernel.set_arg(1, np.array([2, 4, _TURNS], np.int64))
    cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,))
    cl.enqueue_copy(queue, values, buffer)
    if 0 < values[8] < _TURNS:
        raise DeviceError(f"its driver ends a loop after {values[8]:,.0f} turns, which would give wrong results")
    if not np.allclose(values[:8], [2, 4, 6, 8] * 2):
        raise DeviceError("a test kernel gave wrong results")
    verdicts.write(_PROBE, b"")
