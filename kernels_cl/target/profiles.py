"""The table of profiles: which back end and which capabilities each kind of device gets."""

import math
from dataclasses import replace
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.kernels_cl.target.device_info import DeviceInfo
from onnxruntime_ep_opencl.kernels_cl.target.instructions import (
    MatrixInstruction,
    SubGroups,
    integer_dot_of,
    matrix_instructions_of,
    sub_groups_of,
)

_KIB = 1024
_MOST_UNITS, _FEW_UNITS = 512, 8
_MMA, _WGMMA = MatrixInstruction("mma", 16, 8, 16), MatrixInstruction("wgmma", 64, 256, 16)
_ROOMY = {"registers": 255}
_TENSOR_CORES = {
    **_ROOMY,
    "backend": "nvidia",
    "overlaps_uploads": True,
    "launches_in_turn": True,
    "has_slow_conversions": True,
    "has_slow_division": True,
}
_UNTIMED = {"calibrates": True, "longest_launch_seconds": 0.1, "limits_groups_by_kernel": True}
_MOBILE = {**_UNTIMED, "local_bytes": 16 * _KIB, "flush_every": 16}
_SLOW_LOCAL_MEMORY = (("local", 4.0), ("local half", 4.0))

# A row holds fields of `Profile`. It is the default for a GPU whose vendor starts with one of its `vendors`.
_PROFILES: dict[str, dict[str, Any]] = {
    "cpu": {**_ROOMY, "backend": "cpu", "is_cpu": True, "group_size": 1, "has_slow_division": True},
    "gpu": _UNTIMED,
    "amd": {"vendors": ("advanced micro", "amd"), **_UNTIMED, "local_bytes": 64 * _KIB},
    "intel": {"vendors": ("intel",), **_UNTIMED, "local_bytes": 64 * _KIB, "largest_tile": 64, "accumulators": 48},
    "mali": {
        "vendors": ("arm",),
        **_MOBILE,
        "group_size": 64,
        "largest_tile": 32,
        "accumulators": 16,
        "registers": 64,
        "local_bytes": 32 * _KIB,
    },
    "adreno": {
        "vendors": ("qualcomm",),
        **_MOBILE,
        "group_size": 128,
        "largest_tile": 64,
        "accumulators": 48,
        "slowdowns": _SLOW_LOCAL_MEMORY,
    },
    "nvidia-portable": {
        "vendors": ("nvidia",),
        **_ROOMY,
        "local_bytes": 48 * _KIB,
        "accumulators": 144,
        "slowdowns": (("direct", math.inf),),
    },
    "nvidia": {
        **_TENSOR_CORES,
        "fallback": "nvidia-portable",
        "inline_ptx": True,
        "gathering_group_size": 512,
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


def _runs_items_as_cores(info: DeviceInfo) -> bool:
    """Mesa's CPU driver works as a GPU does: a work-item is one lane of a vector, with little private memory."""
    return info.is_cpu and not info.is_mesa


def _default_name(info: DeviceInfo) -> str:
    if _runs_items_as_cores(info):
        return "cpu"
    if info.compute_capability and info.compute_capability >= (8, 0):
        return "nvidia"
    vendor = info.vendor.lower()
    return next((name for name, row in _PROFILES.items() if vendor.startswith(row.get("vendors", ()))), "gpu")


def _likely_units(info: DeviceInfo) -> int:
    """Until they are measured. A unit has about 128 multipliers, and some drivers' counts are made up."""
    is_vector_engines = "cl_intel_subgroups" in info.extensions and info.sub_group_sizes
    units = info.compute_units * min(info.sub_group_sizes) // 128 if is_vector_engines else info.compute_units
    return max(units, 1) if units <= _MOST_UNITS else _FEW_UNITS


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
    profile = replace(
        profile,
        group_size=min(profile.group_size, largest_group),
        local_bytes=min(profile.local_bytes, info.local_bytes),
        lanes=min(max(info.float_lanes, 4), 16) if profile.is_cpu else profile.lanes,
        halves=info.has_ieee_half,
        calibrates=profile.calibrates and (info.is_mesa or not (info.is_cpu or info.is_emulator)),
    )
    if not profile.calibrates:
        return profile
    return replace(
        profile,
        info=replace(info, compute_units=_likely_units(info)),
        sub_groups=sub_groups_of(info),
        image_pixels=info.image_pixels,
        integer_dot=integer_dot_of(info),
        matrix_instructions=matrix_instructions_of(info),
        avoids_addresses=info.is_mesa,
        halves=info.has_ieee_half or info.has_flushing_half,
    )


def with_large_tiles(profile: Profile) -> Profile:
    """The limits of the largest GPUs, for a device whose compiler may do better than its profile expects."""
    group_size = min(Profile.group_size, 1 << (profile.info.max_group_size.bit_length() - 1))
    local_bytes = min(max(profile.local_bytes, 48 * _KIB), profile.info.local_bytes)
    limits = replace(profile, group_size=group_size, local_bytes=local_bytes, accumulators=144, largest_tile=128)
    return replace(limits, registers=max(profile.registers, Profile.registers))
