"""Matmul tiles for tensor cores that take `wgmma`, which suit large products."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.costs import WGMMA_COSTS, WGMMA_HALF_COSTS, TensorCoreCosts
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.fragments import FRAGMENT_WORDS, fragment_format
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.tile import TensorCoreTile
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.weight_layout import WIDEST_TILE, FragmentLayout, fragment_layout
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.operand_loads import Copy, define_copy
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT32, Buffer, from_index, walk
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import recombined
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul, Problem
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import WeightLayout
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_SMALL_PRODUCT, _SMALL_HALF_PRODUCT = 250_000_000, 120_000_000
_WIDTHS = {
    64: (32, 64, 96, 128, 192),
    128: (32, 48, 64, 96, 128, 144, 160, 192, 224, WIDEST_TILE),
    192: (64, 96, 128, 192),
}
_MOST_STAGES = 6
_SHARED_STAGES = 3  # one that is read, one that is filled, and one that slower warps may still read
_SPARE_REGISTERS = 16
_SHORTEST_MAPPED = 2048
_PRODUCERS, _PRODUCER_REGISTERS = 128, 56


class ProducerRegisters(NamedTuple):
    registers: int
    consumer_registers: int


class TensorMap(NamedTuple):
    buffer: Buffer
    maps: Buffer
    """Room for each work-group's description of it."""


@dataclass(frozen=True)
class WgmmaTile(TensorCoreTile):
    """Four warps multiply 64 rows at a time with `wgmma`, which reads the right operand from local memory."""

    copies_weights: bool = False
    """Whether the right operand is prepacked as MMA fragments. Otherwise the warps convert it."""
    has_producers: bool = False
    """Whether four producer warps fill the pipeline stages."""
    template = "backends/nvidia/matmul_wgmma"
    name = "contraction_warp_groups"
    occupancies = 2
    family = "wgmma"
    costs = WGMMA_COSTS

    def costs_for(self, problem: Problem) -> TensorCoreCosts:
        return WGMMA_HALF_COSTS if problem.arithmetic == "fp16" else self.costs

    @property
    def group_size(self) -> int:
        return 2 * self.M

    @cached_property
    def quads(self) -> tuple[int, int]:
        return self.K // 8, 0 if self.copies_weights else math.ceil(self.N * self.K / 4 / self.group_size)

    @cached_property
    def _producers(self) -> ProducerRegisters:
        each, sets = self.registers_each(self.group_size + _PRODUCERS), self.M // 64
        own = min(_PRODUCER_REGISTERS, each)
        return ProducerRegisters(own, min((each * (sets + 1) - own) // sets // 8 * 8, 248))

    def launched_items(self, profile: Profile) -> int:
        return self.group_size + _PRODUCERS * (self.has_producers and profile.inline_ptx)

    @cached_property
    def register_limit(self) -> int:
        return self._producers.consumer_registers if self.has_producers else super().register_limit

    def registers(self, problem: Problem) -> float:
        left, right = self.quads
        words, acc = FRAGMENT_WORDS[problem.arithmetic], self.N / 2 * (1 + self.flushes(problem))
        return (16 if self.has_producers else 26) + acc + left * words + right * min(words + 1, 4)

    def k_tile_cycles(self, problem: Problem, costs: TensorCoreCosts) -> tuple[float, float]:
        sets = self.M // 64
        (left, right), words = self.quads, FRAGMENT_WORDS[problem.arithmetic]
        converting = left * costs.left * words / 4 + right * costs.right
        converting += self.N * costs.flush * (problem.arithmetic == "fp32") / 8
        converting += 0 if problem.left_is_dense else left * costs.gather
        waiting = costs.k_tile
        if not self.has_producers:
            converting += left * costs.own_quad * problem.left_bytes / 4
            waiting += costs.own_k_tile
        right_bytes = words if self.copies_weights else 2
        loading = self.K * (self.M * problem.left_bytes * costs.left_byte + self.N * right_bytes * costs.right_byte)
        busy = costs.combined(self.multiplying(problem, costs), loading, sets * converting * costs.issue)
        return waiting + converting + self.multiplying(problem, costs) / sets, busy

    def _reads_ahead(self, problem: Problem) -> bool:
        needed = self.registers(problem) + self.quads[0] * problem.left_bytes + _SPARE_REGISTERS
        return self.has_producers and needed <= self.register_limit

    def _stages(self, problem: Problem, profile: Profile) -> tuple[int, int] | None:
        """The most pipeline stages that fit, for the right operand and the left."""
        right_bytes = self.N * self.K * FRAGMENT_WORDS[problem.arithmetic]
        left_bytes = self.M * self.K * problem.left_bytes
        iterations = self.iterations(problem.K)
        if self.has_producers:
            length = min(self.room(profile) // (right_bytes + left_bytes), _MOST_STAGES, max(iterations, 2))
            return (length, length) if length >= min(iterations, 3) and length > 1 else None
        for length in range(min(_MOST_STAGES, max(iterations, 3)), 2, -1):
            right = max(min(length, iterations), 2) if self.copies_weights else _SHARED_STAGES
            for left in (min(length, iterations), min(length - 1, iterations)):
                if right * right_bytes + left * left_bytes <= self.room(profile):
                    return right, left
        return None

    def fits(self, problem: Problem, profile: Profile) -> bool:
        if self.has_producers:
            # ptxas wants room for one wgmma within the registers that a work-item starts with.
            at_start = self.registers_each(self.group_size + _PRODUCERS)
            if self.occupancy > 2 or self.N // 2 + self.K // 2 + 24 > at_start:
                return False
        return super().fits(problem, profile) and self._stages(problem, profile) is not None

    def layout(self, matmul: Matmul) -> WeightLayout:
        if not self.copies_weights:
            return super().layout(matmul)
        in_order = matmul.arithmetic == "fp16" and matmul.has_plain_halves
        return fragment_layout(fragment_format(matmul.arithmetic, matmul.K), in_order)

    def settings(self, matmul: Matmul, builder: KernelBuilder) -> dict[str, Any]:
        stages, left_stages = self._stages(matmul.problem, builder.profile) or (_SHARED_STAGES, 1)
        layout, has_producers = self.layout(matmul), self.has_producers and builder.profile.inline_ptx
        in_order = self.copies_weights and isinstance(layout, FragmentLayout) and layout.in_order
        left_copy = self._define_left_copy(matmul, builder)
        assert left_copy or not in_order
        return {
            "in_order": in_order,
            "tensor_map": self._tensor_map(matmul) if in_order and has_producers else None,
            "stages": stages,
            "left_stages": left_stages,
            "producers": self._producers if has_producers else None,
            "left_copy": left_copy,
            "reads_ahead": self._reads_ahead(matmul.problem),
            "right_copy": self._define_right_copy(matmul, builder) if self.copies_weights else None,
        }

    def _tensor_map(self, matmul: Matmul) -> TensorMap | None:
        """If the left operand is a plain matrix, and long enough to repay the microsecond that describing it takes."""
        depth = matmul.K
        if not (isinstance(depth, int) and depth >= _SHORTEST_MAPPED * self.split_k and self.M > 64):
            return None
        row, k = ix.Var(matmul.M), ix.Var(depth)
        value = matmul.left(0, row, k)
        if matmul.batch != 1 or depth % 8 or value.op != "load" or recombined(value.args[0]) != row * depth + k:
            return None
        return TensorMap(value.attr, Buffer(INT32, 32 * self.count(matmul) * self.split_k))

    def _define_left_copy(self, matmul: Matmul, builder: KernelBuilder) -> Copy | None:
        """Define `locate_left(batch, row, k_tile, unit)` for the widest units that lie in one piece."""
        for quads in (4, 2, 1):
            if quads * matmul.problem.left_bytes <= 4:
                parameters, k, lane = self.operand_position(matmul, self.padded_rows(matmul), 4 * quads)
                value = matmul.left_at(parameters[0], parameters[1], k)
                if copy := define_copy(builder, "left", parameters, value, lane):
                    return copy
        return None

    def _define_right_copy(self, matmul: Matmul, builder: KernelBuilder) -> object:
        """Define `locate_right(batch, group of eight columns, plane)`, and return the buffer."""
        layout = self.layout(matmul)
        assert isinstance(layout, FragmentLayout)
        batch, group = ix.Var(matmul.batch, "batch"), ix.Var(ix.ceil_div(matmul.N, 8), "group")
        plane = ix.Var(ix.ceil_div(matmul.K, self.K) * (self.K // layout.plane_depth), "plane")
        first = matmul.right(batch, 8 * group, plane * layout.plane_depth, layout)
        (source,) = (node for node in walk(first) if node.op == "load")
        builder.load_hook("locate_right", [batch, group, plane], from_index(source.args[0], INT32))
        return source.attr


def wgmma_shapes(problem: Problem, profile: Profile) -> Iterator[TensorCoreTile]:
    is_small = math.prod(problem[:4]) <= (_SMALL_HALF_PRODUCT if problem.arithmetic == "fp16" else _SMALL_PRODUCT)
    if not profile.has_instruction("wgmma") or problem.left_loads > 1 or is_small:
        return
    depth = 64 if FRAGMENT_WORDS[problem.arithmetic] == 2 else 32
    for rows, widths in _WIDTHS.items():
        for columns in widths:
            if columns >= problem.N + 32:
                break
            if rows <= 128:
                yield WgmmaTile(rows, columns, depth, 1, 1, problem.has_plain_weights)
            if problem.has_plain_weights and problem.left_is_dense:
                yield WgmmaTile(rows, columns, depth, 1, 1, True, has_producers=True)
                if rows * columns <= 64 * 128 and problem.K >= 8 * depth:
                    yield WgmmaTile(rows, columns, 2 * depth, 1, 1, True, has_producers=True)
