"""The order of a tensor's axes in memory. A result lies as its kernel computes it, and maps follow their inputs.

So a convolution's output is channel-last, and stays so through what follows, with no pass that inserts transposes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Buffer
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten
from onnxruntime_ep_opencl.partition.ir.tensor import Constant, HostTensor, Pointwise, Reduction, Tensor

type Order = tuple[int, ...]


@dataclass(frozen=True)
class Storage:
    buffer: Buffer
    shape: Sequence[Index]
    order: Order
    window: tuple[int, Index] = (0, 0)
    """If `shape` is that of a larger tensor: an axis, and where on it this one starts."""

    def offset(self, position: Sequence[Index]) -> Index:
        position = [at + self.window[1] if axis == self.window[0] else at for axis, at in enumerate(position)]
        return flatten([position[axis] for axis in self.order], [self.shape[axis] for axis in self.order])


def _sorted_by(speeds: Sequence[int | None]) -> Order:
    """Axes by speed. One that has none stays behind the axis before it."""
    keys, last = [], -1
    for speed in speeds:
        last = last if speed is None else speed
        keys.append(last)
    return tuple(sorted(range(len(keys)), key=keys.__getitem__))


def ranked(position: Sequence[Index], loops: Sequence[ix.Var]) -> Order:
    """The order in which `loops`, slowest first, walk through the axes of `position`."""
    return _sorted_by(
        [max((n for n, var in enumerate(loops) if var in ix.free_in(at)), default=None) for at in position]
    )


def fastest_axis(order: Order, shape: Sequence[Index]) -> int | None:
    return next((axis for axis in reversed(order) if shape[axis] != 1), None)


class Layouts:
    def __init__(self, stored: dict[Tensor, Storage]) -> None:
        self.orders: dict[Tensor, Order] = {tensor: storage.order for tensor, storage in stored.items()}

    def of(self, tensor: Tensor) -> Order:
        return self.orders.get(tensor) or tuple(range(tensor.rank))

    def preferred(self, tensor: Pointwise | Reduction) -> Order:
        """The order of its variables that reads its largest input most nearly in sequence."""
        if isinstance(tensor, Pointwise) and tensor.order is not None:
            return tuple(tensor.order)
        reads = [read for read in tensor.reads if not isinstance(read[0], Constant | HostTensor)]
        if not reads:
            return tuple(range(len(tensor.vars)))
        source, position = max(reads, key=lambda read: (size_hint(read[0].size), read[0] in self.orders))
        walked = [ix.free_in(position[axis]) for axis in self.of(source)]
        return _sorted_by(
            [max((n for n, free in enumerate(walked) if var in free), default=None) for var in tensor.vars]
        )

    def follow_inputs(self, tensor: Pointwise) -> None:
        self.orders[tensor] = self.preferred(tensor)
