"""Matmul tiles without local memory: each work-item reads its operands through the cache."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from onnxruntime_ep_opencl.kernels_cl.backends.portable.costs import PortableCosts
from onnxruntime_ep_opencl.kernels_cl.backends.portable.packed_bytes import define_right_words, define_words
from onnxruntime_ep_opencl.kernels_cl.backends.portable.row_terms import RowTerms
from onnxruntime_ep_opencl.kernels_cl.backends.portable.tile import (
    MOST_OCCUPANCY,
    MULTIPLIERS,
    RegisterTile,
    result_registers,
    run_length,
)
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.operand_loads import define_copy
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Arithmetic, walk
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul, Problem
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_ITEM_SHAPES = ((2, 4), (4, 4), (4, 8), (8, 8))
_GROUP_SIZE = 64


@dataclass(frozen=True)
class DirectTile(RegisterTile):
    multiplied_as: Literal["float", "half", "int"] = "float"
    """`int` is by dot products of four bytes."""
    broadcasts: bool = False
    """Whether the items of a row are a sub-group, in which each fetches one quad of the left operand for all."""
    reads_image: bool = False
    """Whether it reads the weights as an image."""

    family = "direct"

    @property
    def variant(self) -> str:
        suffix = {"float": "", "half": " half", "int": " dot"}[self.multiplied_as]
        return ("broadcast" if self.broadcasts else "image" if self.reads_image else "direct") + suffix

    @property
    def group_size(self) -> int:
        return self.across * self.down

    def flush_every(self, arithmetic: Arithmetic, multiplied_as: str) -> int:
        """After how many k-tiles an item flushes its accumulators to wider ones; 0 for never."""
        return run_length(arithmetic, multiplied_as) // self.K

    def fits(self, arithmetic: Arithmetic, profile: Profile) -> bool:
        registers = result_registers(self.accumulators, arithmetic, self.multiplied_as)
        registers += 4 * self.item_rows * (self.multiplied_as == "int")  # a k-tile of its rows
        registers -= 8 * self.broadcasts  # it holds no rows of its own
        is_run_whole = run_length(arithmetic, self.multiplied_as) % self.K == 0
        return self.group_size <= profile.group_size and registers <= profile.accumulators and is_run_whole

    def _cycles(self, problem: Problem, profile: Profile, costs: PortableCosts) -> float:
        rows, columns = self.item_rows, self.item_columns
        steps = self.K // 4 if self.multiplied_as == "int" else self.K
        multiplying = steps * rows * columns * (costs.half_rate if self.multiplied_as == "half" else 1)
        quad = 4 * costs.cached_read * problem.left_loads + (0 if problem.left_is_dense else costs.gather)
        left = quad + steps * rows * costs.broadcast if self.broadcasts else quad * rows * steps / 4
        k_tile = multiplying + left + steps * columns * costs.cached_read

        def wave(groups: int) -> float:
            turns = math.ceil(groups * self.group_size / MULTIPLIERS)
            looping = self._k_tiles(problem) * math.hypot(turns * k_tile, costs.latency)
            return looping + turns * rows * columns * costs.store + costs.start * costs.latency

        by_registers = profile.unit_registers // (self.group_size * (2 * rows * columns + 32))
        occupancy = max(1, min(by_registers, MOST_OCCUPANCY))
        waves, rest = divmod(self._groups_per_unit(problem, profile), occupancy)
        return waves * wave(occupancy) + (wave(rest) if rest else 0)

    def _kernel(self, matmul: Matmul, parts: Matmul, profile: Profile, enabled: Index) -> Kernel:
        if (
            profile.has_fewest_registers
            and self.item_rows > 1
            and not self.broadcasts
            and not ix.is_multiple(matmul.depth_run, 4)
        ):
            # Each element has its own address and tests, for which so few registers have no room.
            return replace(self, M=self.down, item_rows=1)._kernel(matmul, parts, profile, enabled)
        builder = KernelBuilder(profile)
        parameters, k, lane = self.operand_position(matmul, self.padded_rows(matmul), 4)
        batch, row = parameters[:2]
        row_terms = RowTerms(batch, row)
        left = row_terms.expr(matmul.left_at(batch, row, k))
        terms = row_terms.define(builder)
        image = self._define_image(matmul, builder) if self.reads_image else ""
        if self.multiplied_as != "int":
            builder.load_hook("left", parameters, left, lane, terms)
            if not image:
                self.define_right(matmul, builder)
        elif not (
            define_words(builder, "left", parameters, left, lane, terms) and define_right_words(builder, self, matmul)
        ):
            rows = max(self.item_rows // 2, 1)  # floats need two sets of accumulators
            floats = replace(self, M=rows * self.down, K=4, item_rows=rows, multiplied_as="float")
            return floats._kernel(matmul, parts, profile, enabled)
        kernel = self._build("direct", matmul, parts, builder, enabled, self.group_size, terms=len(terms), image=image)
        return replace(kernel, image=image)

    def _define_image(self, matmul: Matmul, builder: KernelBuilder) -> str:
        """Define `locate_right` and `has_right`, and return the name of the weights; none if they do not suit."""
        parameters, value, lane = self._right(matmul)
        sizes = [node.attr.size for node in walk(value) if node.op == "load"]
        if not matmul.has_plain_weights or not ix.always_below(ix.total(sizes), 4 * builder.profile.image_pixels + 1):
            return ""
        copy = define_copy(builder, "right", parameters, value, lane)
        return builder.buffer(copy.buffer) if copy else ""


def smallest_tile(profile: Profile) -> DirectTile:
    return DirectTile(2 * min(profile.group_size, 16), 4, 4, 1, 2, 4)


def direct_tiles(problem: Problem, halves: bool, profile: Profile) -> Iterator[DirectTile]:
    plain = [
        DirectTile(rows * _GROUP_SIZE // across, columns * across, 4, 1, rows, columns)
        for rows, columns in _ITEM_SHAPES
        for across in (1, 2, 4, 8)
        if across >= 4 or (columns == 4 and problem.N <= columns * across)
    ]
    if problem.arithmetic == "exact" and profile.integer_dot:
        yield from (replace(tile, K=16, multiplied_as="int") for tile in plain)
    if problem.has_plain_weights and profile.image_pixels:
        plain += [replace(tile, reads_image=True) for tile in plain]
    if (width := profile.sub_groups.width_of("broadcast")) > 1:
        down = max(_GROUP_SIZE // width, 1)
        plain += [DirectTile(8 * down, each * width, width // 2, 1, 8, each, broadcasts=True) for each in (4, 8)]
    yield from plain
    if halves:
        yield from (replace(tile, multiplied_as="half") for tile in plain)
