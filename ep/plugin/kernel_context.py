"""Finds all the inputs or outputs of a run at once. A decoder has dozens, and a call from Python for each is slow."""

from collections.abc import Sequence
from ctypes import POINTER, addressof, c_int, c_int64, c_size_t, sizeof
from functools import cache
from itertools import accumulate, chain

from onnxruntime_ep_opencl.device.driver import Batch, Function
from onnxruntime_ep_opencl.partition.graph.errors import InputError
from onnxruntime_ep_opencl.plugin.abi import api, error_from

type Shape = tuple[int, ...]
type _Question = tuple[str, tuple[int, ...], str, tuple[int, ...]]
"""A function that gets a value from the context, and one that asks about it, each with its other arguments."""
_WORD = sizeof(c_size_t)
_GET_INPUT, _GET_ADDRESS = "KernelContext_GetInput", "GetTensorData"


@cache
def _function(name: str) -> Function:
    return Function(api.quick[name], name, c_size_t)


class _Questions:
    def __init__(self, questions: Sequence[_Question]) -> None:
        self._batch, self._context = Batch(2 * len(questions)), 0
        for number, (getter, which, asker, answers) in enumerate(questions):
            self._batch.put(2 * number, _function(getter).call(0, *which, self._batch.first_argument(2 * number + 1)))
            self._batch.put(2 * number + 1, _function(asker).call(0, *answers))

    def ask(self, context: int) -> int:
        """Returns ONNX Runtime's status."""
        if context != self._context:
            self._batch.set_first_arguments(context, step=2)
            self._context = context
        return self._batch.issue()


class InputFinder:
    def __init__(self, slots: Sequence[int]) -> None:
        self._addresses, self._ranks = (c_size_t * len(slots))(), (c_size_t * len(slots))()
        self._dimensions, self._unused_type = [POINTER(c_int64)() for _ in slots], c_int()
        questions: list[_Question] = []
        for number, slot in enumerate(slots):
            rank, address = (addressof(array) + number * _WORD for array in (self._ranks, self._addresses))
            shape = addressof(self._unused_type), addressof(self._dimensions[number]), rank
            questions.append((_GET_INPUT, (slot,), "GetTensorElementTypeAndShapeDataReference", shape))
            questions.append((_GET_INPUT, (slot,), _GET_ADDRESS, (address,)))
        self._questions = _Questions(questions)

    def find(self, context: int) -> tuple[list[int], list[Shape]]:
        """The address and the shape of each."""
        if status := self._questions.ask(context):
            raise error_from(status)
        pairs = zip(self._dimensions, self._ranks[:], strict=False)
        return self._addresses[:], [tuple(dimensions[:rank]) if rank else () for dimensions, rank in pairs]


class OutputFinder:
    def __init__(self, slots: Sequence[int]) -> None:
        self._slots, self._addresses = slots, (c_size_t * len(slots))()
        self._shapes: Sequence[Shape] | None = None
        self._prepare([0] * len(slots))

    def _prepare(self, ranks: list[int]) -> None:
        self._ranks, self._dimensions = ranks, (c_int64 * sum(ranks))()
        starts = accumulate((rank * sizeof(c_int64) for rank in ranks), initial=addressof(self._dimensions))
        first = addressof(self._addresses)
        self._questions = _Questions(
            [
                ("KernelContext_GetOutput", (slot, start, rank), _GET_ADDRESS, (first + number * _WORD,))
                for number, (slot, start, rank) in enumerate(zip(self._slots, starts, ranks, strict=False))
            ]
        )

    def find(self, context: int, shapes: Sequence[Shape]) -> list[int]:
        """The address of each. ONNX Runtime allocates those that the caller has not bound."""
        if shapes != self._shapes:
            if (ranks := list(map(len, shapes))) != self._ranks:
                self._prepare(ranks)
            self._dimensions[:], self._shapes = list(chain.from_iterable(shapes)), shapes
        if status := self._questions.ask(context):
            raise InputError(str(error_from(status)))  # such as a bound output of another shape
        return self._addresses[:]
