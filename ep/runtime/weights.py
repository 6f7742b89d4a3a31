"""The weights of one subgraph on the device. All its plans and all execution contexts share them."""

import itertools
import os
import threading
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from onnxruntime_ep_opencl.common.threads import map_on_threads
from onnxruntime_ep_opencl.device.contexts import ExecutionContext
from onnxruntime_ep_opencl.device.driver import DriverError
from onnxruntime_ep_opencl.device.memory import Allocation, DeviceBuffer
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Buffer
from onnxruntime_ep_opencl.partition.scheduler.weights import AnyWeight, PrepackedWeight, Weight
from onnxruntime_ep_opencl.runtime.prepack import Prepacker

_PACKING_THREADS = min(8, os.cpu_count() or 1)  # more only wait for the driver and for fresh memory
_PACKING_BYTES = 384 << 20  # of weights in work at once, each of which needs a few temporary copies
type Uploaded = dict[Hashable, DeviceBuffer]


def _nbytes(buffer: Buffer) -> int:
    return ix.static(buffer.nbytes)


def _packing_threads(largest_first: Sequence[Buffer]) -> int:
    totals = itertools.accumulate(map(_nbytes, largest_first[:_PACKING_THREADS]))
    return max(2, sum(total <= _PACKING_BYTES for total in totals))


def _write_in_place(array: np.ndarray, buffer: DeviceBuffer, queue: cl.CommandQueue) -> None:
    """Into memory that the device shares. The heap of each packing thread would keep a temporary copy's room."""
    flags: Any = cl.map_flags.WRITE_INVALIDATE_REGION
    try:
        mapped: Any = cl.enqueue_map_buffer(
            queue, buffer.allocation.buffer, flags, 0, (array.nbytes,), np.dtype(np.uint8)
        )[0]
        try:
            mapped.view(array.dtype).reshape(array.shape)[...] = array
        finally:
            mapped.base.release(queue).wait()
    except cl.Error as error:
        raise DriverError("an upload", error.code) from None


class DeviceWeights:
    """One thread at a time may add to them."""

    def __init__(self) -> None:
        self._buffers: Uploaded = {}

    def upload(self, wanted: Mapping[Buffer, AnyWeight], context: ExecutionContext) -> Uploaded:
        """Send the missing ones that the host packs."""
        uploading = threading.Lock()

        def send(weight: Weight) -> DeviceBuffer:
            array = weight.make()
            buffer = DeviceBuffer(context.queue.device, array.nbytes)
            if array.size and not context.transfers.is_staged:
                _write_in_place(array, buffer, context.side_queue.opencl)
            elif array.size:
                array = np.ascontiguousarray(array)
                with uploading:
                    context.transfers.upload(array, buffer.allocation.pointer)
                    context.queue.issue()
            return buffer

        missing = {b: w for b, w in wanted.items() if isinstance(w, Weight) and w.key not in self._buffers}
        order = sorted(missing, key=_nbytes, reverse=True)  # so that no long one starts last
        sent = map_on_threads(send, [missing[buffer] for buffer in order], _packing_threads(order))
        return {missing[buffer].key: memory for buffer, memory in zip(order, sent, strict=True)}

    def complete(
        self,
        wanted: Mapping[Buffer, AnyWeight],
        new: Uploaded,
        programs: Mapping[str, cl.Program],
        context: ExecutionContext,
    ) -> dict[Buffer, Allocation]:
        """After `upload`, pack the rest on the device, and keep them all once they are there for every queue to see."""
        packer = Prepacker(context, programs)
        for buffer, weight in wanted.items():
            if isinstance(weight, PrepackedWeight) and weight.key not in self._buffers and weight.key not in new:
                new[weight.key] = packed = DeviceBuffer(context.queue.device, _nbytes(buffer))
                packer.fill(packed, weight)
        if new:
            context.transfers.wait()
            self._buffers.update(new)
        return {buffer: self._buffers[weight.key].allocation for buffer, weight in wanted.items()}

    def release_except(self, keys: Container[Hashable]) -> None:
        """The memory itself goes with the last plan and the last command that use it."""
        self._buffers = {key: buffer for key, buffer in self._buffers.items() if key in keys}
