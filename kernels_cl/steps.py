"""Gives a contraction to the tile step of the device's profile."""

from onnxruntime_ep_opencl.kernels_cl.contraction import Contraction
from onnxruntime_ep_opencl.kernels_cl.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.profiles import Profile
from onnxruntime_ep_opencl.kernels_cl.step_cpu import cpu_kernels
from onnxruntime_ep_opencl.kernels_cl.step_portable import portable_kernels

_STEPS = {"cpu": cpu_kernels, "portable": portable_kernels, "tensor": portable_kernels}


def contraction_kernels(product: Contraction, profile: Profile) -> list[Kernel]:
    return _STEPS[profile.step](product, profile)
