"""The device memory of one subgraph: its weights, and slots that all its plans share and that grow on demand."""

import itertools
import os
import threading
from collections.abc import Container, Hashable, Mapping, Sequence

import numpy as np
import pyopencl as cl

from onnxruntime_ep_opencl.common.threads import map_on_threads
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.device.memory import DeviceBuffer
from onnxruntime_ep_opencl.device.transfers import transfers_for
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Buffer
from onnxruntime_ep_opencl.partition.scheduler.weights import AnyWeight, PrepackedWeight, Weight
from onnxruntime_ep_opencl.runtime.prepack import Prepacker

_HEADROOM = 1.125  # so that slowly growing inputs do not reallocate on every run
_PACKING_THREADS = min(8, os.cpu_count() or 1)  # more only wait for the driver and for fresh memory
_PACKING_BYTES = 384 << 20  # of weights in work at once, each of which needs a few temporary copies


def _nbytes(buffer: Buffer) -> int:
    return ix.static(buffer.nbytes)


def _packing_threads(largest_first: Sequence[Buffer]) -> int:
    totals = itertools.accumulate(map(_nbytes, largest_first[:_PACKING_THREADS]))
    return max(2, sum(total <= _PACKING_BYTES for total in totals))


class Arena:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._weights: dict[Hashable, DeviceBuffer] = {}
        self._slots: dict[Hashable, DeviceBuffer] = {}
        self._uploading = threading.Lock()
        self.version = 0
        """Changes whenever a slot has moved."""

    def upload_weights(self, wanted: Mapping[Buffer, AnyWeight]) -> None:
        """Those that the host packs."""
        missing = {b: w for b, w in wanted.items() if isinstance(w, Weight) and w.key not in self._weights}
        order = sorted(missing, key=_nbytes, reverse=True)  # so that no long one starts last
        uploaded = map_on_threads(self._upload, [missing[buffer] for buffer in order], _packing_threads(order))
        self._weights.update({missing[buffer].key: memory for buffer, memory in zip(order, uploaded, strict=True)})

    def weights(
        self, wanted: Mapping[Buffer, AnyWeight], programs: Mapping[str, cl.Program]
    ) -> dict[Buffer, DeviceBuffer]:
        """After `upload_weights`, this packs the rest."""
        packer = Prepacker(self._device, programs)
        for buffer, weight in wanted.items():
            if isinstance(weight, PrepackedWeight) and weight.key not in self._weights:
                packed = DeviceBuffer(self._device, _nbytes(buffer))
                packer.fill(packed, weight)
                self._weights[weight.key] = packed
        return {buffer: self._weights[weight.key] for buffer, weight in wanted.items()}

    def _upload(self, weight: Weight) -> DeviceBuffer:
        array = np.ascontiguousarray(weight.make())
        buffer = DeviceBuffer(self._device, array.nbytes)
        if array.size:
            with self._uploading:
                transfers_for(self._device).upload(array, buffer.handle.int_ptr)
        return buffer

    def slot(self, key: Hashable, nbytes: int, zeroed: bool = False) -> DeviceBuffer:
        buffer = self._slots.get(key)
        if buffer is None or buffer.nbytes < nbytes:
            if buffer is not None:
                self._slots.pop(key).release()
                nbytes = max(nbytes, min(int(nbytes * _HEADROOM), self._device.info.max_allocation_bytes))
            self.version += 1
            buffer = DeviceBuffer(self._device, nbytes)
            if zeroed:
                cl.enqueue_copy(self._device.queue, buffer.handle, np.zeros(buffer.nbytes, np.uint8))
            self._slots[key] = buffer
        return buffer

    def release_weights_except(self, keys: Container[Hashable]) -> None:
        for key in [key for key in self._weights if key not in keys]:
            self._weights.pop(key).release()

    def release_slots(self) -> None:
        self.version += 1
        while self._slots:
            self._slots.popitem()[1].release()

    def release(self) -> None:
        self.release_slots()
        self.release_weights_except(())
