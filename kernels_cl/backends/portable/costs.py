"""The constants of the portable cost model. Only the ratios between tiles matter."""

from typing import NamedTuple


class PortableCosts(NamedTuple):
    """Cycles unless noted, fitted on an H100."""

    local_read: float = 0.7
    """Of one operand from local memory."""
    half_rate: float = 0.65
    """The time of multiplying in float16, as a factor."""
    fetch: float = 3.7
    """Of one element from global memory."""
    branches: float = 33
    """Of a k-tile whose loads are behind tests."""
    ragged: float = 1.08
    """The factor for a last column tile that is not full."""
    store: float = 38
    slice_sum: float = 6
    """Of one accumulator, with sliced-K."""
    barrier: float = 0.12
    """The share of a k-tile that the multipliers idle."""
    latency: float = 600
    start: float = 1.5
    """In latencies."""
    low_occupancy: float = 1.08
    """The factor for groups so large that little covers the start and the end of each."""
    launch: float = 6000
    """Of the kernel that adds the parts of split-K."""
    part: float = 0.75
    """Of each element that it reads."""
    cached_read: float = 2.5
    """Of one element that a work-item reads from global memory for itself. A guess, like those below."""
    gather: float = 16
    """Of finding four elements of an operand that is not plain rows."""
    broadcast: float = 0.5
    matrix_rate: float = 0.15
    """The time of multiplying with matrix instructions, as a factor."""
