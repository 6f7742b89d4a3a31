"""Lets nodes on the CPU read and write the device tensors that a caller passes to a session made for host tensors.

ONNX Runtime neither copies nor checks the inputs and bound outputs of such a session, and it does not show them to a
provider. So for the length of a run, each device tensor that could be one gets a mirror: a copy at its own address.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.common import pages
from onnxruntime_ep_opencl.device.copies import to_array, write_into
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.device.memory import DeviceTensor
from onnxruntime_ep_opencl.partition.graph.errors import InputError
from onnxruntime_ep_opencl.partition.graph.extract import values_read
from onnxruntime_ep_opencl.plugin import allocator
from onnxruntime_ep_opencl.plugin.abi import EP_NAME
from onnxruntime_ep_opencl.plugin.allocator import Allocation
from onnxruntime_ep_opencl.plugin.device_memory import buffer_of
from onnxruntime_ep_opencl.plugin.values import host_bytes
from onnxruntime_ep_opencl.plugin.wrapping_op import WrappingOp

if TYPE_CHECKING:
    from onnxruntime_ep_opencl.plugin.compute import CustomOp

_BYTE = np.dtype(np.uint8)
_lock = threading.RLock()
_mirrors: dict[Allocation, _Mirror | _Tripwire] = {}


@dataclass(frozen=True)
class Port:
    """An input or output of a model. ONNX Runtime refuses a tensor that does not fit it."""

    name: str | None
    dtype: np.dtype
    shape: tuple[int | None, ...] | None

    @classmethod
    def of(cls, value: ir.Value) -> Port:
        assert value.dtype is not None
        sizes = None if value.shape is None else tuple(size if isinstance(size, int) else None for size in value.shape)
        return cls(value.name, value.dtype.numpy(), sizes or None)

    def may_hold(self, allocation: Allocation) -> bool:
        if allocation.form is None:
            return True
        dtype, shape = allocation.form
        if dtype != self.dtype or self.shape is None:
            return dtype == self.dtype
        return len(shape) == len(self.shape) and all(a in (b, None) for a, b in zip(self.shape, shape, strict=True))


@dataclass(eq=False)
class CpuPorts:
    """The inputs and outputs of a model that nodes on the CPU touch."""

    ports: set[Port] = field(default_factory=set)
    shares_outputs: bool = False
    """Whether a custom op touches one of those outputs too."""
    _opened: dict[int, list[_Mirror | _Tripwire]] = field(default_factory=dict)
    """By the thread of each run."""

    @classmethod
    def of(cls, graph: ir.Graph, on_device: set[ir.Node]) -> CpuPorts:
        touched: dict[bool, set[ir.Value]] = {True: set(), False: set()}
        for node in graph:
            read = () if node.op_type in ("Shape", "Size") else values_read(node)
            # A custom op of an earlier offer has the provider's name as its domain.
            touched[node in on_device or node.domain == EP_NAME].update(read, node.outputs)
        on_cpu = touched[False] & {*graph.inputs, *graph.outputs}
        numeric = [value for value in on_cpu if value.dtype not in (None, ir.DataType.UNDEFINED, ir.DataType.STRING)]
        return cls({*map(Port.of, numeric)}, any(value.producer() for value in on_cpu & touched[True]))

    def start_run(self) -> None:
        self.end_run()  # in case the last one was interrupted
        opened = self._opened[threading.get_ident()] = []
        for allocation in [*allocator.allocations.values()]:
            port = next((port for port in self.ports if port.may_hold(allocation)), None)
            if port and allocation.nbytes and allocator.retain(allocation):
                try:
                    opened.append(_open(allocation))
                except Exception as error:
                    allocator.release(allocation)
                    self.end_run()
                    problem = f"a node on the CPU uses {port.name!r}, and a device tensor that fits it must be dropped"
                    raise InputError(f"{problem}: {error}") from error

    def end_run(self) -> None:
        if opened := self._opened.pop(threading.get_ident(), None):
            _close(opened)


class _Mirror:
    def __init__(self, allocation: Allocation) -> None:
        self.allocation, self.runs = allocation, 0
        self._tensor = DeviceTensor(buffer_of(allocation, None), 0, (allocation.nbytes,), _BYTE)
        self._agreed = to_array(self._tensor)
        """What both copies last held."""
        _commit(allocation)
        self._host = np.frombuffer(host_bytes(allocation.address, allocation.nbytes), _BYTE)
        self._host[:] = self._agreed

    def store(self) -> None:
        if not np.array_equal(self._host, self._agreed):
            self._agreed = self._host.copy()
            write_into(self._tensor, self._agreed)

    def load(self) -> None:
        if not np.array_equal(current := to_array(self._tensor), self._agreed):
            self._host[:] = self._agreed = current


class _Tripwire:
    """For a tensor whose device was retired or lost. Only a run that touches it fails."""

    def __init__(self, allocation: Allocation, device: Device) -> None:
        self.allocation, self.runs, self._device = allocation, 0, device
        _commit(allocation)

    def store(self) -> None:
        if pages.may_be_touched(self.allocation.address, self.allocation.nbytes):
            self._device.check_usable()

    def load(self) -> None:
        pass


def _commit(allocation: Allocation) -> None:
    if not pages.commit(allocation.address, allocation.nbytes):
        raise MemoryError(f"the host has no room for {allocation.nbytes:,} bytes")


def _open(allocation: Allocation) -> _Mirror | _Tripwire:
    with _lock:
        if mirror := _mirrors.get(allocation):
            mirror.load()
        elif allocation.buffer is not None and allocation.buffer.device.closed:
            mirror = _mirrors[allocation] = _Tripwire(allocation, allocation.buffer.device)
        else:
            mirror = _mirrors[allocation] = _Mirror(allocation)
        mirror.runs += 1
        return mirror


def _close(opened: list[_Mirror | _Tripwire]) -> None:
    with _lock:
        try:
            for mirror in opened:
                mirror.store()
        finally:
            for mirror in opened:
                mirror.runs -= 1
                if not mirror.runs:
                    del _mirrors[mirror.allocation]
                    pages.decommit(mirror.allocation.address, mirror.allocation.nbytes)
                allocator.release(mirror.allocation)


class MirroredOp(WrappingOp):
    """A custom op that reads what a node on the CPU has written to a bound output, or writes what one will read."""

    def __init__(self, op: CustomOp | WrappingOp) -> None:
        self._op = op
        super().__init__()

    def run(self, context: int) -> None:
        if not _mirrors:
            return self._op.run(context)
        with _lock:
            for mirror in _mirrors.values():
                mirror.store()
        self._op.run(context)
        with _lock:
            for mirror in _mirrors.values():
                mirror.load()

    def release(self) -> None:
        super().release()
        self._op.release()
