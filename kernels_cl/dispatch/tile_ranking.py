"""Ranks a back end's tiles by its cost model: for one problem, or for all values of a size that changes."""

import bisect
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from onnxruntime_ep_opencl.kernels_cl.backends.protocol import backend_of
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Problem
from onnxruntime_ep_opencl.kernels_cl.specs.tile import Tile
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_RESULTS_PER_UNIT = (96, 196608)
"""Sizes that change are planned for between these amounts of work."""
_LAUNCH_CYCLES = 8000
_CANDIDATES, _MOST_VARIANTS = 4, 6
_SHARES = {True: 2, False: 2 / 3}  # programs choose powers of two as often as all other sizes
_LARGE_WEIGHTS = 1 << 21
_EFFORT = {False: (8, 1.03), True: (4, 1.008)}
"""By whether the weights are large: at one size in how many candidates are sought, and the gain that repays a build.
Models with large weights have few kinds of layer, and take long to load anyway."""


class Variant(NamedTuple):
    typical: Problem
    tile: Tile
    spans: list[tuple[int, int | None]]
    """It takes more results than the first number, and up to the second."""


def cycles_of(tile: Tile, problem: Problem, profile: Profile) -> float:
    return tile.estimate(problem, profile, tile.costs_for(problem))


@lru_cache(maxsize=4096)
def ranked_tiles(problem: Problem, profile: Profile, may_split: bool) -> list[Tile]:
    tiles = [tile for tile in backend_of(profile).matmul_tiles(problem, profile) if may_split or tile.split_k == 1]
    return sorted(tiles, key=lambda tile: cycles_of(tile, problem, profile))


def _sizes_between(low: int, high: int) -> list[int]:
    """Four round numbers to an octave. A tile's time jumps with each wave of work-groups, often just after them."""
    sizes = sorted({(step << octave) // 4 for octave in range(high.bit_length() + 1) for step in (4, 5, 6, 7)})
    return sizes[bisect.bisect_left(sizes, low) : bisect.bisect_left(sizes, high) + 1]


def _best_few(costs: Mapping[Tile, Sequence[float]], price: float) -> list[Tile]:
    """Add a tile or exchange one, for as long as the mean of the lowest costs falls by more than their price."""

    def total(tiles: Sequence[Tile]) -> float:
        lowest = list(map(min, zip(*map(costs.__getitem__, tiles), strict=True)))
        return sum(lowest) / len(lowest) + len(tiles) * price

    chosen = [min(costs, key=lambda tile: total([tile]))]
    while True:
        kept = [chosen[:n] + chosen[n + 1 :] for n in range(min(len(chosen) + 1, _MOST_VARIANTS))]
        best = min(([*others, tile] for others in kept for tile in costs), key=total)
        if total(best) >= total(chosen):
            return chosen
        chosen = best


@lru_cache(maxsize=1024)
def variants_for_any_size(problem: Problem, grown: str, fewest: int, profile: Profile) -> list[Variant]:
    """A few tiles, of which one is quick wherever the size `grown` is `fewest` or more."""
    per_unit = problem.batch * problem.M * problem.N // getattr(problem, grown)
    low, high = (max(-(-amount * profile.info.compute_units // per_unit), fewest) for amount in _RESULTS_PER_UNIT)
    sizes = _sizes_between(low, high)
    samples = [problem._replace(**{grown: size}) for size in sizes]  # type: ignore[arg-type]
    step, worth = _EFFORT[grown == "M" and problem.N * problem.K >= _LARGE_WEIGHTS]
    power_of_two = next((n for n, size in enumerate(sizes) if size.bit_count() == 1), 0)
    ranked = (ranked_tiles(sample, profile, False) for sample in samples[power_of_two::step])
    candidates = dict.fromkeys(tile for tiles in ranked for tile in tiles[:_CANDIDATES])
    weighted = [(sample, _SHARES[size.bit_count() == 1]) for sample, size in zip(samples, sizes, strict=True)]
    costs = {
        tile: [weight * math.log(cycles_of(tile, sample, profile) + _LAUNCH_CYCLES) for sample, weight in weighted]
        for tile in candidates
    }
    chosen = _best_few(costs, math.log(worth))
    winners = [min(chosen, key=lambda tile: costs[tile][n]) for n in range(len(samples))]
    edges = [size * per_unit for size in sizes[:-1]]
    spans = list(zip([0, *edges], [*edges, None], strict=True))
    taken = {tile: [n for n, winner in enumerate(winners) if winner is tile] for tile in winners}
    return [Variant(samples[own[len(own) // 2]], tile, [spans[n] for n in own]) for tile, own in taken.items()]
