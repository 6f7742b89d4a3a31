"""Which tile step and which limits a device gets. This is data: no generator asks who made the device."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from onnxruntime_ep_opencl.kernels_cl.target.device_info import DeviceInfo

Step = Literal["cpu", "portable", "tensor"]


@dataclass(frozen=True)
class Profile:
    name: str
    info: DeviceInfo
    step: Step = "portable"
    group_size: int = 256
    """Work-items in a group of the kernels that share work inside a group."""
    local_bytes: int = 32 * 1024
    unit_local_bytes: int = 64 * 1024
    """Local memory that the groups on one compute unit share."""
    lanes: int = 4
    """Neighbouring elements that one work-item computes as a vector."""
    largest_tile: int = 128
    """The longest side of a matmul's tile."""
    accumulators: int = 64
    """The most results of a portable tile that one work-item keeps in registers."""
    sub_groups: bool = False
    """Whether sub-groups of 16 items can broadcast values."""
    halves: bool = False
    """Whether products at the precision `fp16` may multiply in float16."""
    inline_ptx: bool = False
    warp_groups: bool = False
    """Whether the tensor cores take `wgmma` instructions."""
    takes_addresses: bool = False
    """Whether kernels can be given plain addresses, of buffers and of pinned host memory."""
    overlaps_uploads: bool = False
    """Whether kernels may read one part of a buffer while another queue fills the next."""
    flush_every: int = 0
    """Launches between flushes, for drivers that start nothing before one; 0 for never."""
    tuned: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The tile that measured fastest, by problem."""
    trial: int = 0
    """While tuning: how many of the tiles that look best to pass over."""

    @property
    def is_cpu(self) -> bool:
        return self.step == "cpu"

    @property
    def has_double(self) -> bool:
        return "cl_khr_fp64" in self.info.extensions


_HOPPER = {"warp_groups": True, "local_bytes": 224 * 1024}  # it reports 48 KB, but grants more to arrays in a kernel
_SETTINGS: dict[str, dict] = {
    "cpu": {"step": "cpu", "group_size": 1, "lanes": 16},
    "gpu": {},
    "amd": {"local_bytes": 64 * 1024},
    "intel": {"local_bytes": 64 * 1024, "largest_tile": 64, "accumulators": 32},
    "mali": {"group_size": 64, "local_bytes": 16 * 1024, "largest_tile": 32, "flush_every": 16},
    "adreno": {"group_size": 128, "local_bytes": 16 * 1024, "largest_tile": 64, "accumulators": 32, "flush_every": 16},
    "nvidia-portable": {"local_bytes": 48 * 1024, "accumulators": 144},
    "nvidia": {"step": "tensor", "inline_ptx": True, "overlaps_uploads": True, "local_bytes": 48 * 1024},
    # Emulating takes some more local memory.
    "tensor-emulated": {"step": "tensor", **_HOPPER, "overlaps_uploads": True, "local_bytes": 144 * 1024},
}
_BY_ARCHITECTURE: dict[tuple[int, int], dict] = {(9, 0): {**_HOPPER, "takes_addresses": True}}
_UNIT_LOCAL_KIB = {(6, 1): 96, (7, 0): 96, (8, 0): 164, (8, 6): 100, (8, 9): 100, (9, 0): 228}
_BY_VENDOR = {
    "advanced micro": "amd",
    "amd": "amd",
    "intel": "intel",
    "arm": "mali",
    "qualcomm": "adreno",
    "nvidia": "nvidia-portable",
}
_SUB_GROUP_EXTENSIONS = {"cl_intel_subgroups", "cl_intel_required_subgroup_size"}
PROFILE_NAMES = tuple(_SETTINGS)


def _default_name(info: DeviceInfo) -> str:
    if info.is_cpu:
        return "cpu"
    if info.compute_capability and info.compute_capability >= (8, 0):
        return "nvidia"
    vendor = info.vendor.lower()
    return next((name for prefix, name in _BY_VENDOR.items() if vendor.startswith(prefix)), "gpu")


def profile_for(info: DeviceInfo, name: str | None = None) -> Profile:
    """The profile called `name`, or else the best one for the device, held to the device's own limits."""
    name = name or _default_name(info)
    if name not in _SETTINGS:
        raise ValueError(f"unknown device profile {name!r}; choose one of {', '.join(PROFILE_NAMES)}")
    profile = Profile(name, info, **_SETTINGS[name])
    if info.compute_capability in _UNIT_LOCAL_KIB:
        profile = replace(profile, unit_local_bytes=1024 * _UNIT_LOCAL_KIB[info.compute_capability])
    if profile.inline_ptx:
        if not info.compute_capability or info.compute_capability < (8, 0):
            raise ValueError(f"the profile {name!r} needs an NVIDIA GPU of compute capability 8.0 or later")
        return replace(profile, **_BY_ARCHITECTURE.get(info.compute_capability, {}))
    largest_group = 1 << (info.max_group_size.bit_length() - 1)
    return replace(
        profile,
        group_size=min(profile.group_size, largest_group),
        local_bytes=min(profile.local_bytes, info.local_bytes),
        lanes=min(max(info.float_lanes, 4), 16) if profile.is_cpu else profile.lanes,
        sub_groups=not info.is_cpu and info.extensions >= _SUB_GROUP_EXTENSIONS,
        halves=info.has_ieee_half,
    )
