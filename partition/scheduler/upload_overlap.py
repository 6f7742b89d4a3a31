"""Upload overlap: the first launches of a plan work on some samples of a batch while the others still arrive."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Buffer, Expr, Store, walk
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index

LEAST_BYTES = 4 << 20
"""A smaller input has arrived before the extra launches are made."""
MICRO_BATCHES = 4
_MOST_STEPS = 12
_USUAL_BATCH = 32


@dataclass(frozen=True, eq=False)
class Sweep:
    """What a kernel does, in the order of its work-groups: for each of its `lines`, these loads and stores."""

    lines: Index
    accesses: Callable[[Index], tuple[Sequence[Expr], Sequence[Store]]]


@dataclass(frozen=True)
class UploadOverlap:
    input: Buffer
    samples: Index
    lines: Sequence[Index]
    """For each of its kernels, those of one sample."""


def fewest_samples(kernel: Kernel, lines: int) -> int:
    """That fill whole work-groups."""
    return kernel.block // math.gcd(kernel.block, lines)


def _by_sample(sweep: Sweep, samples: Index, lines: Index, arriving: set[Buffer]) -> set[Buffer] | None:
    """The buffers that are used sample by sample. None unless all samples are treated alike, each in its own share."""
    if lines * samples != sweep.lines:
        return None
    sample = ix.Var(samples)
    values, stores = sweep.accesses(sample * lines + ix.Var(lines))
    conditions = [store.condition for store in stores if store.condition is not None]
    places = [(store.buffer, store.offset) for store in stores]
    for node in walk(*values, *conditions, *(store.value for store in stores)):
        if node.op == "load" and node.attr in arriving:
            places.append((node.attr, node.args[0]))
        elif any(sample in ix.free_in(arg) for arg in node.args if not isinstance(arg, Expr)):
            return None
    for buffer, offset in places:
        share = buffer.size // samples
        if share * samples != buffer.size or sample in ix.free_in(offset - sample * share):
            return None
    return {buffer for buffer, _ in places}


def upload_overlap_of(
    launches: Iterable[tuple[Kernel, Sweep | None]], source: Buffer, samples: Index
) -> UploadOverlap | None:
    if samples in (0, 1) or (isinstance(source.nbytes, int) and source.nbytes < LEAST_BYTES):
        return None
    arriving, lines = {source}, []
    largest_micro_batch = max((samples if isinstance(samples, int) else _USUAL_BATCH) // MICRO_BATCHES, 1)
    steps: dict[Sweep, set[Buffer] | None] = {}  # the variants of a kernel share one
    for kernel, sweep in launches:
        if sweep is None or not kernel.block:
            break
        own_lines = sweep.lines // samples
        if isinstance(own_lines, int) and fewest_samples(kernel, own_lines) > largest_micro_batch:
            break
        if sweep not in steps:
            steps[sweep] = _by_sample(sweep, samples, own_lines, arriving) if len(steps) < _MOST_STEPS else None
        used = steps[sweep]
        if used is None or not arriving.intersection(kernel.buffers) <= used:
            break
        arriving |= used
        lines.append(own_lines)
    return UploadOverlap(source, samples, lines) if lines else None
