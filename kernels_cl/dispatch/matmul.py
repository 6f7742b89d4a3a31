"""Chooses the tile of a matmul for each range of sizes."""

from dataclasses import replace

from onnxruntime_ep_opencl.kernels_cl.backends.protocol import backend_of
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.dispatch.tile_ranking import cycles_of, ranked_tiles, variants_for_any_size
from onnxruntime_ep_opencl.kernels_cl.generic.reduction import Rows
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul, Problem
from onnxruntime_ep_opencl.kernels_cl.specs.tile import Tile
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_FUSED_REDUCTION_CYCLES = 2500  # what fusing a reduction saves


def _choose(problem: Problem, profile: Profile, may_split: bool, default: Tile | None = None) -> Tile:
    tiles = ranked_tiles(problem, profile, may_split)
    winner = profile.tuned.get(problem.key)
    untuned = tiles[profile.trial % len(tiles)] if profile.trial or default is None else default
    return next((tile for tile in tiles if tile.key == winner), untuned) if winner else untuned


def _best_before_rows(problem: Problem, profile: Profile) -> Tile:
    def cycles(tile: Tile) -> float:
        return cycles_of(tile, problem, profile) - _FUSED_REDUCTION_CYCLES * tile.can_fuse_reduction(problem)

    return min(ranked_tiles(problem, profile, True), key=cycles)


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

    def is_over(count: int | None) -> Index:
        return 0 if count is None else ix.at_least(ix.product(sizes[:3]), count + 1) if count else 1

    variants = []
    fewest = gemv_rows + 1 if grown == "M" else 0
    for typical, tile, spans in variants_for_any_size(problem, grown, fewest, replace(profile, trial=0)):
        enabled = ix.total(is_over(low) - is_over(high) for low, high in spans)
        variants.append((typical, _choose(typical, profile, may_split=False, default=tile), enabled))
    return variants


def gemv_sizes(matmul: Matmul, profile: Profile) -> Index:
    """1 for the sizes that a GEMV takes."""
    return _has_up_to(matmul, backend_of(profile).gemv_rows(matmul, profile))


def _has_up_to(matmul: Matmul, rows: int) -> Index:
    return 1 - ix.at_least(matmul.M, rows + 1) if rows else 0


def matmul_kernels(matmul: Matmul, profile: Profile) -> list[Kernel]:
    return kernels_with_reduction(matmul, None, profile)[0]


def kernels_with_reduction(matmul: Matmul, rows: Rows | None, profile: Profile) -> tuple[list[Kernel], Index]:
    """The kernels, and an index that is 1 for the sizes at which they also do the `rows` that follow."""
    backend = backend_of(profile)
    applies = backend.fused_reduction_sizes(matmul, rows) if rows else 0
    gemv_rows = backend.gemv_rows(matmul, profile)
    tiled = 1 - _has_up_to(matmul, gemv_rows)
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
