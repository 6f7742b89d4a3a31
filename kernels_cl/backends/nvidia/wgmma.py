"""The tile step for tensor cores that take `wgmma`, which suits large products."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.mma import WORDS, Costs, TensorTile
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.weight_layout import WIDEST_TILE, WordPacking, word_packing
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.operand_loads import Copy, define_copy
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT32, from_index, walk
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul, Packing, Problem
from onnxruntime_ep_opencl.kernels_cl.target.profiles import Profile

_SMALL_PRODUCT = 250_000_000
_WIDTHS = {64: (32, 64, 96, 128, 192), 128: (32, 48, 64, 96, 128, 144, 160, 192, WIDEST_TILE), 192: (64, 96, 128, 192)}
_MOST_STAGES = 6
_SHARED_STAGES = 3  # one that is read, one that is filled, and one that slower warps may still read
_SPARE_REGISTERS = 16
_FEEDERS, _FEEDER_REGISTERS = 128, 56


class Feeding(NamedTuple):
    """Cycles, fitted like `Costs`."""

    byte: float
    step: float
    """What each step takes longer without feeders."""
    quad: float
    """The same for each quad."""
    issue: float
    """The share of converting that keeps other warps waiting."""
    total: float
    """For moving the sums of eight columns out of the tensor cores."""


class Feeders(NamedTuple):
    registers: int
    others_registers: int


@dataclass(frozen=True)
class WarpGroupTile(TensorTile):
    """Four warps multiply 64 rows at a time with `wgmma`, which reads the right operand from local memory."""

    copies_weights: bool = False
    """Whether the right operand is packed as words. Otherwise the warps convert it."""
    has_feeders: bool = False
    """Whether four more warps fill the rings."""
    template = "backends/nvidia/matmul_wgmma"
    name = "contraction_warp_groups"
    residencies = 2
    costs = Costs(0.691, 7.49, 7.84, 131, 1590, 0.0914, 15.1, 23.3, 2640, 0.0324, 2.4)
    feeding = Feeding(0.00996, 165, 0.237, 5.27, 1.52)

    @property
    def group_size(self) -> int:
        return 2 * self.rows

    @property
    def quads(self) -> tuple[int, int]:
        return self.depth // 8, 0 if self.copies_weights else math.ceil(self.columns * self.depth / 4 / self.group_size)

    @property
    def _feeders(self) -> Feeders:
        each, sets = self.registers_each(self.group_size + _FEEDERS), self.rows // 64
        own = min(_FEEDER_REGISTERS, each)
        return Feeders(own, min((each * (sets + 1) - own) // sets // 8 * 8, 248))

    def launched_items(self, profile: Profile) -> int:
        return self.group_size + _FEEDERS * (self.has_feeders and profile.inline_ptx)

    @property
    def register_limit(self) -> int:
        return self._feeders.others_registers if self.has_feeders else super().register_limit

    def registers(self, problem: Problem) -> float:
        left, right = self.quads
        words, sums = WORDS[problem.arithmetic], self.columns / 2 * (1 + self.keeps_totals(problem))
        return (16 if self.has_feeders else 26) + sums + left * words + right * min(words + 1, 4)

    def step_cycles(self, problem: Problem) -> tuple[float, float]:
        costs, feeding, sets = self.costs, self.feeding, self.rows // 64
        (left, right), words = self.quads, WORDS[problem.arithmetic]
        converting = left * costs.left * words / 4 + right * costs.right
        converting += self.columns * feeding.total * (problem.arithmetic == "fp32") / 8
        waiting = costs.step
        if not self.has_feeders:
            converting += left * feeding.quad * problem.left_bytes / 4
            waiting += feeding.step
        loaded = self.depth * (self.rows * problem.left_bytes + self.columns * (words if self.copies_weights else 2))
        busy = costs.combined(self.multiplying(problem), loaded * feeding.byte, sets * converting * feeding.issue)
        return waiting + converting + self.multiplying(problem) / sets, busy

    def _reads_ahead(self, problem: Problem) -> bool:
        needed = self.registers(problem) + self.quads[0] * problem.left_bytes + _SPARE_REGISTERS
        return self.has_feeders and needed <= self.register_limit

    def _stages(self, problem: Problem, profile: Profile) -> tuple[int, int] | None:
        """The longest rings that fit, for the right operand and the left."""
        right_bytes = self.columns * self.depth * WORDS[problem.arithmetic]
        left_bytes = self.rows * self.depth * problem.left_bytes
        turns = self.turns(problem.depth)
        if self.has_feeders:
            length = min(self.room(profile) // (right_bytes + left_bytes), _MOST_STAGES, max(turns, 2))
            return (length, length) if length >= min(turns, 3) and length > 1 else None
        for length in range(min(_MOST_STAGES, max(turns, 3)), 2, -1):
            right = max(min(length, turns), 2) if self.copies_weights else _SHARED_STAGES
            for left in (min(length, turns), min(length - 1, turns)):
                if right * right_bytes + left * left_bytes <= self.room(profile):
                    return right, left
        return None

    def fits(self, problem: Problem, profile: Profile) -> bool:
        if self.has_feeders:
            # The assembler wants room for one product within the registers that a work-item starts with.
            at_start = self.registers_each(self.group_size + _FEEDERS)
            if self.resident > 2 or self.columns // 2 + self.depth // 2 + 24 > at_start:
                return False
        return super().fits(problem, profile) and self._stages(problem, profile) is not None

    def packing(self, product: Matmul) -> Packing:
        return word_packing(product.arithmetic) if self.copies_weights else super().packing(product)

    def settings(self, product: Matmul, builder: KernelBuilder) -> dict[str, object]:
        stages, left_stages = self._stages(product.problem, builder.profile) or (_SHARED_STAGES, 1)
        return {
            "stages": stages,
            "left_stages": left_stages,
            "feeders": self._feeders if self.has_feeders and builder.profile.inline_ptx else None,
            "left_copy": self._define_left_copy(product, builder),
            "reads_ahead": self._reads_ahead(product.problem),
            "right_copy": self._define_right_copy(product, builder) if self.copies_weights else None,
        }

    def _define_left_copy(self, product: Matmul, builder: KernelBuilder) -> Copy | None:
        """Define `locate_left(batch, row, step, unit)` for the widest units that lie in one piece."""
        for quads in (4, 2, 1):
            if quads * product.problem.left_bytes <= 4:
                parameters, k, lane = self.operand_position(product, self.padded_rows(product), 4 * quads)
                value = product.left_at(parameters[0], parameters[1], k)
                if copy := define_copy(builder, "left", parameters, value, lane):
                    return copy
        return None

    def _define_right_copy(self, product: Matmul, builder: KernelBuilder) -> object:
        """Define `locate_right(batch, group of eight columns, plane)`, and return the buffer."""
        packing = self.packing(product)
        assert isinstance(packing, WordPacking)
        batch, group = ix.Var(product.batch, "batch"), ix.Var(ix.ceil_div(product.columns, 8), "group")
        plane = ix.Var(ix.ceil_div(product.depth, self.depth) * (self.depth // packing.plane_depth), "plane")
        first = product.right(batch, 8 * group, plane * packing.plane_depth, packing)
        (source,) = (node for node in walk(first) if node.op == "load")
        builder.load_hook("locate_right", [batch, group, plane], from_index(source.args[0], INT32))
        return source.attr


def warp_group_shapes(problem: Problem, profile: Profile) -> Iterator[TensorTile]:
    if not profile.warp_groups or problem.left_loads > 1 or math.prod(problem[:4]) <= _SMALL_PRODUCT:
        return
    depth = 64 if WORDS[problem.arithmetic] == 2 else 32
    for rows, widths in _WIDTHS.items():
        for columns in widths:
            if columns >= problem.columns + 32:
                break
            if rows <= 128:
                yield WarpGroupTile(rows, columns, depth, 1, 1, problem.has_plain_weights)
            if problem.has_plain_weights and problem.left_is_dense:
                yield WarpGroupTile(rows, columns, depth, 1, 1, True, has_feeders=True)
                if rows * columns <= 64 * 128 and problem.depth >= 8 * depth:
                    yield WarpGroupTile(rows, columns, 2 * depth, 1, 1, True, has_feeders=True)
