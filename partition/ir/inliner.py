"""Expands the elements of tensors into one expression, however long the chain of tensors behind them."""

from collections.abc import Callable, Sequence

from onnxruntime_ep_opencl.kernels_cl.ir.expr import Expr, Rewriter
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.recursion import Trampoline
from onnxruntime_ep_opencl.partition.ir.tensor import Pointwise, Position, Read, Reduction, Tensor

_NESTED_READS = 8


class Inliner:
    """`inliner(tensor, position)` is `element(tensor, position)`, which may ask for `body`. `done` remembers it."""

    def __init__(
        self,
        element: Callable[[Tensor, Position], Expr],
        rewriter: Callable[..., Rewriter] = Rewriter,
        done: dict[Read, Expr] | None = None,
    ) -> None:
        self._element, self._rewriter, self._done = element, rewriter, {} if done is None else done
        self._fill = Trampoline(_NESTED_READS).fill
        self._begun: dict[Read, Rewriter] = {}
        """An interrupted body goes on with the indices that it had: new ones would ask for other elements."""

    def __call__(self, tensor: Tensor, coordinates: Sequence[Index]) -> Expr:
        read = tensor, tuple(0 if n == 1 else at for at, n in zip(coordinates, tensor.shape, strict=True))
        return self._done[read] if read in self._done else self._fill(self._done, read, self._element, *read)

    def body(self, tensor: Pointwise | Reduction, position: Position) -> Expr:
        rewriter = self._begun.get((tensor, position))
        if rewriter is None:
            rewriter = self._rewriter(dict(zip(tensor.vars, position, strict=True)), self)
            self._begun[tensor, position] = rewriter
        return rewriter.expr(tensor.body)
