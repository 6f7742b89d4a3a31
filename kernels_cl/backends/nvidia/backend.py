"""The back end for NVIDIA's tensor cores, through inline PTX. Without that, it emulates them for tests."""

from collections.abc import Iterable, Iterator, Sequence

from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.attention import prepacked_sizes, tensor_core_attention
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.chains import chains_in
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.fused_reduction import fusable_sizes
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.gemv import GEMV_ROWS, gemv_kernels
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.mixed_input import mixed_input_kernels
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.mma import mma_shapes
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.projection import (
    dense_projection,
    nbits_projection,
    suits_dense_gemv,
    suits_nbits,
)
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.ptx import finish_binary
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.tile import launchable
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.wgmma import WgmmaTile, wgmma_shapes
from onnxruntime_ep_opencl.kernels_cl.backends.protocol import Backend
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.generic.reduction import Rows
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.attention import Attention
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul, Problem
from onnxruntime_ep_opencl.kernels_cl.specs.matmul_nbits import MatmulNBits
from onnxruntime_ep_opencl.kernels_cl.specs.tile import Tile
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import WeightLayout
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile


class NvidiaBackend(Backend):
    def matmul_tiles(self, problem: Problem, profile: Profile) -> Iterator[Tile]:
        return launchable([*mma_shapes(problem), *wgmma_shapes(problem, profile)], problem, profile)

    def shared_layout(self, matmul: Matmul, tiles: Sequence[Tile], profile: Profile) -> WeightLayout | None:
        copying = next((tile for tile in tiles if isinstance(tile, WgmmaTile) and tile.copies_weights), None)
        # `mma` gathers from fragments more slowly, so small weights of float16 or tf32 are kept twice.
        is_large = matmul.arithmetic == "fp32" or self.gemv_rows(matmul, profile)
        return copying.layout(matmul) if copying and is_large else None

    def gemv_rows(self, matmul: Matmul, profile: Profile) -> int:
        return GEMV_ROWS if suits_dense_gemv(matmul, profile) else 0

    def gemv_kernels(self, matmul: Matmul, profile: Profile) -> list[Kernel]:
        return gemv_kernels(dense_projection(matmul), profile)

    def nbits_kernels(self, matmul: MatmulNBits, profile: Profile) -> tuple[list[Kernel], int | None]:
        if not suits_nbits(matmul, profile):
            return [], 0
        projection = nbits_projection(matmul)
        kernels = gemv_kernels(projection, profile)
        if not profile.has_instruction("wgmma"):
            return kernels, GEMV_ROWS
        return kernels + mixed_input_kernels(projection, profile, ix.at_least(matmul.M, GEMV_ROWS + 1)), None

    def fused_reduction_sizes(self, matmul: Matmul, rows: Rows) -> Index:
        return fusable_sizes(matmul, rows)

    def attention_kernels(self, attention: Attention, profile: Profile) -> list[Kernel]:
        return tensor_core_attention(attention, profile)

    def reads_keys_once(self, attention: Attention, profile: Profile) -> bool:
        return prepacked_sizes(attention, profile) == 1

    def chains(self, kernels: Sequence[Kernel], profile: Profile) -> Iterable[tuple[list[int], Kernel]]:
        return () if profile.info.misbuilds_branches else chains_in(kernels, profile)

    def finish_binary(self, binary: bytes, source: str) -> bytes:
        return finish_binary(binary, source)


BACKEND = NvidiaBackend()
