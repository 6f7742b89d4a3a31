"""The tile step for tensor cores that take `wgmma`, which suits large products."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from onnxruntime_ep_opencl.kernels_cl import index as ix
from onnxruntime_ep_opencl.kernels_cl.contraction import Contraction, Packing, Problem
from onnxruntime_ep_opencl.kernels_cl.expr import INT32, from_index, walk
from onnxruntime_ep_opencl.kernels_cl.kernel import KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.prefetch import Copy, define_copy
from onnxruntime_ep_opencl.kernels_cl.profiles import Profile
from onnxruntime_ep_opencl.kernels_cl.step_tensor import WORDS, Costs, TensorTile
from onnxruntime_ep_opencl.kernels_cl.word_packing import WIDEST_TILE, WordPacking

_SMALL_PRODUCT = 250_000_000
_MOST_STAGES = 6
_SHARED_STAGES = 3  # one that is read, one that is filled, and one that slower warps may still read


@dataclass(frozen=True)
class WarpGroupTile(TensorTile):
    """Four warps multiply 64 rows at a time with `wgmma`, which reads the right operand from local memory."""

    copies_weights: bool = False
    """Whether the right operand is packed as words. Otherwise the warps convert it."""
    reads_ahead: bool = False
    template = "contraction_warp_groups"
    residencies = 2
    costs = Costs(0.796, 13.7, 4.51, 1, 2.28, 93.1, 0.116, 422, 4080, 0.0297, 2.69)

    @property
    def group_size(self) -> int:
        return 2 * self.rows

    @property
    def quads(self) -> tuple[int, int]:
        return self.depth // 8, 0 if self.copies_weights else math.ceil(self.columns * self.depth / 4 / self.group_size)

    def registers(self, problem: Problem) -> float:
        left, right = self.quads
        words = WORDS[problem.arithmetic]
        fetched = left * problem.left_bytes * self.reads_ahead + right * min(words + 1, 4)
        return 30 + self.columns / 2 * (1 + self.keeps_totals(problem)) + left * words + fetched

    def _stages(self, problem: Problem, profile: Profile) -> tuple[int, int] | None:
        """The longest rings that fit, for the right operand and the left."""
        right_bytes = self.columns * self.depth * WORDS[problem.arithmetic]
        left_bytes = self.rows * self.depth * problem.left_bytes
        turns = self.turns(problem.depth)
        for length in range(min(_MOST_STAGES, max(turns, 3)), 2, -1):
            right = max(min(length, turns), 2) if self.copies_weights else _SHARED_STAGES
            for left in (min(length, turns), min(length - 1, turns)):
                if right * right_bytes + left * left_bytes <= self.room(profile):
                    return right, left
        return None

    def fits(self, problem: Problem, profile: Profile) -> bool:
        return super().fits(problem, profile) and self._stages(problem, profile) is not None

    def packing(self, product: Contraction) -> Packing:
        if not self.copies_weights:
            return super().packing(product)
        words = WORDS[product.arithmetic]
        return WordPacking(8, 128 if words == 2 else 64, words)

    def settings(self, product: Contraction, builder: KernelBuilder) -> dict[str, object]:
        stages, left_stages = self._stages(product.problem, builder.profile) or (_SHARED_STAGES, 1)
        return {
            "stages": stages,
            "left_stages": left_stages,
            "reads_ahead": self.reads_ahead,
            "left_copy": self._define_left_copy(product, builder),
            "right_copy": self._define_right_copy(product, builder) if self.copies_weights else None,
        }

    def _define_left_copy(self, product: Contraction, builder: KernelBuilder) -> Copy | None:
        """Define `locate_left(batch, row, step, unit)` for the widest units that lie in one piece."""
        for quads in (4, 2, 1):
            if quads * product.problem.left_bytes <= 4:
                parameters, k, lane = self.operand_position(product, self.padded_rows(product), 4 * quads)
                value = product.left_at(*parameters[:2], k)
                if copy := define_copy(builder, "left", parameters, value, lane):
                    return copy
        return None

    def _define_right_copy(self, product: Contraction, builder: KernelBuilder) -> object:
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
    for rows, widths in {128: (32, 48, 64, 96, 128, 144, 160, 192, WIDEST_TILE), 64: (32, 64, 96, 128)}.items():
        for columns in widths:
            yield WarpGroupTile(rows, columns, depth, 1, 1, problem.has_plain_weights)
