"""Keeps a copy of the weights that outlives ONNX Runtime's own, in files so that it need not stay in memory."""

import itertools
import mmap
import os
import tempfile
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.common.threads import map_on_threads

_SMALLEST_FILE_BYTES = 1 << 20  # a mapping holds a file descriptor, which a small model does not repay
_SMALLEST_SHARE_BYTES = 32 << 20
_MOST_FILES = min(8, os.cpu_count() or 1)
_ALIGNMENT = 64


def detach_weights(values: Sequence[ir.Value]) -> None:
    """Point every value at a private copy of its tensor. A tensor that several share is copied once."""
    tensors = {id(value.const_value): value.const_value for value in values if value.const_value is not None}
    stored = _store([raw_bytes(tensor) for tensor in tensors.values()])
    copies = {
        key: tensor_over(data, tensor.dtype, tensor.shape.numpy())
        for (key, tensor), data in zip(tensors.items(), stored, strict=True)
    }
    for value in values:
        value.const_value = copies[id(value.const_value)]
        value.const_value.name = value.name


def tensor_over(data: np.ndarray, dtype: ir.DataType, shape: Sequence[int]) -> ir.Tensor | ir.PackedTensor:
    """A tensor that uses the bytes of `data`, without copying them."""
    if dtype.bitwidth < 8:
        return ir.PackedTensor(data, dtype, shape=ir.Shape(shape))
    return ir.Tensor(data.view(dtype.numpy()).reshape(shape), dtype)


def raw_bytes(tensor: ir.TensorProtocol) -> np.ndarray:
    if tensor.dtype.bitwidth < 8:
        return np.frombuffer(tensor.tobytes(), np.uint8)
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)


def _store(blocks: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Writes to one file take turns, so a large model gets several."""
    total = sum(block.size for block in blocks)
    share = max(total // _MOST_FILES, _SMALLEST_SHARE_BYTES) + 1
    shares: dict[int, list[np.ndarray]] = defaultdict(list)
    for block, end in zip(blocks, itertools.accumulate(block.size for block in blocks), strict=True):
        shares[end // share].append(block)
    return [block for copies in map_on_threads(_copy, list(shares.values()), _MOST_FILES) for block in copies]


def _copy(blocks: Sequence[np.ndarray]) -> list[np.ndarray]:
    if sum(block.size for block in blocks) >= _SMALLEST_FILE_BYTES:
        try:
            return _map_from_file(blocks)
        except OSError:
            pass  # a full or read-only disk costs only memory
    return [block.copy() for block in blocks]


def _map_from_file(blocks: Sequence[np.ndarray]) -> list[np.ndarray]:
    offsets = []
    with tempfile.TemporaryFile(prefix="ort-opencl-") as file:
        for block in blocks:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets.append(file.tell())
            file.write(block.data)
        file.flush()
        whole = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    return [whole[offset : offset + block.size] for offset, block in zip(offsets, blocks, strict=True)]
