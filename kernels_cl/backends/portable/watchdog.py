"""Marks a kernel that could outlast a driver's watchdog, so that it is launched in parts."""

from dataclasses import replace

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile


def in_parts(kernel: Kernel, steps: Index, step_cycles: float, profile: Profile) -> Kernel:
    """Each work-group takes so many steps, each of which keeps a compute unit busy for so many cycles."""
    if profile.longest_launch_seconds is None:
        return kernel
    affordable = int(profile.longest_launch_seconds * profile.cycles_per_second / step_cycles)
    most = ix.maximum(affordable // ix.maximum(steps, 1), 1) * profile.info.compute_units
    if ix.always_below(kernel.groups, most + 1):
        return kernel
    code = f"#define IN_PARTS\n{kernel.code}"
    return replace(kernel, code=code, scalars=(*kernel.scalars, most), part_scalar=len(kernel.scalars))
