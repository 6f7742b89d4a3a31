"""Reading an OrtValue's type, shape and memory."""

import os
from ctypes import POINTER, byref, c_int, c_int64, c_size_t
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.plugin.abi import api, decode_path, error_from, fetch, ffi
from onnxruntime_ep_opencl.plugin.weight_store import FILE_KEY, tensor_over


def _ask(function: str, value: int, *results: Any) -> None:
    """Runs ask too, so Python's lock is kept."""
    if status := api.quick[function](c_size_t(value), *map(byref, results)):
        raise error_from(status)


def type_and_shape(value: int) -> tuple[ir.DataType, tuple[int, ...]]:
    element_type, dimensions, rank = c_int(), POINTER(c_int64)(), c_size_t()
    _ask("GetTensorElementTypeAndShapeDataReference", value, element_type, dimensions, rank)
    return ir.DataType(element_type.value), tuple(dimensions[: rank.value]) if rank.value else ()


def address_and_size(value: int) -> tuple[int, int]:
    _ask("GetTensorData", value, address := c_size_t())
    _ask("GetTensorSizeInBytes", value, nbytes := c_size_t())
    return address.value, nbytes.value


def host_bytes(address: int, nbytes: int) -> memoryview:
    """The memory of a tensor on the host. It is valid only as long as its OrtValue is."""
    return memoryview(ffi.buffer(ffi.cast("char *", address), nbytes) if nbytes else bytearray())


def view_tensor(value: int, copy: bool = False) -> ir.Tensor | ir.PackedTensor | None:
    dtype, shape = type_and_shape(value)
    if dtype == ir.DataType.STRING:
        return None
    data = np.frombuffer(host_bytes(*address_and_size(value)), np.uint8)
    return tensor_over(data.copy() if copy else data, dtype, shape)


def view_weight(info: int, folder: str) -> ir.Tensor | ir.PackedTensor | None:
    """An initializer's tensor, with its place if it lies in external data. `folder` is the model's."""
    value = fetch(api.ValueInfo_GetInitializerValue, info)
    tensor = view_tensor(value) if value else None
    if tensor is not None and (external := fetch(api.ValueInfo_GetExternalInitializerInfo, info)):
        path = os.path.join(folder, decode_path(api.ExternalInitializerInfo_GetFilePath(external)))
        tensor.meta[FILE_KEY] = path if folder else "", api.ExternalInitializerInfo_GetFileOffset(external)
        api.ReleaseExternalInitializerInfo(external)
    return tensor
