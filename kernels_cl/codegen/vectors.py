"""How wide a vector is, and which element each of its lanes holds."""

from collections.abc import Sequence

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile


def innermost(shape: Sequence[Index]) -> Index:
    """The extent that neighbouring elements run along: the last that is not 1."""
    return next((extent for extent in reversed(shape) if extent != 1), 1)


def vector_width(extent: Index, profile: Profile) -> int:
    """The widest vector that divides `extent`."""
    return next((width for width in (16, 8, 4) if width <= profile.lanes and ix.is_multiple(extent, width)), 1)


def lane_of(width: int) -> Index:
    """The position within a vector."""
    return ix.Var(width) if width > 1 else 0


def power_of_two_from(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
