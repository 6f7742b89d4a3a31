"""Chooses how a contraction is computed: the profile's tile step, and for each range of sizes a tile."""

import itertools
import math
from dataclasses import replace

from onnxruntime_ep_opencl.kernels_cl import index as ix
from onnxruntime_ep_opencl.kernels_cl.contraction import Contraction, Problem, Tile
from onnxruntime_ep_opencl.kernels_cl.index import Index
from onnxruntime_ep_opencl.kernels_cl.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.profiles import Profile
from onnxruntime_ep_opencl.kernels_cl.step_cpu import cpu_kernels
from onnxruntime_ep_opencl.kernels_cl.step_portable import portable_tiles
from onnxruntime_ep_opencl.kernels_cl.step_tensor import tensor_tiles

_TILES = {"portable": portable_tiles, "tensor": tensor_tiles}
_RESULTS_PER_UNIT = (512, 8192, 131072)
"""Sizes that change get a variant for each of these amounts of work."""
_WORTH_A_VARIANT = 1.15


def _ranked_tiles(problem: Problem, profile: Profile, may_split: bool) -> list[Tile]:
    tiles = [tile for tile in _TILES[profile.step](problem, profile) if may_split or tile.splits == 1]
    return sorted(tiles, key=lambda tile: tile.estimate(problem, profile))


def _choose(problem: Problem, profile: Profile, may_split: bool) -> Tile:
    tiles = _ranked_tiles(problem, profile, may_split)
    winner = profile.tuned.get(repr(problem))
    return next((tile for tile in tiles if repr(tile) == winner), tiles[profile.trial % len(tiles)])


def _variants(product: Contraction, profile: Profile) -> list[tuple[Problem, Tile, Index]]:
    """Each tile with the problem that it was chosen for, and an index that is 1 for the sizes that it takes."""
    sizes = (product.batch, product.rows, product.columns, product.depth)
    batch, rows, columns, depth = map(ix.typical, sizes)
    problem = Problem(batch, rows, columns, depth, product.arithmetic)
    results = ix.product(sizes[:3])
    if isinstance(results, int):
        return [(problem, _choose(problem, profile, may_split=True), 1)]
    chosen: list[tuple[Problem, Tile, int]] = []
    amounts = [amount * profile.info.compute_units for amount in _RESULTS_PER_UNIT]
    for lower, amount in itertools.pairwise([0, *amounts]):
        if isinstance(product.rows, int):
            grown = "batch" if isinstance(product.columns, int) else "columns"
        else:
            grown = "rows"
        length = max(amount * getattr(problem, grown) // (batch * rows * columns), 1)
        scaled = problem._replace(**{grown: 1 << round(math.log2(length))})  # type: ignore[arg-type]
        tile = _choose(scaled, profile, may_split=False)
        gain = chosen[-1][1].estimate(scaled, profile) / tile.estimate(scaled, profile) if chosen else math.inf
        if gain > _WORTH_A_VARIANT or ((profile.trial or profile.tuned) and tile != chosen[-1][1]):
            chosen.append((scaled, tile, math.isqrt(lower * amount)))
    reached = [*(ix.at_least(results, start) for _, _, start in chosen), 0]
    return [(scaled, tile, reached[n] - reached[n + 1]) for n, (scaled, tile, _) in enumerate(chosen)]


def contraction_kernels(product: Contraction, profile: Profile) -> list[Kernel]:
    if profile.is_cpu:
        return cpu_kernels(product, profile)
    return [
        replace(kernel, tuning=(repr(problem), repr(tile)))
        for problem, tile, enabled in _variants(product, profile)
        for kernel in tile.kernels(product, profile, enabled)
    ]
