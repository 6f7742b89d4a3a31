"""The table of profiles: which back end and which capabilities each kind of device gets."""

from dataclasses import replace
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.target.capabilities import MatrixInstruction, Profile, SubGroups
from onnxruntime_ep_opencl.kernels_cl.target.device_info import DeviceInfo

_KIB = 1024
_MMA, _WGMMA = MatrixInstruction("mma", 16, 8, 16), MatrixInstruction("wgmma", 64, 256, 16)
_INTEL_SUB_GROUPS = SubGroups(16, frozenset({"broadcast"}))
_INTEL_SUB_GROUP_EXTENSIONS = {"cl_intel_subgroups", "cl_intel_required_subgroup_size"}
_TENSOR_CORES = {"backend": "nvidia", "overlaps_uploads": True, "has_slow_conversions": True, "has_slow_division": True}
_MOBILE = {"local_bytes": 16 * _KIB, "flush_every": 16, "longest_launch_seconds": 0.5}

# A row holds fields of `Profile`. It is the default for a GPU whose vendor starts with one of its `vendors`.
_PROFILES: dict[str, dict[str, Any]] = {
    "cpu": {"backend": "cpu", "is_cpu": True, "group_size": 1},
    "gpu": {},
    "amd": {"vendors": ("advanced micro", "amd"), "local_bytes": 64 * _KIB},
    "intel": {"vendors": ("intel",), "local_bytes": 64 * _KIB, "largest_tile": 64, "accumulators": 32},
    "mali": {"vendors": ("arm",), **_MOBILE, "group_size": 64, "largest_tile": 32},
    "adreno": {"vendors": ("qualcomm",), **_MOBILE, "group_size": 128, "largest_tile": 64, "accumulators": 32},
    "nvidia-portable": {"vendors": ("nvidia",), "local_bytes": 48 * _KIB, "accumulators": 144},
    "nvidia": {
        **_TENSOR_CORES,
        "fallback": "nvidia-portable",
        "inline_ptx": True,
        "sub_groups": SubGroups(32, frozenset({"shuffle"})),
        "matrix_instructions": (_MMA,),
        "local_bytes": 48 * _KIB,
    },
    # Emulating takes some more local memory.
    "tensor-emulated": {**_TENSOR_CORES, "matrix_instructions": (_MMA, _WGMMA), "local_bytes": 144 * _KIB},
}
PROFILE_NAMES = tuple(_PROFILES)

# Hopper reports 48 KB of local memory, but grants more to arrays in a kernel.
_BY_COMPUTE_CAPABILITY: dict[tuple[int, int], dict[str, Any]] = {
    (9, 0): {"matrix_instructions": (_MMA, _WGMMA), "local_bytes": 224 * _KIB, "takes_addresses": True}
}
_UNIT_LOCAL_KIB = {(6, 1): 96, (7, 0): 96, (8, 0): 164, (8, 6): 100, (8, 9): 100, (9, 0): 228}


def _default_name(info: DeviceInfo) -> str:
    if info.is_cpu:
        return "cpu"
    if info.compute_capability and info.compute_capability >= (8, 0):
        return "nvidia"
    vendor = info.vendor.lower()
    return next((name for name, row in _PROFILES.items() if vendor.startswith(row.get("vendors", ()))), "gpu")


def profile_for(info: DeviceInfo, name: str | None = None) -> Profile:
    """The profile called `name`, or else the best one for the device, held to the device's own limits."""
    name = name or _default_name(info)
    if name not in _PROFILES:
        raise ValueError(f"unknown device profile {name!r}; choose one of {', '.join(PROFILE_NAMES)}")
    profile = Profile(name, info, **{key: value for key, value in _PROFILES[name].items() if key != "vendors"})
    if info.compute_capability in _UNIT_LOCAL_KIB:
        profile = replace(profile, unit_local_bytes=_KIB * _UNIT_LOCAL_KIB[info.compute_capability])
    if profile.inline_ptx:
        if not info.compute_capability or info.compute_capability < (8, 0):
            raise ValueError(f"the profile {name!r} needs an NVIDIA GPU of compute capability 8.0 or later")
        return replace(profile, **_BY_COMPUTE_CAPABILITY.get(info.compute_capability, {}))
    largest_group = 1 << (info.max_group_size.bit_length() - 1)
    broadcasts = not info.is_cpu and info.extensions >= _INTEL_SUB_GROUP_EXTENSIONS
    return replace(
        profile,
        group_size=min(profile.group_size, largest_group),
        local_bytes=min(profile.local_bytes, info.local_bytes),
        lanes=min(max(info.float_lanes, 4), 16) if profile.is_cpu else profile.lanes,
        sub_groups=_INTEL_SUB_GROUPS if broadcasts else profile.sub_groups,
        halves=info.has_ieee_half,
    )
