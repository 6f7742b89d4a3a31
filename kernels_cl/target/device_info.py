"""What a driver reports about a device, as plain data."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_EMULATORS = re.compile("emulat|simulat|oclgrind|llvmpipe|swiftshader|basic render", re.IGNORECASE)
_TRANSLATORS = re.compile("openclon12|clvk|zink", re.IGNORECASE)
_SUB_GROUP_SIZES = 0x4108  # Intel's query, which Mesa answers too


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    vendor: str
    is_cpu: bool
    compute_units: int
    max_group_size: int
    local_bytes: int
    max_allocation_bytes: int
    memory_bytes: int
    float_lanes: int = 1
    """The native width of a float vector."""
    extensions: frozenset[str] = frozenset()
    compute_capability: tuple[int, int] | None = None
    """Only NVIDIA's own driver reports it."""
    rounds_division: bool = False
    """Whether float32 division and square root are correctly rounded."""
    has_ieee_half: bool = False
    """Whether it has float16 arithmetic that rounds to nearest, overflows to infinity and keeps subnormal numbers."""
    has_flushing_half: bool = False
    """The same, but subnormal numbers may become zero."""
    has_fma: bool = True
    """Whether `fma` is an instruction. Otherwise it is a long routine."""
    sub_group_sizes: tuple[int, ...] = ()
    """Those that its compiler may choose, if it says."""
    is_emulator: bool = False
    is_translated: bool = False
    """Whether its driver is a layer over another interface to the GPU."""
    is_mesa: bool = False
    archives_binaries: bool = False
    """Whether a binary is an archive of a folder that the driver shares among all builds of that source and flags."""
    misbuilds_branches: bool = False
    """Whether a kernel may crash if each of several branches has barriers of its own."""
    has_command_buffers: bool = False
    """Whether it can replay recorded launches, and frees what each replay takes."""
    version: tuple[int, int] = (1, 2)
    """Of OpenCL."""
    image_pixels: int = 0
    """The most that an image over a buffer can have; 0 if it has no images."""
    has_unified_memory: bool = False
    """Whether its memory is the host's."""
    has_system_svm: bool = False
    """Whether a kernel can be given any address of the host's."""

    @property
    def compiles_on_load(self) -> bool:
        """Whether a program's binary is only intermediate code, which the driver compiles into a cache of its own."""
        return self.compute_capability is not None


def vendor_fields(
    handle: Any, optional: Callable[[str], int], sizes: Callable[[int], tuple[int, ...]]
) -> dict[str, Any]:
    """The fields of `DeviceInfo` that depend on whose driver it is, for a `pyopencl.Device`.

    `optional` gives a property by name and `sizes` a list by its code, or else nothing.
    """
    extensions, platform = handle.extensions.split(), handle.platform.name
    is_pocl = platform == "Portable Computing Language"
    fields: dict[str, Any] = {
        "is_emulator": bool(_EMULATORS.search(f"{platform} {handle.name}")),
        "is_translated": bool(_TRANSLATORS.search(f"{platform} {handle.name}")),
        "is_mesa": platform == "rusticl",
        "archives_binaries": is_pocl,
        "misbuilds_branches": is_pocl,
        # Intel's CPU runtime leaks 2 KB for each launch that it replays.
        "has_command_buffers": "cl_khr_command_buffer" in extensions and platform != "Intel(R) OpenCL",
    }
    if "cl_nv_device_attribute_query" in extensions and platform == "NVIDIA CUDA":
        fields["compute_capability"] = handle.compute_capability_major_nv, handle.compute_capability_minor_nv
    elif "cl_intel_required_subgroup_size" in extensions or fields["is_mesa"]:
        fields["sub_group_sizes"] = sizes(_SUB_GROUP_SIZES)
    elif "cl_amd_device_attribute_query" in extensions:
        fields["sub_group_sizes"] = (optional("wavefront_width_amd"),)
    elif platform == "ARM Platform":
        fields["sub_group_sizes"] = (optional("preferred_work_group_size_multiple"),)
    return fields
