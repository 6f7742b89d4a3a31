"""The data transfer that ONNX Runtime calls to copy device tensors."""

from onnxruntime_ep_opencl.common.immortal import immortal
from onnxruntime_ep_opencl.plugin.abi import api, ffi
from onnxruntime_ep_opencl.plugin.allocator import VENDOR_ID
from onnxruntime_ep_opencl.plugin.callbacks import Table, callback, constant

_CPU_MEMORY = 0


def _is_ours(memory_device: int) -> bool:
    return api.MemoryDevice_GetVendorId(memory_device) == VENDOR_ID


def _is_host(memory_device: int) -> bool:
    return api.MemoryDevice_GetDeviceType(memory_device) == _CPU_MEMORY


@callback("b hhh", on_error=False)
def _can_copy(this: int, source: int, target: int) -> bool:
    return (_is_ours(source) and (_is_host(target) or _is_ours(target))) or (_is_ours(target) and _is_host(source))


@callback("! hpphn")
def _copy_tensors(this: int, sources: object, targets: object, streams: int, count: int) -> int:
    from onnxruntime_ep_opencl.plugin.device_memory import copy_value  # too slow to import for every `register()`

    for index in range(count):
        copy_value(ffi.cast("uintptr_t *", sources)[index], ffi.cast("uintptr_t *", targets)[index])
    return 0


data_transfer = immortal(Table({1: constant("v h", None), 2: _can_copy, 3: _copy_tensors}))
