"""What a driver reports about a device, as plain data."""

from dataclasses import dataclass
from typing import Any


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
    is_mesa: bool = False
    is_version_3: bool = False
    """Whether its driver is of OpenCL 3.0 or later."""
    has_images: bool = False
    has_unified_memory: bool = False
    """Whether its memory is the host's."""

    @property
    def compiles_on_load(self) -> bool:
        """Whether a program's binary is only intermediate code, which the driver compiles into a cache of its own."""
        return self.compute_capability is not None


def vendor_fields(handle: Any) -> dict[str, Any]:
    """The fields of `DeviceInfo` that only some vendors' drivers report, for a `pyopencl.Device`."""
    if "cl_nv_device_attribute_query" in handle.extensions.split() and handle.platform.name == "NVIDIA CUDA":
        return {"compute_capability": (handle.compute_capability_major_nv, handle.compute_capability_minor_nv)}
    return {}
