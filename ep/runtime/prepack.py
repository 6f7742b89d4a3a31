"""Prepacks weights on the device, which is quicker than the host and sends fewer bytes."""

from collections.abc import Mapping
from functools import cache

import numpy as np
import pyopencl as cl

from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.device.memory import DeviceBuffer
from onnxruntime_ep_opencl.device.transfers import transfers_for
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import WeightSlice
from onnxruntime_ep_opencl.partition.scheduler.weights import PrepackedWeight

_SHARE_BYTES = 16 << 20


class Prepacker:
    def __init__(self, device: Device, programs: Mapping[str, cl.Program]) -> None:
        """`programs` are by source."""
        self._device = device
        self._kernel = cache(lambda source: driver.kernel_of(programs[source]))
        self._scratch: DeviceBuffer | None = None

    def fill(self, packed: DeviceBuffer, weight: PrepackedWeight) -> None:
        cl.enqueue_fill_buffer(self._device.queue, packed.handle, np.zeros(1, np.uint32), 0, packed.nbytes)
        first = 0
        for view in weight.views:
            for batch, matrix in enumerate(view.array()):
                step = max(_SHARE_BYTES // matrix[0].nbytes, 1)
                for start in range(0, len(matrix), step):
                    self._pack(packed, weight, matrix[start : start + step], batch, first + start)
            first += view.shape[1]

    def _pack(self, packed: DeviceBuffer, weight: PrepackedWeight, matrix: np.ndarray, batch: int, first: int) -> None:
        if not matrix.flags.forc:
            matrix = matrix.copy("K")
        if self._scratch is None or self._scratch.nbytes < matrix.nbytes:
            self._scratch = DeviceBuffer(self._device, matrix.nbytes)
        transfers_for(self._device).upload(matrix.ravel("K"), self._scratch.handle.int_ptr)
        strides = [stride // matrix.itemsize for stride in matrix.strides]
        groups, scalars = weight.packer.launch(WeightSlice(batch, first, weight.columns, *matrix.shape, *strides))
        size = weight.packer.kernel.group_size
        kernel = self._kernel(weight.packer.kernel.source)
        kernel.set_arg(0, self._scratch.handle)
        kernel.set_arg(1, packed.handle)
        kernel.set_arg(2, np.array(scalars, np.int64))
        cl.enqueue_nd_range_kernel(self._device.queue, kernel, (groups * size,), (size,))
