"""The back end for any GPU: plain OpenCL C 1.2, with whatever else the target has."""

import math
from collections.abc import Iterator
from dataclasses import replace

from onnxruntime_ep_opencl.kernels_cl.backends.portable.attention import portable_attention
from onnxruntime_ep_opencl.kernels_cl.backends.portable.direct import direct_tiles, smallest_tile
from onnxruntime_ep_opencl.kernels_cl.backends.portable.matmul import local_tiles
from onnxruntime_ep_opencl.kernels_cl.backends.portable.matrix import matrix_tiles
from onnxruntime_ep_opencl.kernels_cl.backends.protocol import Backend
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.specs.attention import Attention
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Problem
from onnxruntime_ep_opencl.kernels_cl.specs.tile import Tile
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile


class PortableBackend(Backend):
    def matmul_tiles(self, problem: Problem, profile: Profile) -> Iterator[Tile]:
        arithmetic = problem.arithmetic
        halves = profile.halves and arithmetic == "fp16"
        tiles = [
            *local_tiles(problem, halves),
            *direct_tiles(problem, halves, profile),
            *matrix_tiles(arithmetic, profile),
        ]
        usable = [t for t in tiles if t.fits(arithmetic, profile) and profile.slowdown(t.variant) < math.inf]
        for tile in usable or [smallest_tile(profile)]:
            yield tile
            if size_hint(tile.count(problem)) < 2 * profile.info.compute_units:
                yield from (replace(tile, split_k=split_k) for split_k in (2, 4, 8, 16) if problem.K >= 128 * split_k)

    def attention_kernels(self, attention: Attention, profile: Profile) -> list[Kernel]:
        return portable_attention(attention, profile)


BACKEND = PortableBackend()
