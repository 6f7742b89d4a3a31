"""A plan: a flat list of launches that ends in the graph's outputs, or in a read-back after which another begins."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Buffer
from onnxruntime_ep_opencl.partition.ir.loop import Region
from onnxruntime_ep_opencl.partition.scheduler.footprints import Footprint
from onnxruntime_ep_opencl.partition.scheduler.upload_overlap import UploadOverlap
from onnxruntime_ep_opencl.partition.scheduler.weights import AnyWeight


@dataclass(frozen=True, eq=False)
class Plan:
    """Unless the plan `is_last`, its exports are `read_backs` tensors for the host, then the operands of its `loop`."""

    kernels: Sequence[Kernel]
    launches: Sequence[tuple[Kernel, Sequence[str]]]
    """Each kernel, with the nodes that it computes."""
    takes_addresses: bool
    works_in_host_arrays: bool
    sizes: Callable[[Sequence[int]], Any]
    """Given the numbers of a run, None if it does not fit. Otherwise, in this order: each launch's groups, each
    launch's scalars, the bytes of the buffers in each slot and then the same without inputs and exports, the elements
    of each buffer, each export's shape, the samples and lines of the `overlap`, the ranges of each footprint, and the
    most groups and the legs of each kernel that has `parts`."""
    value_inputs: Sequence[int | None]
    """The inputs whose elements end the numbers of a run; None stands for the count of runs."""

    input_numbers: Sequence[int]
    """Of those that it reads."""
    input_buffers: Sequence[Buffer]
    footprints: Mapping[Buffer, Footprint]
    """Of the inputs that may be read only in part."""
    export_buffers: Sequence[Buffer]
    free_exports: Sequence[bool]
    """Whether each can be computed in the caller's memory: no earlier plan filled it, and no earlier export is it."""
    export_types: Sequence[np.dtype]
    weights: Mapping[Buffer, AnyWeight]
    packers: Set[str]
    """The sources that its weights need."""
    slots: Sequence[Sequence[Buffer]]
    """The buffers that take turns in each allocation."""
    zeroed: Sequence[Buffer]
    inherited: Set[Buffer]
    """What earlier plans of the run have filled."""
    streamed: Set[Buffer]
    """Buffers that are better left in host memory than copied, if they are small."""
    overlap: UploadOverlap | None

    checks_indices: bool
    errors: Sequence[str]
    """What each value of the error flag means, from 1."""
    is_last: bool
    read_backs: int
    loop: Region | None
