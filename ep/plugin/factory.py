"""The factory that ONNX Runtime gets from the shim. It touches no driver, so a process may still fork."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from onnxruntime_ep_opencl.common.immortal import immortal
from onnxruntime_ep_opencl.plugin import allocator
from onnxruntime_ep_opencl.plugin.abi import EP_NAME, api, decode, encode, fetch, ffi, make_pairs, take_pairs
from onnxruntime_ep_opencl.plugin.callbacks import Table, callback, constant, constant_text, status_for
from onnxruntime_ep_opencl.plugin.data_transfer import data_transfer
from onnxruntime_ep_opencl.plugin.provider import Provider
from onnxruntime_ep_opencl.plugin.replaced_weights import ReplacedWeights

TENSORS_KEY = "tensors"
"""The metadata that tells the two published devices apart: `host` or `device`."""
_GPU_HARDWARE = 1
_releases: dict[int, Callable[[], None]] = immortal({})


def _store(pointer: Any, value: int, index: int = 0) -> int:
    ffi.cast("uintptr_t *", pointer)[index] = value
    return 0


@callback("! hhnpnp")
def _get_supported_devices(this: int, found: int, found_count: int, published: Any, capacity: int, count: Any) -> int:
    """Publish two entries, whatever hardware ONNX Runtime found; the option `device` picks the real device.

    The first, which a choice by name gets, takes host tensors, so ONNX Runtime copies nothing around a run.
    The second has an allocator, so its inputs and outputs can stay on the device.
    """
    hardware = fetch(api.CreateHardwareDevice, _GPU_HARDWARE, allocator.VENDOR_ID, 0, b"OpenCL", 0)
    for index, tensors in enumerate(("host", "device")):
        metadata, options = make_pairs({TENSORS_KEY: tensors}), make_pairs({"device_id": "0"})
        entry = fetch(api.CreateEpDevice, this, hardware, metadata, options)
        api.ReleaseKeyValuePairs(metadata)
        api.ReleaseKeyValuePairs(options)
        if tensors == "device":
            api.EpDevice_AddAllocatorInfo(entry, allocator.memory_info())
        _store(published, entry, index)
    return _store(count, 2)


@callback("! hhpnhhp")
def _create_provider(this: int, devices: int, metadata: Any, count: int, options: int, logger: int, result: Any) -> int:
    tensors = decode(api.GetKeyValue(ffi.cast("uintptr_t *", metadata)[0], encode(TENSORS_KEY)))
    config = take_pairs(fetch(api.GetSessionOptionsConfigEntries, options))
    provider = Provider(config, ReplacedWeights(options), device_tensors=tensors == "device")
    _releases[provider.table.address] = provider.release
    return _store(result, provider.table.address)


@callback("v hh")
def _release_provider(this: int, provider: int) -> None:
    if release := _releases.pop(provider, None):
        release()


@callback("! hhhp")
def _create_allocator(this: int, memory_info: int, options: int, result: Any) -> int:
    return _store(result, allocator.allocator().address)


@callback("! hp")
def _create_data_transfer(this: int, result: Any) -> int:
    return _store(result, data_transfer.address)


_factory = immortal(
    Table(
        {
            1: constant_text(EP_NAME),
            2: constant_text("onnxruntime-ep-opencl"),
            3: _get_supported_devices,
            4: _create_provider,
            5: _release_provider,
            6: constant("i h", allocator.VENDOR_ID),
            7: constant_text(version("onnxruntime-ep-opencl")),
            9: _create_allocator,
            10: constant("v hh", None),
            11: _create_data_transfer,
            12: constant("b h", False),
        }
    )
)


@ffi.def_extern(onerror=status_for)
def create_factories(api_base: int, factories: Any, count: Any) -> int:
    api.bind(api_base)
    factories[0], count[0] = _factory.address, 1
    return 0
