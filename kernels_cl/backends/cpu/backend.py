"""The back end for CPU devices: one work-item for each core, wide vectors, and blocks that stay in cache."""

from onnxruntime_ep_opencl.kernels_cl.backends.cpu.attention import attention_on_cpu
from onnxruntime_ep_opencl.kernels_cl.backends.cpu.matmul import CPU_BLOCK
from onnxruntime_ep_opencl.kernels_cl.backends.protocol import Backend
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.specs.attention import Attention
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Problem
from onnxruntime_ep_opencl.kernels_cl.specs.tile import Tile
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile


class CpuBackend(Backend):
    fewest_queries = 0

    def matmul_tiles(self, problem: Problem, profile: Profile) -> list[Tile]:
        return [CPU_BLOCK]

    def attention_kernels(self, attention: Attention, profile: Profile) -> list[Kernel]:
        return [attention_on_cpu(attention, profile)]


BACKEND = CpuBackend()
