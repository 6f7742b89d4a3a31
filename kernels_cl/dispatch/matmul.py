"""Chooses the tile of a matmul for each range of sizes."""

import itertools
import math
from dataclasses import replace
from functools import lru_cache

from onnxruntime_ep_opencl.kernels_cl.backends.protocol import backend_of
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.generic.reduction import Rows
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul, Problem
from onnxruntime_ep_opencl.kernels_cl.specs.tile import Tile
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_RESULTS_PER_UNIT = (96, 384, 1536, 6144, 24576, 196608)
"""Sizes that change are planned for at each of these amounts of work."""
_MOST_VARIANTS = 3
_WORTH_A_VARIANT = 1.05
_LAUNCH_CYCLES = 8000
_FUSED_REDUCTION_CYCLES = 2500  # what fusing a reduction saves


def _cycles(tile: Tile, problem: Problem, profile: Profile) -> float:
    return tile.estimate(problem, profile, tile.costs)


@lru_cache(maxsize=4096)
def _ranked_tiles(problem: Problem, profile: Profile, may_split: bool) -> list[Tile]:
    tiles = [tile for tile in backend_of(profile).matmul_tiles(problem, profile) if may_split or tile.split_k == 1]
    return sorted(tiles, key=lambda tile: _cycles(tile, problem, profile))


def _choose(problem: Problem, profile: Profile, may_split: bool, default: Tile | None = None) -> Tile:
    tiles = _ranked_tiles(problem, profile, may_split)
    winner = profile.tuned.get(problem.key)
    untuned = tiles[profile.trial % len(tiles)] if profile.trial or default is None else default
    return next((tile for tile in tiles if tile.key == winner), untuned) if winner else untuned


@lru_cache(maxsize=1024)
def _ranges(problem: Problem, grown: str, fewest: int, profile: Profile) -> list[tuple[Problem, Tile, int]]:
    """A few tiles for `grown` from `fewest` on: each with a typical problem, and the fewest results that it takes."""
    per_unit = problem.batch * problem.M * problem.N // getattr(problem, grown)
    amounts = sorted({max(amount * profile.info.compute_units, fewest * per_unit) for amount in _RESULTS_PER_UNIT})
    samples = [problem._replace(**{grown: -(-amount // per_unit)}) for amount in amounts]  # type: ignore[arg-type]
    tiles = list(dict.fromkeys(tile for sample in samples for tile in _ranked_tiles(sample, profile, False)[:2]))
    costs = {tile: [math.log(_cycles(tile, s, profile) + _LAUNCH_CYCLES) for s in samples] for tile in tiles}

    def best_between(start: int, stop: int) -> tuple[float, Tile]:
        return min(((sum(costs[tile][start:stop]), tile) for tile in tiles), key=lambda pair: pair[0])

    def total(edges: tuple[int, ...]) -> float:
        each = len(samples) * math.log(_WORTH_A_VARIANT)
        return sum(best_between(*span)[0] + each for span in itertools.pairwise(edges))

    cuts = (cut for count in range(_MOST_VARIANTS) for cut in itertools.combinations(range(1, len(samples)), count))
    edges = min(((0, *cut, len(samples)) for cut in cuts), key=total)
    return [
        (
            samples[(start + stop) // 2],
            best_between(start, stop)[1],
            start and math.isqrt(amounts[start - 1] * amounts[start]),
        )
        for start, stop in itertools.pairwise(edges)
    ]


def _best_before_rows(problem: Problem, profile: Profile) -> Tile:
    def cycles(tile: Tile) -> float:
        return _cycles(tile, problem, profile) - _FUSED_REDUCTION_CYCLES * tile.can_fuse_reduction(problem)

    return min(_ranked_tiles(problem, profile, True), key=cycles)


def _variants(
    matmul: Matmul, profile: Profile, fuses_reduction: bool, gemv_rows: int
) -> list[tuple[Problem, Tile, Index]]:
    """Each tile with the problem that it was chosen for, and an index that is 1 for the sizes that it takes."""
    sizes = (matmul.batch, matmul.M, matmul.N, matmul.K)
    problem = matmul.problem
    grown = next((name for name in ("M", "N", "batch") if isinstance(getattr(matmul, name), ix.Poly)), None)
    if grown is None:
        default = _best_before_rows(problem, profile) if fuses_reduction else None
        return [(problem, _choose(problem, profile, may_split=True, default=default), 1)]
    ranges = _ranges(problem, grown, 2 * gemv_rows if grown == "M" else 0, replace(profile, trial=0))
    reached = [*(ix.at_least(ix.product(sizes[:3]), least) for _, _, least in ranges), 0]
    return [
        (sample, _choose(sample, profile, may_split=False, default=tile), reached[n] - reached[n + 1])
        for n, (sample, tile, _) in enumerate(ranges)
    ]


def gemv_sizes(matmul: Matmul, profile: Profile) -> Index:
    """1 for the sizes that a GEMV takes."""
    most_rows = backend_of(profile).gemv_rows(matmul, profile)
    return 1 - ix.at_least(matmul.M, most_rows + 1) if most_rows else 0


def matmul_kernels(matmul: Matmul, profile: Profile) -> list[Kernel]:
    return kernels_with_reduction(matmul, None, profile)[0]


def kernels_with_reduction(matmul: Matmul, rows: Rows | None, profile: Profile) -> tuple[list[Kernel], Index]:
    """The kernels, and an index that is 1 for the sizes at which they also do the `rows` that follow."""
    backend = backend_of(profile)
    applies = backend.fused_reduction_sizes(matmul, rows) if rows else 0
    gemv_rows = backend.gemv_rows(matmul, profile)
    tiled = 1 - gemv_sizes(matmul, profile)
    variants = _variants(matmul, profile, applies != 0, gemv_rows) if tiled != 0 else []
    if len(variants) + (tiled != 1) > 1:
        matmul = replace(matmul, layout=backend.shared_layout(matmul, [tile for _, tile, _ in variants], profile))
    kernels = backend.gemv_kernels(matmul, profile) if tiled != 1 else []
    covered: Index = 0
    for problem, tile, in_range in variants:
        enabled = in_range * tiled
        fuses_reduction = applies != 0 and tile.can_fuse_reduction(problem)
        own = tile.kernels(replace(matmul, reduction=rows) if fuses_reduction else matmul, profile, enabled)
        kernels += [replace(kernel, tuning=(problem.key, tile.key)) for kernel in own]
        covered += enabled * applies if fuses_reduction else 0
    return kernels, covered
