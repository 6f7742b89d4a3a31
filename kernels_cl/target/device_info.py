"""What a driver reports about a device, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    vendor: str
    is_cpu: bool
    compute_units: int
    max_group_size: int
    local_bytes: int
    max_allocation_bytes: int
    memory_bytes: int
    float_lanes: int = 1
    """The native width of a float vector."""
    extensions: frozenset[str] = frozenset()
    compute_capability: tuple[int, int] | None = None
    """Only NVIDIA's own driver reports it."""
    rounds_division: bool = False
    """Whether float32 division and square root are correctly rounded."""
    has_ieee_half: bool = False
    """Whether it has float16 arithmetic that rounds to nearest, overflows to infinity and keeps subnormal numbers."""
