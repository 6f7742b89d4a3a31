"""A plan on the device: kernels whose arguments stay set, so that a warm run only enqueues."""

from __future__ import annotations

import operator
import struct
import sys
import weakref
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.common.threads import map_on_threads
from onnxruntime_ep_opencl.compiler.programs import build_programs
from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.device.addresses import FINDER
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.device.memory import DeviceBuffer
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import TAKES_ADDRESSES
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Buffer
from onnxruntime_ep_opencl.partition.plan.plan import Plan
from onnxruntime_ep_opencl.runtime.arena import Arena
from onnxruntime_ep_opencl.runtime.micro_batches import MicroBatch, micro_batches_of

_MOST_ELEMENTS = 2**31 - 2**20  # kernels index with 32 bits, and tiles reach a little past the end
_POINTER_BYTES = driver.ffi.sizeof("uintptr_t")


@lru_cache(maxsize=16)
def _packed(scalars: tuple[int, ...]) -> bytes:
    return struct.pack(f"{len(scalars)}q", *scalars)


class Executable:
    def __init__(self, plan: Plan, parent: Executable | None, device: Device, arena: Arena, options: Options) -> None:
        self.plan, self.parent = plan, parent
        self.depth: int = parent.depth + 1 if parent else 0
        self._device, self._arena, self._queue = device, arena, device.queue.int_ptr
        mark, helpers = (TAKES_ADDRESSES, [FINDER]) if plan.takes_addresses else ("", [])
        sources = [*(mark + kernel.source for kernel in plan.kernels), *plan.packers, *helpers]
        jobs: list[Any] = [
            partial(build_programs, device, sources, options),
            partial(arena.upload_weights, plan.weights),
        ]
        programs = dict(zip(sources, map_on_threads(operator.call, jobs, len(jobs))[0], strict=True))
        weights = arena.weights(plan.weights, programs)
        self.kernels = [driver.kernel_of(programs[mark + kernel.source]) for kernel in plan.kernels]
        self._finder = programs.get(FINDER)
        self._handles = [kernel.int_ptr for kernel in self.kernels]
        self._items = [driver.ffi.new("size_t *") for _ in self.kernels]
        self._group_sizes = [driver.ffi.new("size_t *", kernel.group_size) for kernel in plan.kernels]
        self._users: dict[Buffer, list[tuple[int, int]]] = {}
        for handle, kernel in zip(self._handles, plan.kernels, strict=True):
            for place, buffer in enumerate(kernel.buffers):
                self._users.setdefault(buffer, []).append((handle, place))
        self.handles: dict[Buffer, int] = {}
        """The OpenCL handle behind each buffer in the current run."""
        self._on_host: dict[Buffer, int] = {}
        self._homes: dict[Buffer, DeviceBuffer] = dict(weights)
        self._borrowed: set[Buffer] = set()
        self._on_loan: dict[Buffer, DeviceBuffer] = {}
        """The caller's and the parent's memory, which is held only during a run."""
        self._last_homes: dict[Buffer, weakref.ref[DeviceBuffer]] = {}
        self._arguments(weights.values())  # found in one go
        for buffer, memory in weights.items():
            self._point_at(buffer, memory)
        self._sizes: Any = None
        self._version = -1
        self._scalars: list[Any] = [()] * len(self.kernels)
        self._active: list[int] = []
        """The kernels that have any work at these sizes."""
        self._groups: Sequence[int] = ()
        self._slot_bytes = [0] * len(plan.slots)
        self._calls: list[tuple] = []
        self._micro_batches: list[MicroBatch] | None = None
        self.shapes: Sequence[tuple[int, ...]] = ()
        """Of the plan's exports."""

    def bind(self, sizes: Any) -> None:
        """Prepare for a run, given what `Plan.sizes` gave for it."""
        if sizes is not self._sizes:
            self._sizes = None
            self._resize(*sizes)
            self._sizes = sizes

    def place(self, borrowed: dict[Buffer, DeviceBuffer], on_host: Iterable[Buffer]) -> None:
        """Give each buffer its memory for this run. The `borrowed` ones get the caller's, and need no slot."""
        if self._version != self._arena.version or {*borrowed, *on_host} != self._borrowed:
            self._version, self._borrowed = -1, {*borrowed, *on_host}
            self._place_buffers()
        for buffer, memory in borrowed.items():
            self._point_at(buffer, memory)
        self._on_loan = borrowed.copy()
        if self.parent:
            for buffer in self.plan.inherited:
                if buffer in self.parent.handles:
                    self._on_loan[buffer] = memory = self.parent.memory(buffer)
                    self._point_at(buffer, memory)

    def point_at_host(self, buffer: Buffer, address: int) -> None:
        """Let the kernels use pinned host memory for one of the buffers that `place` was told are `on_host`."""
        if self._on_host.get(buffer) != address:
            self._point(buffer, address)
            self._on_host[buffer] = address

    def _resize(
        self, groups: Sequence[int], scalars: Any, slots: Any, elements: Any, shapes: Any, overlap: Any
    ) -> None:
        if max(elements, default=0) > _MOST_ELEMENTS:
            raise MemoryError(f"a tensor has {max(elements):,} elements, and the limit is {_MOST_ELEMENTS:,}")
        self.shapes, self._overlap_sizes, self._micro_batches = shapes, overlap, None
        if groups != self._groups:
            self._groups, self._calls = (), []
            self._active = [number for number, count in enumerate(groups) if count > 0]
            for number in self._active:
                items, size = self._items[number], self._group_sizes[number]
                items[0] = groups[number] * size[0]
                self._calls.append((self._queue, self._handles[number], 1, driver.ffi.NULL, items, size, 0, 0, 0))
            self._groups = groups
        current = self._scalars
        for number in [number for number in self._active if scalars[number] != current[number]]:
            current[number], packed = None, _packed(scalars[number])
            place = len(self.plan.kernels[number].buffers)
            driver.check(driver.set_argument(self._handles[number], place, len(packed), packed), "setting sizes")
            current[number] = scalars[number]
        needed = list(map(max, slots))
        if any(map(int.__gt__, needed, self._slot_bytes)):
            self._version = -1
        self._needed_bytes = needed

    def _place_buffers(self) -> None:
        for number, (buffers, nbytes) in enumerate(zip(self.plan.slots, self._needed_bytes, strict=True)):
            if self._borrowed.issuperset(buffers):
                self._slot_bytes[number] = sys.maxsize
                continue
            memory = self._arena.slot((self.depth, number), nbytes)
            self._slot_bytes[number] = memory.nbytes
            for buffer in buffers:
                if buffer not in self._borrowed:
                    self._house(buffer, memory)
        for buffer in self.plan.zeroed:
            assert isinstance(buffer.nbytes, int)
            if buffer not in self._borrowed:
                self._house(buffer, self._arena.slot(buffer, buffer.nbytes, zeroed=True))
        self._version = self._arena.version

    def _house(self, buffer: Buffer, memory: DeviceBuffer) -> None:
        self._point_at(buffer, memory)
        self._homes[buffer] = memory

    def _point_at(self, buffer: Buffer, memory: DeviceBuffer) -> None:
        last = self._last_homes.get(buffer)
        if last is None or last() is not memory:
            self.handles[buffer] = memory.handle.int_ptr
            self._point(buffer, *self._arguments([memory]))
            self._last_homes[buffer] = weakref.ref(memory)

    def _arguments(self, memories: Iterable[DeviceBuffer]) -> list[int]:
        handles = [memory.handle for memory in memories]
        return self._device.addresses.of(handles, self._finder) if self._finder else [h.int_ptr for h in handles]

    def _point(self, buffer: Buffer, argument: int) -> None:
        self._last_homes.pop(buffer, None)
        self._on_host.pop(buffer, None)
        value = driver.ffi.new("uintptr_t *", argument)
        for handle, place in self._users.get(buffer, ()):
            driver.check(driver.set_argument(handle, place, _POINTER_BYTES, value), "setting a buffer")

    def memory(self, buffer: Buffer) -> DeviceBuffer:
        return self._on_loan.get(buffer) or self._homes[buffer]

    def give_back(self) -> None:
        self._on_loan.clear()

    def launches(self) -> list[tuple[int, int]]:
        """Each launch of this run: its number in the plan, and its work-groups."""
        return [(number, self._groups[number]) for number in self._active]

    def micro_batches(self) -> list[MicroBatch]:
        if self._micro_batches is None:
            self._micro_batches = micro_batches_of(self.plan.kernels, self._groups, *self._overlap_sizes)
        return self._micro_batches

    def enqueue_micro_batch(self, micro_batch: MicroBatch) -> None:
        for number, start, end in micro_batch.launches:
            size = self._group_sizes[number]
            offset, items = (driver.ffi.new("size_t *", groups * size[0]) for groups in (start, end - start))
            driver.check(driver.launch(self._queue, self._handles[number], 1, offset, items, size, 0, 0, 0), "a launch")

    def enqueue(self, skipped: int = 0) -> int:
        """Returns the number of launches."""
        launch, calls, flush_every = driver.launch, self._calls[skipped:], self._device.profile.flush_every
        if not flush_every:
            for call in calls:
                if status := launch(*call):
                    raise driver.DriverError("a launch", status)
            return len(calls)
        for number, call in enumerate(calls, 1):
            driver.check(launch(*call), "a launch")
            if number % flush_every == 0:
                driver.flush(self._queue)
        return len(calls)
