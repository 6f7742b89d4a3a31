"""Cuts the launches of a plan's upload overlap into micro-batches, each for some of the samples."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.partition.scheduler.upload_overlap import MICRO_BATCHES, fewest_samples


class MicroBatch(NamedTuple):
    samples: int
    """How many must have arrived."""
    launches: list[tuple[int, int, int]]
    """Each with its kernel's number, and the start and end of its work-groups."""


def micro_batches_of(
    kernels: Sequence[Kernel], groups: Sequence[int], samples: int, lines: Sequence[int]
) -> list[MicroBatch]:
    """A micro-batch must end where work-groups do, so there may be none."""
    active = [number for number in range(len(lines)) if groups[number]]
    step = math.lcm(*(fewest_samples(kernels[number], lines[number]) for number in active))

    def groups_before(number: int, sample: int) -> int:
        blocks, all_blocks = (-(-end * lines[number] // kernels[number].block) for end in (sample, samples))
        return blocks * groups[number] // all_blocks

    ends = sorted(
        {0, samples, *(samples * micro_batch // MICRO_BATCHES // step * step for micro_batch in range(MICRO_BATCHES))}
    )
    return [
        MicroBatch(end, [(number, groups_before(number, start), groups_before(number, end)) for number in active])
        for start, end in itertools.pairwise(ends if active and len(ends) > 2 else ())
    ]
