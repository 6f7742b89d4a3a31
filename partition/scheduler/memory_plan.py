"""Buffer lifetimes: buffers that are never alive together share a slot of device memory."""

import bisect
from collections.abc import Callable, Collection, Sequence

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Buffer

_MOST_WASTE = 8


def assign_slots(
    kernels: Sequence[Kernel],
    buffers: Collection[Buffer],
    early: Collection[Buffer],
    late: Collection[Buffer],
    nbytes: Callable[[Buffer], int],
    repeated: int = 0,
) -> list[list[Buffer]]:
    """`early` buffers are filled before the first kernel, and `late` ones are read after the last.

    The first `repeated` kernels may run several times, so what enters or leaves them lives throughout.
    """
    starts = {buffer: -1 for buffer in early if buffer in buffers}
    ends = dict(starts)
    for time, kernel in enumerate(kernels):
        for buffer in kernel.buffers:
            if buffer in buffers:
                starts.setdefault(buffer, time)
                ends[buffer] = time
    for buffer in late:
        if buffer in buffers:
            starts.setdefault(buffer, len(kernels))
            ends[buffer] = len(kernels) + 1
    for buffer, start in starts.items():
        if start < 0:
            ends[buffer] = max(ends[buffer], repeated - 1)
        elif start < repeated <= ends[buffer]:
            starts[buffer] = 0
    ending: dict[int, list[int]] = {}
    slots: list[list[Buffer]] = []
    capacities: list[int] = []
    free: list[tuple[int, int]] = []
    now = -1
    for buffer in sorted(starts, key=lambda buffer: (starts[buffer], -nbytes(buffer))):
        while now < starts[buffer]:
            for slot in ending.pop(now, ()):
                bisect.insort(free, (capacities[slot], slot))
            now += 1
        size = nbytes(buffer)
        # The smallest slot that fits, or else the largest, which grows. A small buffer must not tie up a large slot.
        place = bisect.bisect_left(free, (size, 0))
        if place == len(free) or free[place][0] > max(size, 4096) * _MOST_WASTE:
            place -= 1
        if place >= 0:
            slot = free.pop(place)[1]
        else:
            slot = len(slots)
            slots.append([])
            capacities.append(0)
        slots[slot].append(buffer)
        capacities[slot] = max(capacities[slot], size)
        ending.setdefault(ends[buffer], []).append(slot)
    return slots
