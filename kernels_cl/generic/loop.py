"""A loop whose body is so small that one work-group takes an iteration in less time than a launch would."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.codegen.emitter import runs_as_vectors
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import innermost, lane_of, vector_width
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Expr, Store
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import unflatten
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

MOST_ITERATIONS = 4096
"""In one launch."""


@dataclass(frozen=True)
class Phase:
    """A store for each position in `shape`. On a CPU they are made in order."""

    shape: Sequence[Index]
    store: Callable[[Sequence[Index]], Store]


def iteration_variable() -> ix.Var:
    """It counts the iterations of one launch. After the last, it is their number."""
    return ix.Var(MOST_ITERATIONS + 1, "iteration")


def work_items(profile: Profile) -> int:
    return 1 if profile.is_cpu else profile.group_size


def loop_kernel(
    iteration: ix.Var,
    iterations: Index,
    goes_on: Expr,
    before: Sequence[Phase],
    body: Sequence[Phase],
    after: Sequence[Phase],
    profile: Profile,
) -> Kernel:
    builder, numbers = KernelBuilder(profile), itertools.count()

    def define(phase: Phase, width: int) -> tuple[str, Index]:
        item, lane = ix.Var(ix.product(phase.shape) // width, "item"), lane_of(width)
        store = phase.store(unflatten(item * width + lane, phase.shape))
        if width > 1 and not runs_as_vectors(store.value):
            return define(phase, 1)
        builder.store_hook(name := f"phase{next(numbers)}", [iteration, item], [], [store], lane)
        return name, item.extent

    def hooks(phases: Sequence[Phase]) -> list[tuple[str, Index]]:
        filled = [phase for phase in phases if 0 not in phase.shape]
        return [define(p, vector_width(innermost(p.shape), profile) if profile.is_cpu else 1) for p in filled]

    builder.load_hook("goes_on", [], goes_on)
    parts: dict[str, Any] = {"before": hooks(before), "body": hooks(body), "after": hooks(after)}
    kernel = builder.build("generic/loop", 1, work_items(profile), "loop", "none", iterations=iterations, **parts)
    # With it, a compiler may keep a value across a barrier although another work-item has changed it.
    return replace(kernel, code=f"#define restrict\n{kernel.code}")
