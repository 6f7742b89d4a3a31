"""Calls that are issued again for other arrays of the same sizes. The device idles while Python prepares them anew."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from ctypes import addressof, c_char
from typing import Any

from onnxruntime_ep_opencl.common.interrupts import interrupt_in
from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.device.memory import Tensor
from onnxruntime_ep_opencl.device.queue import Queue

_START: Any = c_char * 0


def _addresses(tensors: Sequence[Tensor]) -> list[int] | None:
    """If they are all plain, contiguous arrays. NumPy's own way to an address takes four times as long."""
    try:
        return list(map(addressof, map(_START.from_buffer, tensors)))
    except (TypeError, ValueError, BufferError) as error:
        if interrupt_in(error):
            raise
        return None


class Repeat:
    """What a queue is about to carry out."""

    def __init__(self, queue: Queue, extents: Sequence[range]) -> None:
        self._queue, self._held, self._created = queue, list(queue.held), list(queue.created)
        self._calls = bytearray().join(queue.calls)
        self._words = words = memoryview(self._calls).cast("P")
        self._patches = [
            (place, number, words[place] - extent.start)
            for place in driver.array_words(words)
            for number, extent in enumerate(extents)
            if words[place] in extent
        ]

    @classmethod
    def of(cls, queue: Queue, tensors: Sequence[Tensor]) -> Repeat | None:
        """None unless each address in the calls belongs to one array at most."""
        if (addresses := _addresses(tensors)) is None:
            return None
        extents = [range(start, start + tensor.nbytes) for start, tensor in zip(addresses, tensors, strict=True)]
        in_order = sorted(filter(None, extents), key=lambda extent: extent.start)
        are_apart = all(first.stop <= second.start for first, second in itertools.pairwise(in_order))
        return cls(queue, extents) if are_apart else None

    def prepare(self, tensors: Sequence[Tensor]) -> bool:
        """Give the calls to the queue, with these tensors in place of the first ones, if they are arrays too."""
        addresses, words, queue = _addresses(tensors), self._words, self._queue
        if addresses is None:
            return False
        for place, number, offset in self._patches:
            words[place] = addresses[number] + offset
        queue.calls.append(bytes(self._calls))
        queue.created += self._created
        return True
