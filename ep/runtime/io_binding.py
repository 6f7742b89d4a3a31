"""How each input of a run reaches the kernels, and each output the caller."""

from collections.abc import Iterable, Sequence
from itertools import compress, repeat
from operator import and_, not_
from typing import Any, TypeGuard

import numpy as np

from onnxruntime_ep_opencl.device.memory import DeviceBuffer, HostArray, Tensor
from onnxruntime_ep_opencl.device.transfers import CHEAP_COPY_BYTES, MOST_SHARED, SHARED_LIMIT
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
        sources = list(map(inputs.__getitem__, plan.input_numbers))
        other_inputs = self._borrow(plan.input_buffers, sources, repeat(True))
        other_outputs = self._borrow(plan.export_buffers, targets, plan.free_exports)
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
            source = sources[plan.input_buffers.index(plan.overlap.input)]
            self.batch = source if isinstance(source, np.ndarray) and source.nbytes >= LEAST_BYTES else None
        self.shares = plan.takes_addresses and self.batch is None and len(other_inputs + other_outputs) <= MOST_SHARED
        shareable = plan.streamed if self.shares else ()
        in_host = plan.works_in_host_arrays
        written = [HostArray(t) for t in targets if isinstance(t, np.ndarray)] if in_host else []
        for buffer, source in other_inputs:
            # Working in an input makes the run wait, as it does anyway for an output on the host.
            may_read = in_host and (written or source.nbytes > CHEAP_COPY_BYTES)
            if buffer in shareable and isinstance(source, np.ndarray) and 0 < source.nbytes <= SHARED_LIMIT:
                self.shared_in[buffer] = source
            elif may_read and _is_worth_working_in(source) and _apart_from(lent := HostArray(source), written):
                self.borrowed[buffer] = lent
                self.in_place_inputs += 1
            elif source.nbytes and not (plan.overlap and buffer is plan.overlap.input and self.batch is not None):
                self.copied_in.append((buffer, source))
        # No copy can be made from a host array, as a second output of the same values would need.
        may_write = in_host and plan.is_last and len(set(plan.export_buffers)) == len(targets)
        for buffer, target in other_outputs:
            if buffer in shareable and isinstance(target, np.ndarray) and 0 < target.nbytes <= SHARED_LIMIT:
                self.shared_out[buffer], self.reaches_host = target, True
            elif may_write and buffer not in plan.inherited and _is_worth_working_in(target):
                self.borrowed[buffer], self.reaches_host = HostArray(target), True
                self.in_place_outputs += 1
            elif target.nbytes:
                self.copied_out.append((buffer, target))
                self.reaches_host |= isinstance(target, np.ndarray)

    def _borrow(
        self, buffers: Sequence[Buffer], tensors: Sequence[Tensor], are_free: Iterable[bool]
    ) -> list[tuple[Buffer, Tensor]]:
        """Device tensors, of which a decoder has dozens, and so with no loop in Python. Returns the others."""
        lent: list[Any] = list(map(getattr, tensors, repeat("leads"), repeat(None)))
        taken = list(map(and_, map(bool, lent), are_free))
        self.borrowed.update(compress(zip(buffers, lent, strict=True), taken))
        return list(compress(zip(buffers, tensors, strict=True), map(not_, taken)))
