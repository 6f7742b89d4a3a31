"""Matmul tiles that use `mma`, which suit small products."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.costs import MMA_COSTS, TensorCoreCosts
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.fragments import FRAGMENT_WORDS
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.fused_reduction import has_few_rows
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.tile import TensorCoreTile
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import power_of_two_from
from onnxruntime_ep_opencl.kernels_cl.generic.reduction import row_code
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul, Problem
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_MOST_REDUCTION_PASSES = 2
_LARGE_PRODUCT = 1_000_000_000  # from there on, warps that load for themselves wait for memory


@dataclass(frozen=True)
class MmaTile(TensorCoreTile):
    """Each warp loads its own operands for `mma`: no barriers, which suits small products."""

    warp_rows: int
    warp_columns: int
    sliced_k: int
    """Sliced-K: so many warps share the K of one warp's results."""
    template = "backends/nvidia/matmul_mma"
    name = "contraction_warps"
    family = "mma"
    costs = MMA_COSTS

    @cached_property
    def group_size(self) -> int:
        return 32 * (self.M // self.warp_rows) * (self.N // self.warp_columns) * self.sliced_k

    @property
    def slices(self) -> int:
        return self.sliced_k

    @cached_property
    def quads(self) -> tuple[int, int]:
        return self.warp_rows * self.K // 128, self.warp_columns * self.K // 128

    def registers(self, problem: Problem) -> float:
        acc = self.warp_rows * self.warp_columns / 32 * (1 + self.flushes(problem))
        return 28 + acc + sum(self.quads) * (4 + FRAGMENT_WORDS[problem.arithmetic] * 16 / self.K)

    def estimate(self, problem: Problem, profile: Profile, costs: TensorCoreCosts) -> float:
        is_large = math.prod(problem[:4]) > _LARGE_PRODUCT
        return super().estimate(problem, profile, costs) * (costs.crowding if is_large else 1)

    def can_fuse_reduction(self, problem: Problem) -> bool:
        return self.reduction_team(problem.N) is not None

    def reduction_team(self, columns: int) -> int | None:
        """Work-items for each row of a fused reduction, if this tile is quick with one."""
        team = min(max(self.group_size // self.M, power_of_two_from(columns // 32)), 32)
        return team if self.split_k == 1 and self.M * team <= _MOST_REDUCTION_PASSES * self.group_size else None

    def settings(self, matmul: Matmul, builder: KernelBuilder) -> dict[str, Any]:
        if matmul.reduction is None:
            return {"reduction": None}
        code = row_code(matmul.reduction, builder, self.reduction_team(ix.static(matmul.N)))
        return {"reduction": code, "fuses_reduction": has_few_rows(matmul)}

    def k_tile_cycles(self, problem: Problem, costs: TensorCoreCosts) -> tuple[float, float]:
        warps, multiplying = self.group_size // 32, self.multiplying(problem, costs)
        left = self.quads[0] * (1 + (problem.left_loads - 1) * costs.extra_load) * costs.left
        loading = left + self.quads[1] * costs.right
        return costs.k_tile + (multiplying / warps + loading) * costs.serial, multiplying + loading * warps


_WARP_SHAPES = (
    (16, 16, 16, 16),
    (16, 32, 16, 32),
    (32, 16, 32, 16),
    (32, 32, 32, 32),
    (32, 32, 32, 16),
    (32, 48, 32, 24),
    (64, 32, 32, 32),
    (64, 16, 16, 16),
    (64, 64, 32, 32),
)
_SHAPES = [
    MmaTile(rows, columns, depth, 1, 1, warp_rows, warp_columns, sliced_k)
    for (rows, columns, warp_rows, warp_columns), sliced_k, depth in itertools.product(
        _WARP_SHAPES, (1, 2, 4, 8, 16), (16, 32)
    )
]


def mma_shapes(problem: Problem) -> Iterator[TensorCoreTile]:
    deepest = max(problem.K + 8, 16)
    return (tile for tile in _SHAPES if 64 <= tile.group_size <= 512 and tile.K * tile.sliced_k <= deepest)
