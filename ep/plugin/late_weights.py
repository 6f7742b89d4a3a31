"""A custom op some of whose weights only a run can show: replaced ones, and defaults that may be fed.

It makes ordinary custom ops in which they are constants, and so resident and packed, and hands each run to one.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_size_t
from typing import TYPE_CHECKING

import onnx_ir as ir

from onnxruntime_ep_opencl.common.threads import uninterrupted
from onnxruntime_ep_opencl.partition.graph import ep_context
from onnxruntime_ep_opencl.partition.graph.errors import InputError
from onnxruntime_ep_opencl.partition.graph.extract import weights
from onnxruntime_ep_opencl.plugin.abi import api, error_from, fetch
from onnxruntime_ep_opencl.plugin.defaults import Default
from onnxruntime_ep_opencl.plugin.values import view_tensor
from onnxruntime_ep_opencl.plugin.weight_store import detach_weights
from onnxruntime_ep_opencl.plugin.wrapping_op import WrappingOp

if TYPE_CHECKING:
    from onnxruntime_ep_opencl.plugin.compute import CustomOp

type MakeOp = Callable[[ir.Model, Sequence[int]], CustomOp]


class _Variant:
    """A custom op that is released once it has been superseded and its last run has ended."""

    def __init__(self, op: CustomOp, fed: frozenset[int]) -> None:
        self.op, self.fed = op, fed
        self.release = weakref.finalize(self, op.release)
        self.release.atexit = False


class LateWeightsOp(WrappingOp):
    def __init__(
        self,
        model: ir.Model,
        slots: Sequence[int],
        replaced: Mapping[int, str],
        defaults: Mapping[int, Default],
        make_op: MakeOp,
    ) -> None:
        """`slots` has the fused node's slot for each of the model's inputs. The mappings are by slot."""
        self._model, self._slots, self._make_op = model, slots, make_op
        self._replaced, self._defaults = replaced, list(defaults.items())
        self._given: dict[int, ir.Value] = {}
        self._variants: dict[bool, _Variant] = {}
        """One for runs that feed no default, and one that takes as inputs all that have ever been fed."""
        self._lock = threading.Lock()
        super().__init__()

    def run(self, context: int) -> None:
        fed = self._fed_in(context)
        variant = self._variants.get(bool(fed))
        if variant is None or not variant.fed.issuperset(fed):
            variant = uninterrupted(lambda: self._make_variant(context, frozenset(fed)))
        variant.op.run(context)

    def _fed_in(self, context: int) -> list[int]:
        get_input, get_address = api.quick["KernelContext_GetInput"], api.quick["GetTensorData"]
        handle, value, address = c_size_t(context), c_size_t(), c_size_t()
        fed = []
        for slot, default in self._defaults:
            if status := get_input(handle, c_size_t(slot), byref(value)) or get_address(value, byref(address)):
                raise error_from(status)
            if address.value != default.address and not default.equals(value.value):
                fed.append(slot)
        return fed

    def _make_variant(self, context: int, fed: frozenset[int]) -> _Variant:
        with self._lock:
            if earlier := self._variants.get(bool(fed)):
                if earlier.fed >= fed:
                    return earlier
                fed |= earlier.fed
            self._given = self._given or self._read_replaced(context)
            constants = self._given | {slot: default.weight for slot, default in self._defaults if slot not in fed}
            model = self._model.clone()
            inputs = list(zip(self._slots, model.graph.inputs, strict=True))
            model.graph.inputs[:] = [value for slot, value in inputs if slot not in constants]
            for slot, value in inputs:
                if slot in constants:
                    _make_constant(model.graph, value, constants[slot])
            op = self._make_op(model, [slot for slot in self._slots if slot not in constants])
            variant = self._variants[bool(fed)] = _Variant(op, fed)
            return variant

    def _read_replaced(self, context: int) -> dict[int, ir.Value]:
        given = {
            slot: ir.Value(name=name, const_value=view_tensor(fetch(api.KernelContext_GetInput, context, slot)))
            for slot, name in self._replaced.items()
        }
        detach_weights([value for value in given.values() if value.const_value is not None])
        return given

    def release(self) -> None:
        super().release()
        for variant in self._variants.values():
            variant.release()
        for value in weights(self._model):
            value.const_value = None


def _make_constant(graph: ir.Graph, value: ir.Value, weight: ir.Value) -> None:
    tensor = weight.const_value
    if tensor is not None and (value.dtype, tensor.dtype) == (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        tensor = ep_context.Widened(tensor)
    if tensor is None or tensor.dtype != value.dtype:
        raise InputError(f"the initializer that was added as {weight.name!r} must be of type {value.dtype}")
    value.const_value, value.shape = tensor, ir.Shape(tensor.shape.numpy())
    graph.initializers[value.name or ""] = value
