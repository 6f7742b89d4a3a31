"""How each input of a run reaches the kernels, and each output the caller."""

from collections.abc import Iterable, Sequence
from typing import TypeGuard

import numpy as np

from onnxruntime_ep_opencl.device.memory import DeviceBuffer, DeviceTensor, HostArray, Tensor
from onnxruntime_ep_opencl.device.transfers import MOST_SHARED, SHARED_LIMIT
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Buffer
from onnxruntime_ep_opencl.partition.plan.plan import Plan
from onnxruntime_ep_opencl.partition.scheduler.upload_overlap import LEAST_BYTES

type Loans = dict[Buffer, DeviceBuffer | HostArray]
_LEAST_IN_PLACE_BYTES = 4 << 10  # a smaller copy takes less time than preparing a run's calls anew


def _is_worth_working_in(tensor: Tensor) -> TypeGuard[np.ndarray]:
    if not isinstance(tensor, np.ndarray) or tensor.nbytes < _LEAST_IN_PLACE_BYTES:
        return False
    return tensor.flags.c_contiguous and tensor.flags.aligned


def _apart_from(array: HostArray, others: Iterable[HostArray]) -> bool:
    """NumPy's own test of overlap lets go of Python's lock."""
    start, end = array.address, array.end
    return not [other for other in others if other.address < end and start < other.end]


class IOBinding:
    """Kernels use `borrowed` memory as it is, and `shared` arrays in pinned memory. The rest is copied."""

    def __init__(self, plan: Plan, inputs: Sequence[Tensor], targets: Sequence[Tensor], may_overlap: bool) -> None:
        self.borrowed: Loans = {}
        self.shared_in: dict[Buffer, np.ndarray] = {}
        self.shared_out: dict[Buffer, np.ndarray] = {}
        self.copied_in: list[tuple[Buffer, Tensor]] = []
        self.copied_out: list[tuple[Buffer, Tensor]] = []
        self.in_place_inputs = self.in_place_outputs = 0
        """How many of the `borrowed` are host arrays."""
        self.reaches_host = False
        """Whether any output does."""
        self.batch: np.ndarray | None = None
        """The input of the plan's upload overlap, if it is worth sending while the kernels start."""
        if plan.overlap and may_overlap:
            source = next(inputs[number] for number, buffer in plan.inputs if buffer is plan.overlap.input)
            self.batch = source if isinstance(source, np.ndarray) and source.nbytes >= LEAST_BYTES else None
        self.shares = plan.takes_addresses and self.batch is None and len(inputs) + len(targets) <= MOST_SHARED
        shareable = plan.streamed if self.shares else ()
        in_host = plan.works_in_host_arrays
        written = {n: HostArray(t) for n, t in enumerate(targets) if isinstance(t, np.ndarray)} if in_host else {}
        for number, buffer in plan.inputs:
            source = inputs[number]
            if type(source) is DeviceTensor and not source.offset_bytes:
                self.borrowed[buffer] = source.buffer
            elif buffer in shareable and isinstance(source, np.ndarray) and 0 < source.nbytes <= SHARED_LIMIT:
                self.shared_in[buffer] = source
            elif in_host and _is_worth_working_in(source) and _apart_from(lent := HostArray(source), written.values()):
                self.borrowed[buffer] = lent
                self.in_place_inputs += 1
            elif source.nbytes and not (plan.overlap and buffer is plan.overlap.input and self.batch is not None):
                self.copied_in.append((buffer, source))
        # No copy can be made from a host array, as a second output of the same values would need.
        may_write = in_host and plan.is_last and len({e.buffer for e in plan.exports}) == len(targets)
        for number, (export, target) in enumerate(zip(plan.exports, targets, strict=True)):
            buffer = export.buffer
            is_free = buffer not in plan.inherited and buffer not in self.borrowed
            if is_free and type(target) is DeviceTensor and not target.offset_bytes:
                self.borrowed[buffer] = target.buffer
            elif buffer in shareable and isinstance(target, np.ndarray) and 0 < target.nbytes <= SHARED_LIMIT:
                self.shared_out[buffer], self.reaches_host = target, True
            elif may_write and is_free and _is_worth_working_in(target):
                self.borrowed[buffer], self.reaches_host = written[number], True
                self.in_place_outputs += 1
            elif target.nbytes:
                self.copied_out.append((buffer, target))
                self.reaches_host |= isinstance(target, np.ndarray)
