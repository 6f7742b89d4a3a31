"""What the portable tiles share: split-K, the right operand, and the model of a compute unit."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxruntime_ep_opencl.kernels_cl.backends.portable.costs import PortableCosts
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.operand_loads import Operand, define_operand
from onnxruntime_ep_opencl.kernels_cl.codegen.watchdog import parts_of
from onnxruntime_ep_opencl.kernels_cl.generic.pointwise import pointwise_kernel
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Arithmetic, Buffer, Expr, Store, load
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import EXACT_RUN, Matmul, Problem
from onnxruntime_ep_opencl.kernels_cl.specs.tile import Tile
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import WeightLayout
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

LAYOUT = WeightLayout(32, 1)
MULTIPLIERS, MOST_OCCUPANCY = 128, 16  # of a compute unit
_MANY = 256
_HALF_RUN = 16
"""Products that are added in float16 before their sum moves to a float32."""


def run_length(arithmetic: Arithmetic, multiplied_as: str) -> int:
    """How many products an accumulator takes before it is flushed to a wider one; 0 for all."""
    return (
        _HALF_RUN if multiplied_as == "half" else EXACT_RUN if (arithmetic, multiplied_as) == ("exact", "float") else 0
    )


def result_registers(results: int, arithmetic: Arithmetic, multiplied_as: str) -> int:
    return results * (2 if run_length(arithmetic, multiplied_as) else 1)


@dataclass(frozen=True)
class SplitTile(Tile):
    """With split-K, a second kernel adds the parts."""

    costs = PortableCosts()

    @abstractmethod
    def fits(self, arithmetic: Arithmetic, profile: Profile) -> bool: ...

    @abstractmethod
    def _cycles(self, problem: Problem, profile: Profile, costs: PortableCosts) -> float:
        """Of the first kernel."""

    @abstractmethod
    def _kernel(self, matmul: Matmul, parts: Matmul, profile: Profile, enabled: Index) -> Kernel:
        """It reads the operands of `matmul`, and makes the stores of `parts`."""

    def _k_tiles(self, problem: Problem) -> int:
        return math.ceil(problem.K / self.K / self.split_k)

    def _groups_per_unit(self, problem: Problem, profile: Profile) -> int:
        return math.ceil(size_hint(self.count(problem)) * self.split_k / profile.info.compute_units)

    def estimate(self, problem: Problem, profile: Profile, costs: PortableCosts) -> float:
        parts = self.split_k * problem.batch * problem.M * problem.N / profile.info.compute_units
        adding = costs.launch + costs.part * parts if self.split_k > 1 else 0
        return self._cycles(problem, profile, costs) * profile.slowdown(self.variant) + adding

    def kernels(self, matmul: Matmul, profile: Profile, enabled: Index) -> list[Kernel]:
        if self.split_k == 1:
            return [self._kernel(matmul, matmul, profile, enabled)]
        shape, step = (matmul.batch, matmul.M, matmul.N), matmul.sums_per_store
        partial = Buffer(matmul.result_type, self.split_k * ix.product(shape) * enabled)

        def offset(part: Index, batch: Index, row: Index, column: Index) -> Index:
            return flatten((batch, part, row, column), (matmul.batch, self.split_k, *shape[1:]))

        def keep(part: Index, row: Index, column: Index, value: Expr) -> list[Store]:
            return [Store(partial, offset(part % self.split_k, part // self.split_k, row, column), value)]

        def total(*position: Index) -> Expr:
            first, *others = (load(partial, offset(part, *position)) for part in range(self.split_k))
            return sum(others, first)

        def finish(position: Sequence[Index]) -> list[Store]:
            batch, row, column = position
            return matmul.stores(*position, *(total(batch, row, column * step + side) for side in range(step)))

        parts = replace(matmul, batch=matmul.batch * self.split_k, stores=keep, is_gated=False)
        adding = pointwise_kernel((*shape[:2], matmul.N // step), finish, profile, enabled)
        return [self._kernel(matmul, parts, profile, enabled), adding]

    def _right(self, matmul: Matmul) -> tuple[list[ix.Var], Expr, ix.Var]:
        """The parameters `(batch, quad, k_tile, k)`, the value of four neighbouring columns, and its lane."""
        batch, k_tile = ix.Var(matmul.batch, "batch"), ix.Var(ix.ceil_div(matmul.K, self.K), "k_tile")
        quad, k, lane = ix.Var(ix.ceil_div(matmul.N, 4), "quad"), ix.Var(self.K, "k"), ix.Var(4)
        return [batch, quad, k_tile, k], matmul.right_at(batch, quad * 4 + lane, k_tile * self.K + k, LAYOUT), lane

    def define_right(self, matmul: Matmul, builder: KernelBuilder) -> Operand:
        parameters, value, lane = self._right(matmul)
        return define_operand(builder, "right", parameters, parameters[3], value, lane)

    def _build(
        self,
        template: str,
        matmul: Matmul,
        parts: Matmul,
        builder: KernelBuilder,
        enabled: Index,
        group_size: int,
        **values: object,
    ) -> Kernel:
        profile, k_tiles = builder.profile, ix.ceil_div(matmul.K, self.K * self.split_k)
        large = matmul.problem._replace(
            batch=1, M=self.M * _MANY * profile.info.compute_units, N=self.N, K=self.K * _MANY
        )
        cycles = self._cycles(large, profile, self.costs) / _MANY**2
        slowdown = profile.slowdown(self.variant)
        k_tile_cycles, groups = (
            math.ceil(cycles * (slowdown if slowdown < math.inf else 1)),
            self.count(parts) * enabled,
        )
        return builder.build(
            f"backends/portable/{template}",
            groups,
            group_size,
            name="contraction_portable",
            streaming="written",
            in_parts=parts_of(groups, k_tiles * k_tile_cycles, profile),
            **self.geometry(matmul),
            last_quad=None if matmul.N % self.N == 0 else ix.ceil_div(matmul.N, 4) - 1,
            store_width=parts.define_store(builder, widest=4),
            **values,
        )


@dataclass(frozen=True)
class RegisterTile(SplitTile):
    """Each work-item keeps a block of the results."""

    item_rows: int
    item_columns: int

    @property
    def across(self) -> int:
        return self.N // self.item_columns

    @property
    def down(self) -> int:
        return self.M // self.item_rows

    @property
    def accumulators(self) -> int:
        return self.item_rows * self.item_columns
