"""The back end for NVIDIA's tensor cores, through inline PTX. Without that, it emulates them for tests."""

from collections.abc import Iterator, Sequence

from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.attention import tensor_core_attention
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.fused_reduction import fusable_sizes
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.mma import mma_shapes
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.ptx import finish_binary
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.tile import launchable
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.wgmma import WgmmaTile, wgmma_shapes
from onnxruntime_ep_opencl.kernels_cl.backends.protocol import Backend
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.generic.reduction import Rows
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.attention import Attention
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul, Problem
from onnxruntime_ep_opencl.kernels_cl.specs.tile import Tile
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import WeightLayout
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile


class NvidiaBackend(Backend):
    def matmul_tiles(self, problem: Problem, profile: Profile) -> Iterator[Tile]:
        return launchable([*mma_shapes(problem), *wgmma_shapes(problem, profile)], problem, profile)

    def shared_layout(self, matmul: Matmul, tiles: Sequence[Tile]) -> WeightLayout | None:
        copying = next((tile for tile in tiles if isinstance(tile, WgmmaTile) and tile.copies_weights), None)
        # At fp32, fragments already take twice the weights' size.
        return copying.layout(matmul) if copying and matmul.arithmetic == "fp32" else None

    def fused_reduction_sizes(self, matmul: Matmul, rows: Rows) -> Index:
        return fusable_sizes(matmul, rows)

    def attention_kernels(self, attention: Attention, profile: Profile) -> list[Kernel]:
        return tensor_core_attention(attention, profile)

    def finish_binary(self, binary: bytes, source: str) -> bytes:
        return finish_binary(binary, source)


BACKEND = NvidiaBackend()
