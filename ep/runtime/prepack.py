"""Prepacks weights on the device, which is quicker than the host and sends fewer bytes."""

from collections.abc import Mapping
from functools import cache

import numpy as np
import pyopencl as cl

from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.device.contexts import ExecutionContext
from onnxruntime_ep_opencl.device.memory import DeviceBuffer
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import WeightSlice
from onnxruntime_ep_opencl.partition.scheduler.weights import PrepackedWeight

_SHARE_BYTES = 16 << 20


class Prepacker:
    def __init__(self, context: ExecutionContext, programs: Mapping[str, cl.Program]) -> None:
        """`programs` are by source."""
        self._queue, self._transfers = context.queue, context.transfers
        self._kernel = cache(lambda source: driver.kernel_of(programs[source]))
        self._scratch: DeviceBuffer | None = None

    def fill(self, packed: DeviceBuffer, weight: PrepackedWeight) -> None:
        cl.enqueue_fill_buffer(self._queue.opencl, packed.allocation.buffer, np.zeros(1, np.uint32), 0, packed.nbytes)
        first = 0
        for view in weight.views:
            for batch, matrix in enumerate(view.array()):
                step = max(_SHARE_BYTES // matrix[0].nbytes, 1)
                for start in range(0, len(matrix), step):
                    self._pack(packed, weight, matrix[start : start + step], batch, first + start * weight.step)
            first += view.shape[1] if weight.step == 1 else 1

    def _pack(self, packed: DeviceBuffer, weight: PrepackedWeight, matrix: np.ndarray, batch: int, first: int) -> None:
        if not matrix.flags.forc:
            matrix = matrix.copy("K")
        if self._scratch is None or self._scratch.nbytes < matrix.nbytes:
            self._scratch = DeviceBuffer(self._queue.device, matrix.nbytes)
        self._transfers.upload(flat := matrix.ravel("K"), self._scratch.allocation.pointer)
        self._queue.issue()
        strides = [stride // flat.itemsize for stride in matrix.strides]
        piece = WeightSlice(batch, first, weight.step, weight.columns, *matrix.shape, *strides)
        groups, scalars = weight.packer.launch(piece)
        size = weight.packer.kernel.group_size
        kernel = self._kernel(weight.packer.kernel.source)
        kernel.set_arg(0, self._scratch.allocation.buffer)
        kernel.set_arg(1, packed.allocation.buffer)
        kernel.set_arg(2, np.array(scalars, np.int64))
        cl.enqueue_nd_range_kernel(self._queue.opencl, kernel, (groups * size,), (size,))
