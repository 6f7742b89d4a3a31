"""The cases of the patch sweep, and a scalar reference for them. Run this file to freeze the reference's digests."""

import hashlib
import itertools
import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

DIGESTS = Path(__file__).parent / "im2col_digests.json"
_MOST_ELEMENTS = 30_000
# Zeros, the largest float16, and values halfway between two float16s: normal ones, subnormal ones, and at the top.
_SPECIAL = [-0.0, 0.0, 65504, -65504, 1 + 2**-11, 1 + 3 * 2**-11, -2049, 2051, 2**-25, 3 * 2**-25, 65488]


@dataclass(frozen=True)
class Case:
    batch: int
    channels: int
    image: tuple
    kernel: tuple
    strides: tuple
    dilations: tuple
    pads: tuple
    offset: int
    """Elements before the input in its buffer."""

    @property
    def name(self):
        return " ".join("x".join(map(str, np.atleast_1d(getattr(self, field)))) for field in self.__dataclass_fields__)

    @property
    def shape(self):
        return (self.batch, self.channels, *self.image)

    @property
    def output(self):
        before, after = self.pads[: len(self.image)], self.pads[len(self.image) :]
        axes = zip(self.image, before, after, self.kernel, self.dilations, self.strides, strict=True)
        return tuple((n + low + high - (k - 1) * d - 1) // s + 1 for n, low, high, k, d, s in axes)

    def buffer(self, sign):
        """The input between guards that no patch may contain."""
        places = np.arange(math.prod(self.shape))
        values = np.where(places % 3, (places * 7919 % 40009 - 20004) / 16, np.take(_SPECIAL, places // 3, mode="wrap"))
        return np.pad(sign * values, (self.offset, 5), constant_values=777).astype(np.float32)

    @cached_property
    def _sources(self):
        """For each element of [batch, output..., tap..., channel]: its place in the buffer, or -1 in the padding."""
        places = []
        for image in range(self.batch):
            for at in itertools.product(*map(range, self.output)):
                for tap in itertools.product(*map(range, self.kernel)):
                    source = [
                        at[n] * self.strides[n] + tap[n] * self.dilations[n] - self.pads[n] for n in range(len(at))
                    ]
                    is_inside = all(0 <= place < extent for place, extent in zip(source, self.image, strict=True))
                    for channel in range(self.channels):
                        place = image * self.channels + channel
                        for coordinate, extent in zip(source, self.image, strict=True):
                            place = place * extent + coordinate
                        places.append(self.offset + place if is_inside else -1)
        return np.array(places)

    def patches(self, sign, dtype):
        return np.where(self._sources < 0, 0, self.buffer(sign)[self._sources]).astype(dtype)

    def digest(self):
        results = (self.patches(sign, dtype) for sign in (1, -1) for dtype in ("<f4", "<f2"))
        return hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()


def _case(number, channels, image, kernel):
    """The other parameters cycle, with periods that share no factor."""
    strides = tuple([1, 2, 1, 3, 7][(number + axis) % 5] for axis in range(len(image)))
    dilations = tuple([1, 1, 2, 1, 5, 1, 3][(number + 2 * axis) % 7] for axis in range(len(image)))
    before, after = [], []
    for axis, (extent, size, dilation) in enumerate(zip(image, kernel, dilations, strict=True)):
        wanted = [0, 1, 0, extent + 3, size // 2, 0, 2, 0, extent + 1, size - 1, 0][(number + 3 * axis) % 11]
        missing = max((size - 1) * dilation + 1 - extent, 0)
        before.append(max(min(wanted, missing + extent + 3), missing // 2))
        after.append(max(missing - before[-1], 0) + number % 2 * min(wanted, 4))
    rest = (channels, image, kernel, strides, dilations, (*before, *after), [0, 1, 4, 3, 0, 16, 7, 0, 2][number % 9])
    each = math.prod(Case(1, *rest).output) * math.prod(kernel) * channels
    batches = [1, 2, 257, 3, 1, 64, 257, 1, 5, 33, 256, 2, 1]
    return Case(max(min(batches[number % 13], _MOST_ELEMENTS // each), 1), *rest)


def _all_cases():
    widths, kernels = (1, 17, 31, 32, 33, 63, 64, 65), (1, 2, 3, 4, 7, 11, 32, 1023, 1024)
    lines = [(channels, (width,), (size,)) for width in widths for channels in (1, 3, 5) for size in kernels]
    images, windows = ((1, 17), (7, 5), (9, 32), (16, 33)), ((1, 1), (3, 3), (2, 4), (7, 1))
    planes = list(itertools.product((1, 3, 4, 16), images, windows))
    cases = (_case(number, *described) for number, described in enumerate([*lines, *planes, *lines[::-1]]))
    return list(dict.fromkeys(cases))


CASES = _all_cases()

if __name__ == "__main__":
    DIGESTS.write_text(json.dumps({case.name: case.digest() for case in CASES}, indent=0) + "\n")
