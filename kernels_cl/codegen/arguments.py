"""Keeps a kernel within the bytes of arguments that every OpenCL device takes."""

from dataclasses import replace

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT64, Buffer
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

MOST_ARGUMENT_BYTES = 1024
_SCALARS_PER_LAUNCH = 120


def argument_bytes(kernel: Kernel) -> int:
    return 8 * (len(kernel.buffers) + len(kernel.scalars))


def within_argument_limit(kernel: Kernel, profile: Profile) -> list[Kernel]:
    """The kernel itself, or else launches that put its scalars in a buffer, and the kernel that reads them there."""
    if argument_bytes(kernel) <= MOST_ARGUMENT_BYTES:
        return [kernel]
    starts = range(0, len(kernel.scalars), _SCALARS_PER_LAUNCH)
    table = Buffer(INT64, len(starts) * _SCALARS_PER_LAUNCH)
    code = f"{kernel.sizes_type}#define sizes (*(global const Sizes *)size_table)\n{kernel.code}"
    reader = replace(kernel, code=code, arguments={**kernel.arguments, table: "size_table"}, scalars=(), block=0)
    if argument_bytes(reader) > MOST_ARGUMENT_BYTES:
        raise ValueError(f"the kernel {kernel.name} has {len(kernel.buffers)} buffers, which is more than it can take")
    builder = KernelBuilder(profile)
    *values, start = (builder.scalar(ix.Symbol()) for _ in range(_SCALARS_PER_LAUNCH + 1))
    writer = builder.build("codegen/sizes", ix.minimum(kernel.groups, 1), 1, table=table, values=values, start=start)
    padded = kernel.scalars + (0,) * _SCALARS_PER_LAUNCH
    return [*(replace(writer, scalars=(*padded[n : n + _SCALARS_PER_LAUNCH], n)) for n in starts), reader]
