"""Matmul tiles for any matrix instruction that the target describes: float16 operands, float32 accumulators."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from onnxruntime_ep_opencl.kernels_cl.backends.portable.costs import PortableCosts
from onnxruntime_ep_opencl.kernels_cl.backends.portable.tile import MOST_OCCUPANCY, MULTIPLIERS, SplitTile
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.operand_loads import is_gathered
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Arithmetic, Expr
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul, Problem
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import WeightLayout
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_K = 32
_LAYOUT = WeightLayout(32, _K)


@dataclass(frozen=True)
class MatrixTile(SplitTile):
    instruction: str
    lanes: int
    sub_group_rows: int
    sub_group_columns: int

    family = "matrix"

    @property
    def group_size(self) -> int:
        return self.M // self.sub_group_rows * self.N // self.sub_group_columns * self.lanes

    @property
    def pitch(self) -> int:
        """Halves in a line of an operand in local memory. The padding spreads the lines over the banks."""
        return self.K + 8

    @property
    def local_bytes(self) -> int:
        """For the operands, and later for one row of sub-groups' results."""
        return max(2 * (self.M + self.N) * self.pitch, 4 * self.sub_group_rows * self.N)

    def fits(self, arithmetic: Arithmetic, profile: Profile) -> bool:
        return (
            self.group_size <= profile.group_size
            and self.local_bytes <= profile.local_bytes
            # The operands' fragments take as many registers again.
            and 2 * self.sub_group_rows * self.sub_group_columns <= profile.accumulators * self.lanes
        )

    def _cycles(self, problem: Problem, profile: Profile, costs: PortableCosts) -> float:
        results = self.M * self.N
        reads = results / self.sub_group_rows + results / self.sub_group_columns
        fetched = self.M * (2 * problem.left_loads - 1) + self.N
        k_tile = self.K * (results * costs.matrix_rate + reads * costs.local_read + fetched * costs.fetch) / MULTIPLIERS

        def wave(groups: int) -> float:
            looping = self._k_tiles(problem) * math.hypot((groups + costs.barrier) * k_tile, costs.latency)
            return looping + groups * results * costs.store / MULTIPLIERS + costs.start * costs.latency

        by_registers = profile.unit_registers // (results + 64 * self.group_size)
        occupancy = max(1, min(by_registers, profile.unit_local_bytes // self.local_bytes, MOST_OCCUPANCY))
        waves, rest = divmod(self._groups_per_unit(problem, profile), occupancy)
        return waves * wave(occupancy) + (wave(rest) if rest else 0)

    def _kernel(self, matmul: Matmul, parts: Matmul, profile: Profile, enabled: Index) -> Kernel:
        def right_at(batch: Index, column: Index, k: Index) -> Expr:
            return matmul.right_at(batch, column, k, _LAYOUT)

        builder = KernelBuilder(profile)
        operands = {
            "left": self.define_left(matmul, builder),
            "right": self.define_quads(builder, "right", matmul, right_at, ix.ceil_div(matmul.N, self.N) * self.N),
        }
        (instruction,) = (each for each in profile.matrix_instructions if each.name == self.instruction)
        # The narrowest sub-groups have the largest fragments. Two turns of them leave no room for a gather's addresses.
        (batch, row, *_), k, lane = self.operand_position(matmul, matmul.M, 4)
        is_crowded = self.lanes <= 8 and is_gathered(matmul.left_at(batch, row, k), lane)
        values = {"operands": operands, "instruction": instruction, "is_crowded": is_crowded}
        return self._build("matrix", matmul, parts, builder, enabled, self.group_size, **values)


def matrix_tiles(arithmetic: Arithmetic, profile: Profile) -> Iterator[MatrixTile]:
    for instruction in profile.matrix_instructions if arithmetic == "fp16" else ():
        if instruction.fragments:
            lanes = instruction.fragments.lanes
            for rows, columns, items in (
                (32, 32, 64),
                (64, 32, 128),
                (64, 64, 128 if lanes > 16 else 256),
                (128, 64, 256),
            ):
                share = rows * columns * lanes // items
                own_rows = 1 << (share.bit_length() - 1) // 2
                yield MatrixTile(rows, columns, _K, 1, instruction.name, lanes, own_rows, share // own_rows)
