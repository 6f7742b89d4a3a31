"""Constant pools: weights that the same kernels read share a buffer, because each buffer slows a launch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Buffer
from onnxruntime_ep_opencl.partition.scheduler.weights import AnyWeight, Weight

_ALIGNMENT = 256
_SMALL = 64 << 10
_LARGE, _MOST_LARGE = 4 << 20, 128 << 20
"""Another plan may pool a weight differently, and so hold it twice. Only a small model's matrices are worth that."""


def _room(buffer: Buffer) -> int:
    return ix.static(ix.ceil_div(buffer.nbytes, _ALIGNMENT)) * _ALIGNMENT


def _joined(weights: Sequence[Weight], starts: Sequence[int], nbytes: int) -> Weight:
    def make() -> np.ndarray:
        joined = np.zeros(nbytes, np.uint8)
        for weight, start, end in zip(weights, starts, [*starts[1:], nbytes], strict=True):
            part = np.ascontiguousarray(weight.make()).reshape(-1).view(np.uint8)
            joined[start:end][: part.size] = part
        return joined

    return Weight(tuple(weight.key for weight in weights), make)


def pooled(
    kernels: Sequence[Kernel], weights: Mapping[Buffer, AnyWeight], most_bytes: int
) -> tuple[list[Kernel], dict[Buffer, AnyWeight]]:
    """The same kernels and weights, with fewer buffers."""
    readers: dict[Buffer, list[int]] = defaultdict(list)
    for number, kernel in enumerate(kernels):
        for buffer in filter(weights.__contains__, kernel.buffers):
            readers[buffer].append(number)
    limit = _LARGE if sum(map(_room, readers)) <= _MOST_LARGE else _SMALL
    groups: dict[tuple[int, ...], dict[Buffer, Weight]] = defaultdict(dict)
    images = {buffer for kernel in kernels for buffer, name in kernel.arguments.items() if name == kernel.image}
    for buffer, numbers in readers.items():
        # Prepacked weights stay apart: once assembly has a buffer's address, nothing in it counts as read-only.
        if _room(buffer) <= limit and buffer not in images and isinstance(weight := weights[buffer], Weight):
            groups[tuple(numbers)][buffer] = weight
    new_kernels, new_weights = list(kernels), dict(weights)
    for shared_by, members in groups.items():
        if len(members) > 1 and sum(map(_room, members)) <= most_bytes:
            *starts, nbytes = np.cumsum([0, *map(_room, members)]).tolist()
            pool = Buffer(np.dtype(np.uint8), nbytes)
            new_weights[pool] = _joined(list(members.values()), starts, nbytes)
            for number in shared_by:
                new_kernels[number] = new_kernels[number].with_constant_pool(
                    pool, dict(zip(members, starts, strict=True))
                )
    return new_kernels, new_weights
