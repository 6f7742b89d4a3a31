"""The constants of the tensor cores' cost models."""

from typing import NamedTuple


class TensorCoreCosts(NamedTuple):
    """Cycles unless noted, fitted on an H100 to the products of the benchmark's models, except the held-out ones."""

    multiply: float
    """For 4,096 products of words."""
    left: float
    """For a warp to load and convert one quad of the left operand."""
    right: float
    k_tile: float
    start: float
    result: float
    store: float
    """How long a work-item waits for each of its results to be stored."""
    residual: float
    join: float
    """With split-K, for learning which group is the last."""
    part: float
    overlap: float
    """The norm that combines time spent working and time spent waiting."""

    extra_load: float = 0
    """mma: each further load of a prologue, relative to the first."""
    serial: float = 0
    """mma: how many times longer a warp takes over its work than it keeps a compute unit busy."""
    crowding: float = 0
    """mma: the factor for a large product."""

    left_byte: float = 0
    """wgmma: for each byte of the left operand in a pipeline stage."""
    right_byte: float = 0
    own_k_tile: float = 0
    """wgmma: what each k-tile takes longer without producer warps."""
    own_quad: float = 0
    """wgmma: the same for each quad."""
    gather: float = 0
    """wgmma: what each quad of the left operand adds if it is no plain copy."""
    issue: float = 0
    """wgmma: the share of converting that keeps other warps waiting."""
    flush: float = 0
    """wgmma: for moving the accumulators of eight columns out of the tensor cores."""

    def combined(self, *times: float) -> float:
        return sum(time**self.overlap for time in times) ** (1 / self.overlap)


MMA_COSTS = TensorCoreCosts(
    multiply=0.982,
    left=7.92,
    right=6.07,
    k_tile=552,
    start=1250,
    result=0.0332,
    store=1.6,
    residual=1.75,
    join=2980,
    part=0.0387,
    overlap=2.43,
    extra_load=1.09,
    serial=4.31,
    crowding=2,
)
WGMMA_COSTS = TensorCoreCosts(
    multiply=0.691,
    left=7.49,
    right=7.84,
    k_tile=131,
    start=1590,
    result=0.0914,
    store=15.1,
    residual=23.3,
    join=2640,
    part=0.0324,
    overlap=2.4,
    left_byte=0.00996,
    right_byte=0.00996,
    own_k_tile=165,
    own_quad=0.237,
    gather=6.4,
    issue=5.27,
    flush=1.52,
)
WGMMA_HALF_COSTS = TensorCoreCosts(
    multiply=0.95,
    left=7.23,
    right=8.69,
    k_tile=133,
    start=1840,
    result=0.0458,
    store=30.7,
    residual=21.3,
    join=4240,
    part=0.0761,
    overlap=2.33,
    left_byte=0.0318,
    right_byte=0.00774,
    own_k_tile=234,
    own_quad=0.252,
    gather=7.05,
    issue=5.21,
    flush=1.52,
)
"""Also fitted, on an H200, to plain float16 products of up to 9,000 rows."""
