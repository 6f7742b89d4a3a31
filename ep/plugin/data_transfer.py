"""The data transfer that ONNX Runtime calls to copy device tensors."""

from onnxruntime_ep_opencl.common.immortal import immortal
from onnxruntime_ep_opencl.plugin.abi import api, ffi
from onnxruntime_ep_opencl.plugin.allocator import VENDOR_ID
from onnxruntime_ep_opencl.plugin.callbacks import Table, callback, constant

_CPU_MEMORY = 0


def _is_ours(memory_device: int) -> bool:
    return api.MemoryDevice_GetVendorId(memory_device) == VENDOR_ID


@callback("b hhh", on_error=False)
def _can_copy(this: int, source: int, target: int) -> bool:
    others = [end for end in (source, target) if not _is_ours(end)]
    return not others or (len(others) == 1 and api.MemoryDevice_GetDeviceType(others[0]) == _CPU_MEMORY)


@callback("! hpphn")
def _copy_tensors(this: int, sources: object, targets: object, streams: int, count: int) -> int:
    from onnxruntime_ep_opencl.plugin import device_memory, mirrors  # too slow to import for every `register()`

    for index in range(count):
        source, target = ffi.cast("uintptr_t *", sources)[index], ffi.cast("uintptr_t *", targets)[index]
        mirrors.note_form(source)
        mirrors.note_form(target)
        device_memory.copy_value(source, target)
    return 0


data_transfer = immortal(Table({1: constant("v h", None), 2: _can_copy, 3: _copy_tensors}))
