"""Keeps the weights after ONNX Runtime has let go of them, for later plans and for the fallback.

Large ones lie in files, their own or temporary ones, and take memory only while they are being read.
"""

import itertools
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.common import pages
from onnxruntime_ep_opencl.common.threads import map_on_threads
from onnxruntime_ep_opencl.partition.graph.ep_context import Widened
from onnxruntime_ep_opencl.plugin.weight_files import ExternalFile, MappedFile, Read

FILE_KEY = "file"
"""Where the `meta` of a tensor in external data holds its path and offset."""
_SMALLEST_MAPPED_BYTES = 16 << 10
_SMALLEST_FILE_BYTES = 1 << 20
_SMALLEST_SHARE_BYTES = 32 << 20
_MOST_HELD_BYTES = 1 << 30
_MOST_FILES = min(8, os.cpu_count() or 1)
_ALIGNMENT = 64


def detach_weights(values: Sequence[ir.Value]) -> None:
    """Point every value at a tensor of the provider's own. One that several values share is kept once."""
    given = [(value, value.const_value) for value in values if value.const_value is not None]
    sources = [tensor.narrow if isinstance(tensor, Widened) else tensor for _, tensor in given]
    tensors = {id(tensor): tensor for tensor in sources}
    large = {key: tensor for key, tensor in tensors.items() if tensor.nbytes >= _SMALLEST_MAPPED_BYTES}
    reads: dict[int, Read | None] = {**_in_external_files(large)}
    inline = {key: raw_bytes(tensor) for key, tensor in large.items() if key not in reads}
    reads.update(zip(inline, _store([*inline.values()]), strict=True))
    # By the first read, ONNX Runtime has freed its copies.
    trim = cache(pages.trim_heap) if sum(block.size for block in inline.values()) >= _SMALLEST_SHARE_BYTES else None
    kept = {key: _kept(tensor, reads.get(key), trim) for key, tensor in tensors.items()}
    for (value, tensor), source in zip(given, sources, strict=True):
        value.const_value = Widened(kept[id(source)]) if isinstance(tensor, Widened) else kept[id(source)]
        value.const_value.name = value.name


def tensor_over(data: np.ndarray, dtype: ir.DataType, shape: Sequence[int]) -> ir.Tensor | ir.PackedTensor:
    """A tensor that uses the bytes of `data`, without copying them."""
    if dtype.bitwidth < 8:
        return ir.PackedTensor(data, dtype, shape=ir.Shape(shape))
    return ir.Tensor(data.view(dtype.numpy()).reshape(shape), dtype)


def raw_bytes(tensor: ir.TensorProtocol) -> np.ndarray:
    if isinstance(tensor, ir.PackedTensor):
        return tensor.numpy_packed().reshape(-1)
    if tensor.dtype.bitwidth < 8:
        return np.frombuffer(tensor.tobytes(), np.uint8)
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)


def _kept(tensor: ir.TensorProtocol, read: Read | None, before_reading: Callable[[], None] | None) -> ir.TensorProtocol:
    dtype, shape = tensor.dtype, tensor.shape.numpy()
    if read is None:
        return tensor_over(raw_bytes(tensor).copy(), dtype, shape)

    def load() -> ir.TensorProtocol:
        if before_reading:
            before_reading()
        return tensor_over(read(), dtype, shape)

    return ir.LazyTensor(load, dtype, ir.Shape(shape))


def _in_external_files(tensors: dict[int, ir.TensorProtocol]) -> dict[int, Read]:
    external = {key: tensor for key, tensor in tensors.items() if FILE_KEY in tensor.meta}
    open_file = cache(ExternalFile.open)
    files = {key: open_file(tensor.meta[FILE_KEY][0]) for key, tensor in external.items()}
    holds = sum(tensor.nbytes for tensor in external.values()) <= _MOST_HELD_BYTES

    def locate(key: int) -> Read | None:
        file, tensor = files[key], external[key]
        return file.reader(tensor.meta[FILE_KEY][1], raw_bytes(tensor), holds) if file else None

    reads = map_on_threads(locate, [*external], _MOST_FILES)
    return {key: read for key, read in zip(external, reads, strict=True) if read}


def _store(blocks: Sequence[np.ndarray]) -> list[Read | None]:
    """None for those that must stay in memory. Writes to one file take turns, so a large model gets several."""
    total = sum(block.size for block in blocks)
    share = max(total // _MOST_FILES, _SMALLEST_SHARE_BYTES) + 1
    shares: dict[int, list[np.ndarray]] = defaultdict(list)
    for block, end in zip(blocks, itertools.accumulate(block.size for block in blocks), strict=True):
        shares[end // share].append(block)
    return [read for reads in map_on_threads(_write, list(shares.values()), _MOST_FILES) for read in reads]


def _write(blocks: Sequence[np.ndarray]) -> Sequence[Read | None]:
    if sum(block.size for block in blocks) < _SMALLEST_FILE_BYTES:
        return [None] * len(blocks)
    offsets, end = [], 0
    try:
        with tempfile.TemporaryFile(prefix="ort-opencl-") as file:
            for block in blocks:
                offsets.append(end + file.write(bytes(-end % _ALIGNMENT)))
                end = offsets[-1] + file.write(block.data)
            file.flush()
            mapped = MappedFile(file)
    except OSError:  # a full or read-only disk costs only memory
        return [None] * len(blocks)
    return [mapped.part(offset, block.size) for offset, block in zip(offsets, blocks, strict=True)]
