"""Runs with a key-value cache that lies in host memory and is both the past and the present, as GenAI keeps it.

The positions in use go to the device for every run, because the program may have changed them. The new ones come back.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pyopencl as cl

from onnxruntime_ep_opencl.common import tracing
from onnxruntime_ep_opencl.common.cpu_provider import cpu_options, cpu_session
from onnxruntime_ep_opencl.common.interrupts import interrupt_in, pop_or_none
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.common.threads import uninterrupted
from onnxruntime_ep_opencl.device.contexts import ExecutionContext, pool_of
from onnxruntime_ep_opencl.device.copies import to_array
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.device.memory import DeviceBuffer, DeviceTensor, Tensor
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.partition.frontend.support import in_place_pairs
from onnxruntime_ep_opencl.partition.graph.kv_caches import KVCaches, probe_kv_caches
from onnxruntime_ep_opencl.runtime.executor import Executor, PlaceOutputs

_GROWTH = 1.25
_LONG_ROW_BYTES = 128 << 10  # shorter rows are joined on the host, which costs less than a call for each
type _Pairs = Sequence[tuple[np.ndarray, DeviceTensor]]


def executor_for(model: ir.Model, device: Device, options: Options, profile: Profile) -> Executor:
    """The model becomes the executor's own."""
    if caches := probe_kv_caches(model, in_place_pairs(model.graph)):
        return _DecoderExecutor(model, device, options, profile, caches)
    return Executor(model, device, options, profile)


class _DecoderExecutor(Executor):
    def __init__(self, model: ir.Model, device: Device, options: Options, profile: Profile, caches: KVCaches) -> None:
        super().__init__(model, device, options, profile)
        self._caches = caches
        self._first_past = next(iter(caches.pasts.values()))
        self._idle: list[dict[int, DeviceBuffer]] = []
        """Room for the caches of one run each. Nothing is assumed about what it holds."""
        self._no_tokens = np.empty(0)

    def run(
        self, inputs: Sequence[Tensor], place: PlaceOutputs, is_terminated: Callable[[], bool] | None = None
    ) -> None:
        on_device: dict[int, DeviceTensor] = {}
        tokens = 0

        def place_and_measure(numbers: Sequence[int], shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
            nonlocal tokens
            tokens, numbers = shapes[-1][0], numbers[:-1]  # the last output is the probe
            if not on_device:
                return [*place(numbers, shapes[:-1]), self._no_tokens]
            others = tuple(number for number in numbers if number not in on_device)
            placed = dict(zip(others, place(others, [shapes[number] for number in others]), strict=True)) | on_device
            return [*map(placed.__getitem__, numbers), self._no_tokens]

        shortest, total = self._lengths(inputs) if type(inputs[self._first_past]) is np.ndarray else (0, 0)
        if not (shared := total and self._shared(inputs, place, total)):
            return super().run(inputs, place_and_measure, is_terminated)
        room, inputs = pop_or_none(self._idle) or {}, list(inputs)
        for number, cache in shared.items():
            inputs[self._caches.pasts[number]] = on_device[number] = self._room_for(cache[:, :, :total], room, number)
        pairs, pool = [(shared[number], on_device[number]) for number in shared], pool_of(self.device)
        pool.run(None, _upload, pairs)
        super().run(inputs, place_and_measure, is_terminated)
        pool.run(None, _download, pairs, max(shortest - tokens, 0))
        self._idle.append(room)

    def close(self) -> None:
        super().close()
        self._idle.clear()

    @cached_property
    def _lengths_session(self) -> ort.InferenceSession:
        options = cpu_options()
        options.intra_op_num_threads = 1
        return uninterrupted(lambda: cpu_session(self._caches.lengths, options))

    def _lengths(self, inputs: Sequence[Tensor]) -> tuple[int, int]:
        """Of the shortest text, and the total. Zeros if they make no sense, which the run itself then reports."""
        session = self._lengths_session
        feeds = {name: to_array(inputs[number]) for name, number in self._caches.length_inputs.items()}
        try:
            last_positions, total = session.run(None, feeds)
            return int(last_positions.min()) + 1, max(total.item(), 0)
        except Exception as error:  # ONNX Runtime's errors have no narrower base
            if interrupt_in(error):
                raise
            return 0, 0

    def _shared(self, inputs: Sequence[Tensor], place: PlaceOutputs, total: int) -> dict[int, np.ndarray]:
        """By output, the caches that it writes over. Only a past that has room gives the present its shape."""
        roomy = {
            number: past
            for number, source in self._caches.pasts.items()
            if isinstance(past := inputs[source], np.ndarray)
            and past.ndim == 4
            and past.size
            and past.shape[2] >= total
        }
        presents = place(tuple(roomy), [past.shape for past in roomy.values()])
        return {
            number: past
            for (number, past), present in zip(roomy.items(), presents, strict=True)
            if present is past or (isinstance(present, np.ndarray) and present.ctypes.data == past.ctypes.data)
        }

    def _room_for(self, used: np.ndarray, room: dict[int, DeviceBuffer], number: int) -> DeviceTensor:
        device = self.device
        if number not in room or not used.nbytes <= room[number].nbytes <= 4 * used.nbytes:
            room.pop(number, None)
            spare = min(math.ceil(used.nbytes * _GROWTH), device.info.max_allocation_bytes)
            room[number] = DeviceBuffer(device, max(used.nbytes, spare))
        return DeviceTensor(room[number], 0, used.shape, used.dtype)


def _upload(context: ExecutionContext, pairs: _Pairs) -> None:
    for cache, tensor in pairs:
        used, pointer = cache[:, :, : tensor.shape[2]], context.queue.use(tensor.buffer)
        row_bytes = used[0, 0].nbytes
        rows = [used] if row_bytes < _LONG_ROW_BYTES else [head for text in used for head in text]
        for number, row in enumerate(rows):
            context.transfers.upload(row, pointer, number * row_bytes)
    context.queue.submit()
    tracing.count(uploads=len(pairs))


def _download(context: ExecutionContext, pairs: _Pairs, first: int) -> None:
    """The positions from `first` on. The events are kept because pyopencl waits for one that is dropped."""
    queue, events = context.queue, []
    for _, tensor in pairs:
        queue.use(tensor.buffer)
    queue.wait()
    for cache, tensor in pairs:
        (batch, heads, total, _), (_, pitch, step, _) = tensor.shape, cache.strides
        rectangle: dict[str, Any] = {
            "buffer_origin": (first * step, 0),
            "host_origin": (first * step, 0),
            "region": ((total - first) * step, batch * heads),
            "buffer_pitches": (total * step,),
            "host_pitches": (pitch,),
        }
        source = tensor.buffer.allocation.buffer
        events.append(cl.enqueue_copy(queue.opencl, cache.view(np.uint8), source, is_blocking=False, **rectangle))
    queue.wait()
    tracing.count(downloads=len(pairs), waits=1)
