"""A plan in one execution context: kernels whose arguments stay set, so that a warm run only issues prepared calls."""

from __future__ import annotations

import struct
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from ctypes import addressof, byref, c_size_t, sizeof
from functools import lru_cache
from itertools import compress
from typing import Any, cast

import pyopencl as cl

from onnxruntime_ep_opencl.device import command_buffers, driver
from onnxruntime_ep_opencl.device.contexts import ExecutionContext
from onnxruntime_ep_opencl.device.images import image_of
from onnxruntime_ep_opencl.device.memory import Allocation, DeviceBuffer, HostArray, Pointer
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Buffer
from onnxruntime_ep_opencl.partition.plan.plan import Plan
from onnxruntime_ep_opencl.runtime.io_binding import Loans
from onnxruntime_ep_opencl.runtime.micro_batches import micro_batches_of
from onnxruntime_ep_opencl.runtime.pacing import Pace
from onnxruntime_ep_opencl.runtime.parts import Part, cut
from onnxruntime_ep_opencl.runtime.recording import FEWEST_LAUNCHES, Recording

_MOST_ELEMENTS = 2**31 - 2**20  # kernels index with 32 bits, and tiles reach a little past the end
_WORD = sizeof(c_size_t)
_POINTER_BYTES = c_size_t(_WORD)


@lru_cache(maxsize=16)
def _packed(scalars: tuple[int, ...]) -> tuple[c_size_t, bytes]:
    return c_size_t(8 * len(scalars)), struct.pack(f"{len(scalars)}q", *scalars)


class BoundPlan:
    """An interrupt may end any method anywhere, so each marks what it changes as unknown until it has finished."""

    def __init__(
        self,
        plan: Plan,
        programs: Sequence[cl.Program],
        weights: Mapping[Buffer, Allocation],
        context: ExecutionContext,
    ) -> None:
        self.plan, self._weights = plan, weights
        self._queue, self._scratch = context.queue, context.scratch
        self._finder = context.address_finder if plan.takes_addresses else None
        self._kernels = driver.Kernels(programs)
        self._handles = self._kernels.handles
        self._group_sizes = (c_size_t * len(programs))(*(kernel.group_size for kernel in plan.kernels))
        self._items = (c_size_t * len(programs))()
        self._launch_calls = [self._launch(n, 0, addressof(self._items) + n * _WORD) for n in range(len(programs))]
        self._in_parts = [number for number, kernel in enumerate(plan.kernels) if kernel.parts]
        self._cuts: dict[int, tuple[int, int, int]] | None = {}
        self._parts: dict[int, list[Part]] = {}
        self._images: list[cl.Image] = []
        self._users: dict[Buffer, list[tuple[c_size_t, int]]] = {}
        for handle, kernel in zip(self._handles, plan.kernels, strict=True):
            for place, buffer in enumerate(kernel.buffers):
                if kernel.arguments[buffer] == kernel.image:
                    self._images.append(image := image_of(weights[buffer].buffer, buffer.dtype, ix.static(buffer.size)))
                    status = driver.set_argument(handle, place, _POINTER_BYTES, byref(c_size_t(image.int_ptr)))
                    driver.check(status, "setting an image")
                else:
                    self._users.setdefault(buffer, []).append((handle, place))
        self.pace, self.total_groups = Pace(), 0
        self.recording: Recording | None = None
        if self._queue.device.info.has_command_buffers and len(programs) >= FEWEST_LAUNCHES:
            self.recording = Recording()
            self._scratch.recordings.add(self.recording)
        self.version = 0
        """Changes with every size and argument."""
        self.last_pass: Any = None
        """Kept here by `replay`."""
        self.pointers: dict[Buffer, Pointer] = {}
        """The device memory behind each buffer in the current run."""
        self._on_host: dict[Buffer, int] = {}
        self._point_at({buffer: allocation.pointer for buffer, allocation in weights.items()})
        self.on_loan: Loans = {}
        """The caller's memory, which is held only during a run."""
        self.depth = 0
        """How many plans of the run still have tensors in scratch memory."""
        self._placed_for: tuple[Any, ...] | None = None
        self._slot_sizes: Any = None
        self._claimed_bytes: list[int] = []
        self._slot_order: list[int] = []
        self._sizes: Any = None
        self._scalars: list[Any] = [()] * len(programs)
        self._groups: Sequence[int] | None = None
        self.active: list[int] = []
        """The kernels that have any work at these sizes."""
        self.launches = b""
        """The calls that launch them."""
        self._stages: tuple[list[tuple[int, bytes]], int, Any] | None = None
        self.shapes: Sequence[tuple[int, ...]] = ()
        """Of the plan's exports."""
        self.ranges: Sequence[Sequence[tuple[int, int]]] = ()
        """Of its footprints."""

    def _launch(self, number: int, offset: int, items: int) -> bytes:
        group_size = addressof(self._group_sizes) + number * _WORD
        return driver.launch.call(self._queue.handle, self._handles[number].value, 1, offset, items, group_size)

    def launch_calls(self, numbers: Sequence[int]) -> list[bytes]:
        calls = [self._launch_calls[number] for number in numbers]
        if step := self._queue.device.profile.flush_every:
            calls[step - 1 :: step] = [call + self._queue.flush for call in calls[step - 1 :: step]]
        return calls

    def record(self) -> command_buffers.CommandBuffer:
        items, sizes = addressof(self._items), addressof(self._group_sizes)
        launches = [(self._handles[n].value, items + n * _WORD, sizes + n * _WORD) for n in self.active]
        return command_buffers.CommandBuffer(self._queue, launches)

    def resize(self, sizes: Any) -> None:
        """Prepare for a run, given what `Plan.sizes` gave for it."""
        if sizes is not self._sizes:
            self._sizes, self.version = None, self.version + 1
            self._resize(*sizes)
            self._sizes = sizes

    def _resize(
        self,
        groups: Sequence[int],
        scalars: Any,
        slots: Any,
        elements: Any,
        shapes: Any,
        overlap: Any,
        ranges: Any,
        limits: Any,
    ) -> None:
        if max(elements, default=0) > _MOST_ELEMENTS:
            raise MemoryError(f"a tensor has {max(elements):,} elements, and the limit is {_MOST_ELEMENTS:,}")
        self.shapes, self.ranges, self._overlap_sizes, self._stages = shapes, ranges, overlap, None
        if groups != self._groups:
            self._groups, self.total_groups = None, sum(groups)
            self._unsettle()
            active = [number for number, count in enumerate(groups) if count > 0]
            if active != self.active:
                self.active, self.launches = active, b"".join(self.launch_calls(active))
            self._items[:] = list(map(int.__mul__, groups, self._group_sizes))
            self._groups = groups
        if self._in_parts:
            self._cut_into_parts(groups, limits)
        current, kernels = self._scalars, self.plan.kernels
        if changed := [number for number in self.active if scalars[number] != current[number]]:
            self._unsettle()
        for number in changed:
            current[number] = None
            status = driver.set_argument(self._handles[number], len(kernels[number].buffers), *_packed(scalars[number]))
            driver.check(status, "setting sizes")
            current[number] = scalars[number]
        if slots != self._slot_sizes:
            self._slot_sizes, self._needed_bytes = None, list(map(max, slots))
            if any(map(int.__gt__, self._needed_bytes, self._claimed_bytes)):
                self._placed_for = None
            self._slot_sizes = slots

    def place(self, borrowed: Loans, on_host: Iterable[Buffer], parent: BoundPlan | None) -> None:
        """Give each buffer its memory for this run. The `borrowed` ones get the caller's, and need no slot."""
        scratch, elsewhere = self._scratch, {*borrowed, *on_host}
        self.depth = depth = parent.depth + 1 if parent else 0
        if self._placed_for != (scratch.version, scratch.claim, depth, elsewhere):
            self._placed_for, self.version = None, self.version + 1
            self._take_slots(elsewhere)
            self._placed_for = (scratch.version, scratch.claim, depth, elsewhere)
        self.on_loan = borrowed
        if parent and self.plan.inherited:
            inherited = {b: parent.pointers[b] for b in self.plan.inherited if b in parent.pointers}
            self.on_loan = borrowed | {b: parent.on_loan[b] for b in inherited if b in parent.on_loan}
            self._point_at(inherited)
        if not (loans := self.on_loan):
            return
        if self.plan.works_in_host_arrays:
            use = self._queue.use
            pointers = [lent if isinstance(lent, HostArray) else use(lent) for lent in loans.values()]
        else:
            pointers = self._queue.use_all(cast("Collection[DeviceBuffer]", loans.values()))
        if pointers != list(map(self.pointers.get, loans)):
            self._point_at(dict(zip(loans, pointers, strict=True)))

    def _take_slots(self, elsewhere: set[Buffer]) -> None:
        slots, needed, homes = self.plan.slots, self._needed_bytes, {}
        # A slot needs no room for a tensor of the caller's, such as a cache, that is used where it lies.
        copied = {*self.plan.input_buffers, *self.plan.export_buffers} - elsewhere
        places = [number + len(slots) * copied.isdisjoint(slot) for number, slot in enumerate(slots)]
        # Largest first in every plan, so that plans which share the scratch memory ask much the same of each slot.
        self._slot_order = self._slot_order or sorted(range(len(slots)), key=lambda n: needed[places[n]], reverse=True)
        self._claimed_bytes = [sys.maxsize] * len(needed)
        for rank, number in enumerate(self._slot_order):
            if not elsewhere.issuperset(slots[number]):
                place = places[number]
                pointer, self._claimed_bytes[place] = self._scratch.slot((self.depth, rank), needed[place])
                homes.update(dict.fromkeys(slots[number], pointer))
        for buffer in self.plan.zeroed:
            assert isinstance(buffer.nbytes, int)
            if buffer not in elsewhere:
                homes[buffer], _ = self._scratch.slot(buffer, buffer.nbytes, zeroed=True)
        self._point_at({buffer: pointer for buffer, pointer in homes.items() if buffer not in elsewhere})

    def _point_at(self, homes: Mapping[Buffer, Pointer]) -> None:
        known = self.pointers
        if moved := {buffer: pointer for buffer, pointer in homes.items() if known.get(buffer) is not pointer}:
            if self._finder:
                self._finder.look_up(moved.values())
            for buffer, pointer in moved.items():
                is_host = type(pointer) is HostArray
                self._set(buffer, pointer.address if self._finder or is_host else pointer.handle, is_host)
                known[buffer] = pointer

    def point_at_host(self, buffer: Buffer, address: int) -> None:
        """Let the kernels use pinned host memory for one of the buffers that `place` was told are `on_host`."""
        if self._on_host.get(buffer) != address:
            self._set(buffer, address)
            self._on_host[buffer] = address

    def _set(self, buffer: Buffer, argument: int, is_host: bool = False) -> None:
        self._unsettle()
        self.pointers.pop(buffer, None)
        self._on_host.pop(buffer, None)
        value = byref(c_size_t(argument))
        for handle, place in self._users.get(buffer, ()):
            if status := (
                driver.set_host_argument(handle, place, argument)
                if is_host
                else driver.set_argument(handle, place, _POINTER_BYTES, value)
            ):
                raise driver.DriverError("setting a buffer", status)

    def _cut_into_parts(self, groups: Sequence[int], limits: Sequence[tuple[int, int]]) -> None:
        """Each part is flushed, so that a watchdog times it alone."""
        has_work = map(groups.__getitem__, self._in_parts)
        cuts = {
            number: (groups[number], most, legs)
            for number, (most, legs) in compress(zip(self._in_parts, limits, strict=True), has_work)
            if groups[number] > most or legs > 1
        }
        if cuts == self._cuts:
            return
        self._unsettle()
        self._cuts, self.recording = None, None
        self._parts = {number: cut(*sizes, self._group_sizes[number]) for number, sizes in cuts.items()}
        for number in self._in_parts:
            handles = self._queue.handle, self._handles[number].value
            calls = [
                driver.launch.call(*handles, *part.range) + self._queue.flush for part in self._parts.get(number, ())
            ]
            self._launch_calls[number] = b"".join(calls) or self._launch(
                number, 0, addressof(self._items) + number * _WORD
            )
        self.launches, self._cuts = b"".join(self.launch_calls(self.active)), cuts

    def _unsettle(self) -> None:
        self.version += 1
        if self.recording:
            self.recording.discard()

    def launch_with_events(self, number: int, queue: cl.CommandQueue) -> list[cl.Event]:
        """One for each part."""
        whole = 1, 0, *(addressof(array) + number * _WORD for array in (self._items, self._group_sizes))
        kernel, event, events = self._handles[number].value, c_size_t(), []
        for nd_range in [part.range for part in self._parts.get(number, ())] or [whole]:
            driver.issue([driver.launch.call(queue.int_ptr, kernel, *nd_range, 0, 0, addressof(event))])
            events.append(cl.Event.from_int_ptr(event.value, False))
            if number in self._parts:
                queue.flush()
        return events

    def stages(self) -> tuple[list[tuple[int, bytes]], int]:
        """For upload overlap: each micro-batch's end and launches, and how many of the active kernels they launch."""
        if self._stages is None:
            assert self._groups is not None
            micro_batches = micro_batches_of(self.plan.kernels, self._groups, *self._overlap_sizes)
            stages, ranges, early = [], [], len(micro_batches[0].launches) if micro_batches else 0
            for micro_batch in micro_batches:
                calls = []
                for number, start, end in micro_batch.launches:
                    size = self._group_sizes[number]
                    ranges.append(span := (c_size_t * 2)(start * size, (end - start) * size))
                    calls.append(self._launch(number, addressof(span), addressof(span) + _WORD))
                stages.append((micro_batch.samples, b"".join(calls)))
            self._stages = stages, early, ranges
        return self._stages[:2]
