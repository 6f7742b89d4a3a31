"""What a device offers to kernels, as data. Generators ask about these, and never who made the device."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxruntime_ep_opencl.kernels_cl.target.device_info import DeviceInfo
from onnxruntime_ep_opencl.kernels_cl.target.instructions import IntegerDot, MatrixInstruction, SubGroups


@dataclass(frozen=True)
class Profile:
    """The target of a plan: a device's capabilities, and the back end that uses them."""

    name: str
    info: DeviceInfo
    backend: str = "portable"
    """A folder of kernels_cl/backends."""
    fallback: str | None = None
    """If this profile must pass a self-test: the one that takes over when it fails."""

    is_cpu: bool = False
    """Whether a work-item is a whole core, with wide vectors and a cache."""
    group_size: int = 256
    """Work-items in a group of the kernels that share work inside a group."""
    gathering_group_size: int = 0
    """Work-items in a group of a large map that gathers, if larger groups are known to help."""
    lanes: int = 4
    """Neighbouring elements that one work-item computes as a vector."""
    sub_groups: SubGroups = SubGroups()  # noqa: RUF009 (a tuple)
    matrix_instructions: tuple[MatrixInstruction, ...] = ()
    image_pixels: int = 0
    """Weights of up to so many quads may be read as an image."""
    integer_dot: IntegerDot | None = None
    halves: bool = False
    """Whether products at the precision `fp16` may multiply in float16."""
    inline_ptx: bool = False
    """Without it, a back end that is written in PTX emulates its instructions."""
    has_slow_conversions: bool = False
    """Whether turning an integer into a float costs several additions."""
    has_slow_division: bool = False
    """Whether a correctly rounded division takes a branch, or several divisions."""
    avoids_addresses: bool = False
    """Whether its compiler puts a private value in scratch memory once its address is taken, as for a struct."""

    local_bytes: int = 32 * 1024
    unit_local_bytes: int = 64 * 1024
    """Local memory that the groups on one compute unit share."""
    unit_registers: int = 65536
    """32-bit registers that they share."""
    registers: int = 128
    """That one work-item can use before it spills, however its compiler orders the code."""
    accumulators: int = 64
    """The most registers that one work-item spends on the results of a tile."""
    largest_tile: int = 128
    """The longest side of a matmul's tile."""

    longest_launch_seconds: float | None = None
    """Kernels that may take longer are launched in parts, lest a driver's watchdog end them."""
    limits_groups_by_kernel: bool = False
    """Whether a built kernel may allow smaller work-groups than the device does."""
    flush_every: int = 0
    """Launches between flushes, for drivers that start nothing before one; 0 for never."""
    launches_in_turn: bool = False
    """Whether threads launch sooner one run at a time than all at once."""
    takes_addresses: bool = False
    """Whether kernels can be given plain addresses, of buffers and of pinned host memory."""
    overlaps_uploads: bool = False
    """Whether kernels may read one part of a buffer while another queue fills the next."""

    calibrates: bool = False
    """Whether its variants of tiles are tested and timed on the device before they are used."""
    cycles_per_second: float = 2e8
    """Of the cycles that estimates count. Until it is measured, that of a slow device."""
    slowdowns: tuple[tuple[str, float], ...] = ()
    """By `Tile.variant`: time over estimate, if not 1. Infinity rules the variant out."""
    tuned: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The key of the tile that measured fastest, by the key of its problem."""
    trial: int = 0
    """While tuning: how many of the tiles that look best to pass over."""

    @property
    def has_double(self) -> bool:
        return "cl_khr_fp64" in self.info.extensions

    @property
    def works_in_host_arrays(self) -> bool:
        """Whether kernels read and write the caller's large arrays where they lie, at any alignment."""
        return self.is_cpu and self.info.has_system_svm

    @property
    def is_short_of_registers(self) -> bool:
        return self.registers < 255

    @property
    def has_fewest_registers(self) -> bool:
        return self.registers <= 64

    @property
    def hides_loop_counts(self) -> bool:
        """Whether a loop that must stay rolled takes its count as an argument, because hints go unheeded."""
        return self.has_fewest_registers or self.avoids_addresses

    @property
    def unrolled_taps(self) -> int:
        """The most taps of a window that one work-item has in flight."""
        return self.registers // 14 if self.is_short_of_registers else 27

    def slowdown(self, variant: str) -> float:
        return dict(self.slowdowns).get(variant, 1)

    def has_instruction(self, name: str) -> bool:
        return any(instruction.name == name for instruction in self.matrix_instructions)
