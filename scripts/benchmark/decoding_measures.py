"""What the decoding benchmark times, the inputs that every peer gets, and the bytes that a step must read."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from scripts.benchmark.decoder import Decoder

type Step = Callable[[], np.ndarray]
"""From tokens on the host to the last position's logits on the host."""


class Measure(NamedTuple):
    batch: int
    context: int
    tokens: int

    @property
    def length(self) -> int:
        return self.context + self.tokens

    def text(self, sizes: Decoder) -> np.ndarray:
        return np.random.default_rng(0).integers(sizes.vocabulary, size=(self.batch, self.tokens))

    def caches(self, sizes: Decoder, capacity: int) -> Iterator[np.ndarray]:
        """Keys and values in turn. They are large enough that attention picks a few, so that a wrong pick shows."""
        count, shape = 2 * sizes.layers, (self.batch, sizes.cache_heads, self.context, sizes.channels)
        noise = np.random.default_rng(1).standard_normal(math.prod(shape) + count, np.float32)
        noise = (3 * noise).astype(sizes.dtype)
        for number in range(count):
            cache = np.zeros((*shape[:2], capacity, sizes.channels), sizes.dtype)
            cache[:, :, : self.context] = noise[number : number - count].reshape(shape)
            yield cache

    def cache_bytes(self, sizes: Decoder, capacity: int) -> int:
        return 2 * sizes.layers * self.batch * sizes.cache_heads * capacity * sizes.channels * sizes.dtype.itemsize

    def bytes_read(self, sizes: Decoder, model: Path) -> int:
        weights = weight_bytes(model)
        weights.pop("embedding.dense", None)
        if sizes.experts:  # as many as the tokens are expected to choose
            share = 1 - (1 - sizes.chosen / sizes.experts) ** (self.batch * self.tokens)
            weights |= {name: round(size * share) for name, size in weights.items() if "experts" in name}
        return sum(weights.values()) + self.cache_bytes(sizes, self.length)


MEASURES = {
    "prompt": Measure(1, 0, 512),
    "token": Measure(1, 128, 1),
    "long": Measure(1, 8000, 1),
    "batch": Measure(16, 128, 1),
}


def weight_bytes(model: Path) -> dict[str, int]:
    return {
        weight.name: math.prod(weight.dims) * onnx.helper.tensor_dtype_to_np_dtype(weight.data_type).itemsize
        for weight in onnx.load(model, load_external_data=False).graph.initializer
    }
