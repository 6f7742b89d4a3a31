"""A custom op that hands its runs to others."""

from abc import ABC, abstractmethod

from onnxruntime_ep_opencl.common.immortal import immortal
from onnxruntime_ep_opencl.plugin.callbacks import Table, callback, constant

_ops: dict[int, "WrappingOp"] = immortal({})


class WrappingOp(ABC):
    def __init__(self) -> None:
        self.table = Table({1: _create_state, 2: _compute, 3: _release_state})
        _ops[self.table.address] = self

    @abstractmethod
    def run(self, context: int) -> None: ...

    def release(self) -> None:
        del _ops[self.table.address]


@callback("! hhh")
def _compute(this: int, state: int, context: int) -> int:
    _ops[this].run(context)
    return 0


_create_state = constant("! hhh", 0)
_release_state = constant("v hh", None)
