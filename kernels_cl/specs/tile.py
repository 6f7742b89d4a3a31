"""A tile: one way for a back end to compute a matmul, with an estimate of its time."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from onnxruntime_ep_opencl.kernels_cl.codegen.c_types import c_type
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.operand_loads import Operand, define_operand
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Expr
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul, Problem, tuning_key
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile


@dataclass(frozen=True)
class Tile(ABC):
    """A work-group takes M by N results, one k-tile of K at a time."""

    M: int
    N: int
    K: int
    split_k: int
    """Split-K: so many work-groups share the K of one tile."""

    family: ClassVar[str]
    """Names the kind of tile in stored tuning, and so must not change."""
    costs: ClassVar[Any] = ()
    """A named tuple of the constants in `estimate`, which `scripts/fit_costs.py` fits to measurements."""

    @property
    def key(self) -> str:
        return f"{self.family} {tuning_key(asdict(self))}"

    @property
    def variant(self) -> str:
        """Tiles of one variant reach the hardware by the same path, so one of them is tested and timed for all."""
        return self.family

    def costs_for(self, problem: Problem) -> Any:
        """`costs`, unless the problem's arithmetic has constants of its own."""
        return self.costs

    def can_fuse_reduction(self, problem: Problem) -> bool:
        """Whether it is quick with a `Matmul.reduction`."""
        return False

    def count(self, sizes: Matmul | Problem) -> Index:
        return sizes.batch * ix.ceil_div(sizes.M, self.M) * ix.ceil_div(sizes.N, self.N)

    def geometry(self, matmul: Matmul) -> dict[str, Any]:
        """What every template needs in order to find its tile and its share of K."""
        k_tiles = ix.ceil_div(matmul.K, self.K)
        return {
            "matmul": matmul,
            "tile": self,
            "row_tiles": ix.ceil_div(matmul.M, self.M),
            "column_tiles": ix.ceil_div(matmul.N, self.N),
            "has_whole_tiles": matmul.M % self.M == 0 == matmul.N % self.N,
            "k_tiles": k_tiles,
            "k_tiles_per_split": ix.ceil_div(k_tiles, self.split_k),
            "sum_type": c_type(matmul.result_type),
        }

    def define_left(self, matmul: Matmul, builder: KernelBuilder) -> Operand:
        """Define the operand `left(batch, row, k_tile, quad)`, which gives four neighbouring k."""
        return self.define_quads(builder, "left", matmul, matmul.left_at, self.padded_rows(matmul))

    def padded_rows(self, matmul: Matmul) -> Index:
        return ix.ceil_div(matmul.M, self.M) * self.M

    def operand_position(self, matmul: Matmul, lines: Index, width: int) -> tuple[list[ix.Var], Index, ix.Var]:
        """A hook's parameters `(batch, line, k_tile, unit)` for units of `width` neighbouring k; k; and its lane."""
        batch, line, lane = ix.Var(matmul.batch, "batch"), ix.Var(lines, "line"), ix.Var(width)
        k_tile, unit = ix.Var(ix.ceil_div(matmul.K, self.K), "k_tile"), ix.Var(self.K // width, "unit")
        return [batch, line, k_tile, unit], k_tile * self.K + unit * width + lane, lane

    def define_quads(
        self, builder: KernelBuilder, name: str, matmul: Matmul, operand: Callable[..., Expr], lines: Index
    ) -> Operand:
        parameters, k, lane = self.operand_position(matmul, lines, 4)
        return define_operand(builder, name, parameters, parameters[1], operand(*parameters[:2], k), lane)

    @abstractmethod
    def estimate(self, problem: Problem, profile: Profile, costs: Any) -> float:
        """Time in clock cycles, for `self.costs` or others of that form."""

    @abstractmethod
    def kernels(self, matmul: Matmul, profile: Profile, enabled: Index) -> list[Kernel]: ...
