"""The back end for any GPU: plain OpenCL C 1.2, with sub-groups and float16 where the target has them."""

from collections.abc import Iterator

from onnxruntime_ep_opencl.kernels_cl.backends.portable.attention import portable_attention
from onnxruntime_ep_opencl.kernels_cl.backends.portable.matmul import portable_tiles
from onnxruntime_ep_opencl.kernels_cl.backends.protocol import Backend
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.specs.attention import Attention
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Problem
from onnxruntime_ep_opencl.kernels_cl.specs.tile import Tile
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile


class PortableBackend(Backend):
    def matmul_tiles(self, problem: Problem, profile: Profile) -> Iterator[Tile]:
        return portable_tiles(problem, profile)

    def attention_kernels(self, attention: Attention, profile: Profile) -> list[Kernel]:
        return portable_attention(attention, profile)


BACKEND = PortableBackend()
