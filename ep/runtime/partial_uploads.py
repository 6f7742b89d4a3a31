"""Uploads only the rows of a large input that the kernels read. They go to their own places in its buffer."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from onnxruntime_ep_opencl.device.memory import Tensor
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Buffer
from onnxruntime_ep_opencl.partition.scheduler.footprints import Footprint

type Spans = Sequence[tuple[int, int]]
type Parts = list[tuple[np.ndarray, int]]
"""Each with the byte that it starts at."""
_LEAST_BYTES = 1 << 20
_BYTES_PER_COMMAND = 128 << 10  # what a bus carries in the time that it takes to start a copy


def _spans(footprint: Footprint, ranges: Spans, inputs: Sequence[Tensor], most: int) -> Spans | None:
    """Starts and ends along the axis, in order. An index that is out of range is left to the kernel to report."""
    extent = inputs[footprint.number].shape[footprint.axis]
    spans = [(max(first, 0), min(last + 1, extent)) for first, last in ranges]
    for listed in footprint.listed:
        places = inputs[listed] if isinstance(listed, int) else listed
        if not isinstance(places, np.ndarray) or places.size > most:
            return None
        spans += [(place % extent, place % extent + 1) for place in places.ravel().tolist()]
    return sorted(span for span in spans if span[0] < span[1])


def any_is_large(footprints: Mapping[Buffer, Footprint], inputs: Sequence[Tensor]) -> bool:
    """Otherwise all are uploaded whole, whatever the indices."""
    return any(inputs[footprint.number].nbytes >= _LEAST_BYTES for footprint in footprints.values())


def parts_to_upload(
    footprints: Mapping[Buffer, Footprint], ranges: Sequence[Spans], inputs: Sequence[Tensor]
) -> dict[Buffer, Parts]:
    """Inputs that are uploaded as quickly in one piece are left out."""
    found = (_parts(footprint, own, inputs) for footprint, own in zip(footprints.values(), ranges, strict=True))
    return {buffer: parts for buffer, parts in zip(footprints, found, strict=True) if parts is not None}


def _parts(footprint: Footprint, ranges: Spans, inputs: Sequence[Tensor]) -> Parts | None:
    x = inputs[footprint.number]
    if not isinstance(x, np.ndarray) or x.nbytes < _LEAST_BYTES or not x.flags.c_contiguous:
        return None
    blocks = x.reshape(math.prod(x.shape[: footprint.axis]), x.shape[footprint.axis], -1)
    row_bytes = blocks[0, 0].nbytes
    if (spans := _spans(footprint, ranges, inputs, x.nbytes // _BYTES_PER_COMMAND)) is None:
        return None
    merged: list[list[int]] = []
    for start, end in spans:
        if merged and (start - merged[-1][1]) * row_bytes < _BYTES_PER_COMMAND:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    if len(blocks) * sum(_BYTES_PER_COMMAND + (end - start) * row_bytes for start, end in merged) > x.nbytes * 3 // 4:
        return None
    return [
        (block[start:end], number * block.nbytes + start * row_bytes)
        for number, block in enumerate(blocks)
        for start, end in merged
    ]
