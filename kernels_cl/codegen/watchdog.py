"""Cuts a launch that could outlast a driver's watchdog into parts.

Costs are in the cycles for which one work-group keeps a compute unit busy. They err on the high side, which costs
only a few more launches.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Expr, Store, from_index, walk
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_LATENCY, _CYCLES_PER_ELEMENT = 400, 2  # of global memory, on an integrated GPU
_CALLS_PER_CYCLE = 16
_GUESSED_TURNS = 64
"""Of a loop whose count comes from data."""


class Parts(NamedTuple):
    """Each part is a launch of some work-groups for one leg of their steps. Global offsets say which."""

    most_groups: Index
    steps: Index
    most_steps: Index
    """In one leg."""

    @property
    def legs(self) -> Index:
        return ix.maximum(ix.ceil_div(self.steps, self.most_steps), 1)

    @property
    def resumes(self) -> bool:
        """Whether the kernel must keep its state between launches, and run only from `FIRST_STEP` to `END_STEP`."""
        return not ix.always_below(self.steps, self.most_steps + 1)


def launch_cycles(profile: Profile) -> int | None:
    """The most that one launch may take."""
    seconds = profile.longest_launch_seconds
    return None if seconds is None else int(seconds * profile.cycles_per_second)


def parts_of(groups: Index, cycles: Index, profile: Profile, steps: Index = 1) -> Parts | None:
    """For groups that take `steps` in order, of so many `cycles` each. None if one launch will always do."""
    if (limit := launch_cycles(profile)) is None:
        return None
    units, affordable = profile.info.compute_units, ix.maximum(limit // ix.maximum(cycles, 1), 1)
    # Steps are cut before groups are, so that each part still fills the device.
    most_steps = 1 if steps == 1 else ix.maximum(affordable // ix.maximum(ix.ceil_div(groups, units), 1), 1)
    parts = Parts(affordable * units, steps, most_steps)
    return parts if parts.resumes or not ix.always_below(groups, parts.most_groups + 1) else None


def access_cycles(elements: Index) -> Index:
    """Of loads or stores that a group has under way together, and that move so many elements."""
    return ix.maximum(_CYCLES_PER_ELEMENT * elements, _LATENCY)


def cycles_of(values: Sequence[Expr], stores: Sequence[Store], elements: int, profile: Profile) -> Index:
    """Of a group that computes the values and makes the stores for so many elements side by side."""
    if profile.longest_launch_seconds is None:
        return 0
    nodes = list(walk(*values, *(store.value for store in stores)))
    loops = {node.attr[0]: node for node in nodes if node.op == "fold"}

    def loops_around(free: frozenset[object]) -> dict[ix.Var, None]:
        own = [var for var, loop in loops.items() if not free.isdisjoint(loop.attr)]
        return dict.fromkeys([*own, *(outer for var in own for outer in loops_around(loops[var].free))])

    @cache
    def repeats(free: frozenset[object]) -> Index:
        return ix.product(_turns(loops[var]) for var in loops_around(free))

    prices = {"load": access_cycles(elements), "call": -(-elements // _CALLS_PER_CYCLE)}
    computing = ix.total(prices[node.op] * repeats(node.free) for node in nodes if node.op in prices)
    return computing + len(stores) * prices["load"]


def _turns(loop: Expr) -> Index:
    count = loop.args[-1]
    _, most = ix.bounds(count)
    comes_from_data = any(node.op == "load" for node in walk(from_index(count)))
    return _GUESSED_TURNS if most is None or comes_from_data else most
