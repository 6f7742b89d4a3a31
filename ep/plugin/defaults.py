"""Weights that are also graph inputs. ONNX Runtime passes one to each run, and does not say whether it was fed."""

import onnx_ir as ir

from onnxruntime_ep_opencl.plugin.abi import api, fetch, ffi
from onnxruntime_ep_opencl.plugin.allocator import holds
from onnxruntime_ep_opencl.plugin.values import address_and_size, type_and_shape, view_weight
from onnxruntime_ep_opencl.plugin.weight_store import FILE_KEY, raw_bytes

DEFAULT_KEY = "default"
"""Where an input's `meta` holds its Default."""
_SMALLEST_KEPT_BYTES = 128  # ONNX Runtime shows a provider only a passing copy of a small or external weight


class Default:
    def __init__(self, weight: ir.Value, identity: tuple[int, int] | None) -> None:
        """`identity` is that of the tensor that ONNX Runtime will keep for the session's life, if it is known."""
        self.weight = weight
        self.address = -1
        """Once ONNX Runtime's own tensor has been seen in a run, where it lies. No feed can lie there."""
        self._identity = identity
        self._bytes: memoryview | None = None

    def equals(self, value: int) -> bool:
        tensor = self.weight.const_value
        address, nbytes = address_and_size(value)
        if tensor is None or holds(address) or type_and_shape(value) != (tensor.dtype, tensor.shape.numpy()):
            return False
        expected = self._bytes = self._bytes or raw_bytes(tensor).data
        if nbytes and ffi.buffer(ffi.cast("char *", address), nbytes) != expected:
            return False
        if self._identity and self._identity == _identity_of(value):
            self.address, self._bytes = address, None
        return True


def _identity_of(value: int) -> tuple[int, int]:
    return fetch(api.GetTensorMemoryInfo, value), fetch(api.GetTensorData, value)


def read_default(info: int, name: str | None, folder: str) -> Default | None:
    """Its tensor is a view of ONNX Runtime's memory, until it is detached."""
    if not fetch(api.ValueInfo_IsOptionalGraphInput, info, c_type="_Bool *"):
        return None
    if (tensor := view_weight(info, folder)) is None:
        return None
    is_kept = FILE_KEY not in tensor.meta and tensor.nbytes >= _SMALLEST_KEPT_BYTES
    identity = _identity_of(fetch(api.ValueInfo_GetInitializerValue, info)) if is_kept else None
    return Default(ir.Value(name=name, const_value=tensor), identity)
