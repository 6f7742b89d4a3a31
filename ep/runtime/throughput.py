"""Measures how wide and how fast a device is. Some drivers make up their unit counts and clock rates."""

import time
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.compiler.programs import build_programs
from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.device.device import Device

_UNIT_ITEMS = 128
_PER_ROUND = 128
_SOURCE = f"""
kernel void run(global float *result, int rounds, float factor) {{
    float8 x = (float8)(0, 1, 2, 3, 4, 5, 6, 7) + (float)get_local_id(0);
    for (int round = 0; round < rounds; round++) {{ {"x = x * factor + factor; " * (_PER_ROUND // 8)}}}
    if (any(x == 0)) *result = 0;
}}"""
_SHORTEST_SECONDS, _MOST_ROUNDS, _MOST_GROUPS = 0.002, 1 << 15, 1 << 14
_SATURATED = 6
"""So many times the time of one work-group shows that the device is full."""
_BELIEVABLE = 1.3


class Throughput(NamedTuple):
    units: int
    """How many groups of 128 work-items multiply side by side."""
    cycles_per_second: float

    @property
    def multiply_adds_per_second(self) -> float:
        return self.units * _UNIT_ITEMS * self.cycles_per_second


def measure_throughput(device: Device, options: Options) -> Throughput:
    """Lengthens one work-group until it can be timed, then adds groups until they have to wait for each other."""
    (program,) = build_programs(device, [_SOURCE], options)
    kernel, queue = driver.kernel_of(program), cl.CommandQueue(device.context)
    result = cl.Buffer(device.context, cl.mem_flags.WRITE_ONLY, 4)
    kernel.set_arg(0, result)
    kernel.set_arg(2, np.float32(0.5))
    items = min(_UNIT_ITEMS, device.info.max_group_size)

    def seconds(groups: int, rounds: int) -> float:
        kernel.set_arg(1, np.int32(rounds))
        times = []
        for _ in range(3):
            start = time.perf_counter()
            cl.enqueue_nd_range_kernel(queue, kernel, (groups * items,), (items,))
            queue.finish()
            times.append(time.perf_counter() - start)
        return min(times)

    rounds, groups, overhead = 16, 1, seconds(1, 0)
    while seconds(1, rounds) < _SHORTEST_SECONDS + 4 * overhead and rounds < _MOST_ROUNDS:
        rounds *= 2
    full = alone = seconds(1, rounds)
    while full < _SATURATED * alone and groups < _MOST_GROUPS:
        groups *= 2
        full = seconds(groups, rounds)
    alone = min(alone, seconds(1, rounds))  # the clock may have risen under the load
    units = max(round(groups * items / _UNIT_ITEMS * max(alone - overhead, alone / 2) / full), 1)
    reported = device.profile.info.compute_units
    units = reported if reported / _BELIEVABLE <= units <= reported * _BELIEVABLE else units
    return Throughput(units, float(f"{groups * items * rounds * _PER_ROUND / full / (units * _UNIT_ITEMS):.3g}"))
