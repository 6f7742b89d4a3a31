"""Operators that extend a tensor, or move blocks of it between axes."""

from collections.abc import Sequence

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import TRUE, Expr, below, const, guarded
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.partition.graph.errors import Unsupported
from onnxruntime_ep_opencl.partition.ir.tensor import Pointwise, Tensor
from onnxruntime_ep_opencl.partition.oplib import algebra
from onnxruntime_ep_opencl.partition.oplib.registry import Node, lowers
from onnxruntime_ep_opencl.partition.ops.shapes import axes_of


def padded(x: Tensor, before: Sequence[Index], shape: Sequence[Index], filler: Expr) -> Tensor:
    """`x` placed at `before` in a tensor of `shape`. What does not fit is cut off."""

    def element(*at: Index) -> Expr:
        source, inside = [place - start for place, start in zip(at, before, strict=True)], TRUE
        for place, extent in zip(source, x.shape, strict=True):
            inside &= below(-1, place) & below(place, extent)
        return guarded(inside, x[source], filler)

    return Pointwise(shape, element)


def _continued(node: Node, x: Tensor, axis: int, before: Index, after: Index, mode: str) -> Tensor:
    """Negative pads cut the axis first; what is left is continued."""
    cut = ix.maximum(-before, 0)
    extent = node.size(x.shape[axis] - cut - ix.maximum(-after, 0))
    before, after = ix.maximum(before, 0), ix.maximum(after, 0)
    can_continue = node.guards.at_least(extent, 1) or node.guards.equal(before + after, 0)
    node.require(can_continue, f"axis {axis} of {{}} is empty, and only a constant can pad it", x.shape)

    def source(place: Index) -> Index:
        if mode == "edge":
            return ix.minimum(ix.maximum(place, 0), extent - 1)
        if mode == "wrap":
            return place % extent
        period = 2 * extent - 2
        is_single = node.guards.at_least(extent - 1, ix.maximum(before, after))
        place = ix.maximum(place, -place) if is_single else place % ix.maximum(period, 1)
        return ix.minimum(place, period - place)

    shape = algebra.replaced(x.shape, axis, before + extent + after)
    return Pointwise(shape, lambda *at: x[algebra.replaced(at, axis, source(at[axis] - before) + cut)])


@lowers("Pad", moves_data=True)
def pad(
    node: Node,
    x: Tensor,
    given: Tensor | None = None,
    filler: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
    pads: Sequence[Index] = (),
    value: float = 0.0,
) -> Tensor:
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise Unsupported(f"the mode {mode!r} is not implemented")
    chosen, pads = axes_of(node, axes, range(x.rank), x.rank), pads if given is None else node.sizes(given)
    node.require(
        len(pads) == 2 * len(set(chosen)) == 2 * len(chosen), "pads {} do not fit an input of {}", pads, x.shape
    )
    amounts = {axis: (pads[n], pads[len(chosen) + n]) for n, axis in enumerate(chosen)}
    amounts = {axis: pair for axis, pair in amounts.items() if pair != (0, 0)}
    if mode != "constant" or not amounts:
        for axis, pair in amounts.items():
            x = _continued(node, x, axis, *pair, mode)
        return x
    node.require(filler is None or node.guards.equal(filler.size, 1), "the constant is not a scalar")
    shape = [node.size(ix.total([extent, *amounts.get(axis, ())])) for axis, extent in enumerate(x.shape)]
    before = [amounts.get(axis, [0])[0] for axis in range(x.rank)]
    return padded(x, before, shape, const(value, x.dtype) if filler is None else filler[[0] * filler.rank])


@lowers("Tile", moves_data=True)
def tile(node: Node, x: Tensor, repeats: Tensor) -> Tensor:
    node.require_shape(repeats, [x.rank], "the tensor of repeats")
    shape = [node.size(count) * extent for count, extent in zip(node.sizes(repeats), x.shape, strict=True)]
    return Pointwise(shape, lambda *at: x[[place % extent for place, extent in zip(at, x.shape, strict=True)]])


@lowers("DepthToSpace", moves_data=True)
def depth_to_space(node: Node, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    fits = x.rank == 4 and blocksize > 0 and node.guards.equal(x.shape[1] % blocksize**2, 0)
    node.require(fits, f"the channels of {{}} do not make blocks of {blocksize}", x.shape)
    images, channels, height, width = algebra.replaced(x.shape, 1, ix.as_size(x.shape[1] // blocksize**2))
    blocks = (blocksize, blocksize, channels) if mode == "DCR" else (channels, blocksize, blocksize)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    moved = algebra.transpose(algebra.reshape(x, (images, *blocks, height, width)), order)
    return algebra.reshape(moved, (images, channels, height * blocksize, width * blocksize))


@lowers("SpaceToDepth", moves_data=True)
def space_to_depth(node: Node, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    fits = x.rank == 4 and blocksize > 0 and all(node.guards.equal(n % blocksize, 0) for n in x.shape[2:])
    node.require(fits, f"the rows and columns of {{}} do not make blocks of {blocksize}", x.shape)
    (images, channels), (height, width) = x.shape[:2], (ix.as_size(n // blocksize) for n in x.shape[2:])
    blocks = algebra.reshape(x, (images, channels, height, blocksize, width, blocksize))
    moved = algebra.transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return algebra.reshape(moved, (images, channels * blocksize**2, height, width))
