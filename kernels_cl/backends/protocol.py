"""What a back end supplies. Each folder here has a `backend.py` whose `BACKEND` follows this protocol."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import import_module
from typing import Protocol

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.generic.reduction import Rows
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.attention import Attention
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul, Problem
from onnxruntime_ep_opencl.kernels_cl.specs.matmul_nbits import MatmulNBits
from onnxruntime_ep_opencl.kernels_cl.specs.tile import Tile
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import WeightLayout
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile


class Backend(Protocol):
    """A subclass needs only `matmul_tiles`. It can also replace helper functions, in a folder `functions`."""

    fewest_queries: int = 5
    """With fewer, attention takes the shared kernel for single queries."""

    @abstractmethod
    def matmul_tiles(self, problem: Problem, profile: Profile) -> Iterable[Tile]:
        """The candidates, of which at least one has no split-K. Their estimates or stored tuning choose among them."""

    def shared_layout(self, matmul: Matmul, tiles: Sequence[Tile], profile: Profile) -> WeightLayout | None:
        """One layout for the weights of a matmul with several variants, which would each keep their own copy."""
        return None

    def gemv_rows(self, matmul: Matmul, profile: Profile) -> int:
        """Up to how many rows `gemv_kernels` is quicker than any tile."""
        return 0

    def gemv_kernels(self, matmul: Matmul, profile: Profile) -> list[Kernel]:
        """Kernels that stream the weights once. They have work-groups only for up to `gemv_rows` rows."""
        return []

    def nbits_kernels(self, matmul: MatmulNBits, profile: Profile) -> tuple[list[Kernel], int | None]:
        """Kernels for quantised weights, and the most rows that they take: None for any number."""
        return [], 0

    def fused_reduction_sizes(self, matmul: Matmul, rows: Rows) -> Index:
        """1 for the sizes at which a tile that `can_fuse_reduction` also computes the `rows` that follow."""
        return 0

    def attention_kernels(self, attention: Attention, profile: Profile) -> list[Kernel]:
        """Variants, of which one has work-groups at any size. With none, the kernel for single queries does it all."""
        return []

    def reads_keys_once(self, attention: Attention, profile: Profile) -> bool:
        """Whether those kernels read each key and value only once, as they do each query."""
        return False

    def chains(self, kernels: Sequence[Kernel], profile: Profile) -> Iterable[tuple[list[int], Kernel]]:
        """Kernels that each do the work of those with these numbers, in the place of the last."""
        return ()

    def finish_binary(self, binary: bytes, source: str) -> bytes:
        """What to load for a program that was built from `source`."""
        return binary


@cache
def _backend_in(folder: str) -> Backend:
    return import_module(f"{__package__}.{folder}.backend").BACKEND


def backend_of(profile: Profile) -> Backend:
    return _backend_in(profile.backend)
