"""What a driver says of a device, and how that device ranks among others."""

import re
from functools import partial

import pyopencl as cl

from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.device.device import ListedDevice
from onnxruntime_ep_opencl.kernels_cl.target.device_info import DeviceInfo, vendor_fields
from onnxruntime_ep_opencl.kernels_cl.target.profiles import profile_for

_FLOATS = cl.device_fp_config
_HALF = _FLOATS.INF_NAN | _FLOATS.ROUND_TO_NEAREST
_FINE_GRAIN_SYSTEM = 8
_SLOWEST_MEGAHERTZ = 300  # drivers report as little as 1

type Rank = tuple[int, ...]
"""The highest is the best."""


def _optional(handle: cl.Device, name: str) -> int:
    """A property that a device can do without: 0 if its driver does not answer."""
    try:
        return getattr(handle, name)
    except (cl.Error, AttributeError):  # pyopencl may have been built for OpenCL 1.2
        return 0


def describe(handle: cl.Device) -> DeviceInfo:
    extensions = frozenset(handle.extensions.split())
    half = _optional(handle, "half_fp_config") if "cl_khr_fp16" in extensions else 0
    version = re.search(r"(\d+)\.(\d+)", handle.version)
    return DeviceInfo(
        name=handle.name.strip(),
        vendor=handle.vendor.strip(),
        is_cpu=bool(handle.type & cl.device_type.CPU) and not handle.type & cl.device_type.GPU,
        compute_units=max(handle.max_compute_units, 1),
        max_group_size=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
        local_bytes=handle.local_mem_size,
        max_allocation_bytes=handle.max_mem_alloc_size,
        memory_bytes=handle.global_mem_size,
        float_lanes=handle.native_vector_width_float,
        extensions=extensions,
        rounds_division=bool(handle.single_fp_config & _FLOATS.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        has_ieee_half=half & _HALF == _HALF and bool(half & _FLOATS.DENORM),
        has_flushing_half=half & _HALF == _HALF and not half & _FLOATS.DENORM,
        has_fma=bool(handle.single_fp_config & _FLOATS.FMA or not handle.type & cl.device_type.GPU),
        version=(int(version[1]), int(version[2])) if version else DeviceInfo.version,
        image_pixels=_optional(handle, "image_support") and _optional(handle, "image_max_buffer_size"),
        has_unified_memory=bool(_optional(handle, "host_unified_memory")),
        has_system_svm=bool(_optional(handle, "svm_capabilities") & _FINE_GRAIN_SYSTEM),
        **vendor_fields(handle, partial(_optional, handle), partial(driver.sizes_of, handle)),
    )


def rank(device: ListedDevice) -> Rank:
    """Emulators come last. GPUs come first: native drivers, then those with their own memory, then the larger."""
    info, megahertz = device.info, max(_optional(device.handle, "max_clock_frequency"), _SLOWEST_MEGAHERTZ)
    kind = ("cpu", "accelerator", "gpu").index(device.kind)
    throughput = profile_for(info).info.compute_units * megahertz
    return not info.is_emulator, kind, not info.is_translated, not info.has_unified_memory, throughput
