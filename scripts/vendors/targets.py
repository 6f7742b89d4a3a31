"""The GPUs that kernels are compiled for, each described as its driver describes one real device."""

from dataclasses import replace
from typing import NamedTuple

from onnxruntime_ep_opencl.kernels_cl.target.device_info import DeviceInfo
from scripts.vendors import listings
from scripts.vendors.compilers import Amd, Compiler, Intel, Mesa

_KIB, _GIB = 1 << 10, 1 << 30
_HALF, _DOUBLE = {"cl_khr_fp16"}, {"cl_khr_fp64"}
_INTEL = {"cl_intel_subgroups", "cl_intel_required_subgroup_size", "cl_khr_subgroups", "cl_khr_integer_dot_product"}
_DPAS = {"cl_intel_subgroup_matrix_multiply_accumulate"}


class Target(NamedTuple):
    compiler: Compiler
    info: DeviceInfo


def _gpu(name: str, vendor: str, units: int, group: int, local_kib: int, extensions: set[str]) -> DeviceInfo:
    sizes = units, group, local_kib * _KIB, 2 * _GIB, 8 * _GIB
    return DeviceInfo(name, vendor, False, *sizes, extensions=frozenset(extensions | _HALF), image_pixels=1 << 27)


def _intel(device: str, name: str, units: int, group: int, local_kib: int, narrowest: int, more: set[str]) -> Target:
    info = _gpu(name, "Intel(R) Corporation", units, group, local_kib, _INTEL | more)
    sizes = tuple(size for size in (8, 16, 32) if size >= narrowest)
    return Target(
        Intel(device), replace(info, version=(3, 0), has_ieee_half=True, rounds_division=True, sub_group_sizes=sizes)
    )


def _amd(device: str, units: int, wave: int) -> Target:
    info = _gpu(device, "Advanced Micro Devices, Inc.", units, 256, 64, {"cl_khr_subgroups", *_DOUBLE})
    return Target(Amd(device), replace(info, has_ieee_half=True, rounds_division=True, sub_group_sizes=(wave,)))


def _mesa(compiler: Mesa, name: str, vendor: str, units: int, group: int, local_kib: int) -> Target:
    info = _gpu(name, vendor, units, group, local_kib, {"cl_khr_integer_dot_product"})
    info = replace(info, is_mesa=True, version=(3, 0), has_flushing_half=True, has_fma=vendor != "Qualcomm")
    return Target(compiler, info)


_PANFROST = {"RUSTICL_ENABLE": "panfrost", "PAN_GPU_ID": "a867", "BIFROST_MESA_DEBUG": "shaderdb"}
_FREEDRENO = {"RUSTICL_ENABLE": "freedreno", "FD_GPU_ID": "740", "IR3_SHADER_DEBUG": "cs"}
_RADEONSI = {"RUSTICL_ENABLE": "radeonsi", "AMDGPU_GPU_ID": "navi21", "AMD_DEBUG": "cs,asm,stats"}
TARGETS = {
    "tgllp": _intel("tgllp", "Intel(R) Iris(R) Xe Graphics", 96, 512, 64, 8, set()),
    "dg2": _intel("dg2", "Intel(R) Arc(TM) A770 Graphics", 512, 1024, 64, 8, _DPAS),
    "mtl": _intel("mtl", "Intel(R) Arc(TM) Graphics", 128, 1024, 64, 8, _DOUBLE),
    "bmg": _intel("bmg", "Intel(R) Arc(TM) B580 Graphics", 160, 1024, 128, 16, _DPAS | _DOUBLE),
    "gfx90c": _amd("gfx90c", 8, 64),
    "gfx1030": _amd("gfx1030", 36, 32),
    "gfx1100": _amd("gfx1100", 48, 32),
    "gfx1201": _amd("gfx1201", 32, 32),
    "gfx942": _amd("gfx942", 304, 64),
    "mali": _mesa(Mesa("panfrost", _PANFROST, listings.mali, "arm64"), "Mali-G610", "Arm", 4, 256, 32),
    "adreno": _mesa(Mesa("freedreno", _FREEDRENO, listings.adreno), "FD740", "Qualcomm", 9999, 1024, 32),
    "radeon": _mesa(Mesa("amdgpu", _RADEONSI, listings.radeon), "AMD Radeon RX 6800", "AMD", 60, 1024, 64),
}
