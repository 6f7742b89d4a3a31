"""Making OrtValues that live on the device, and binding outputs there."""

import ctypes

import numpy as np
import numpy.typing as npt
import onnx_ir as ir
import onnxruntime as ort

from onnxruntime_ep_opencl.api.registration import register
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.device.devices import open_device
from onnxruntime_ep_opencl.plugin.allocator import VENDOR_ID, uploading_to


def _open(selector: str | int | None) -> Device:
    options = Options.resolve({"device": selector})
    return open_device(options.device, options.cache_dir)


def to_device(array: npt.ArrayLike, device: str | int | None = None) -> ort.OrtValue:
    """A copy of `array` on the device, which is chosen as by the provider option."""
    return copy_to(_open(device), array)


def copy_to(device: Device, array: npt.ArrayLike) -> ort.OrtValue:
    source = np.asarray(array, order="C")
    if source.dtype.kind in "OSU" or not source.dtype.isnative:
        raise TypeError(f"a device tensor holds numbers in this machine's byte order, not {source.dtype}")
    register()
    element_type = int(ir.DataType.from_numpy(source.dtype))
    value = ort.OrtValue.ortvalue_from_shape_and_type(source.shape, element_type, "gpu", 0, VENDOR_ID)
    if source.size:
        with uploading_to(device):
            ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy_with_onnx_type(source, element_type)], [value])
    return value


def to_host(value: ort.OrtValue) -> np.ndarray:
    """A copy of a tensor as an array, wherever it lives."""
    if not isinstance(value, ort.OrtValue):
        raise TypeError(f"to_host takes an OrtValue, not {type(value).__name__}")
    is_on_host = value.device_name() == "cpu"
    if is_on_host and value.element_type() != ir.DataType.BFLOAT16:  # which `numpy` refuses
        return np.array(value.numpy())
    array = np.empty(value.shape(), ir.DataType(value.element_type()).numpy())
    if array.size and is_on_host:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    elif array.size:
        ort.copy_tensors([value], [ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, value.element_type())])
    return array


def bind_output(binding: ort.IOBinding, name: str) -> None:
    """Leave an output of any shape on the device. `IOBinding.bind_output` cannot name a plugin's memory."""
    binding._iobinding.bind_output(name, ort.OrtDevice.make("gpu", 0, VENDOR_ID)._get_c_device())


def close_device(device: str | int | None = None) -> None:
    """Release everything on the device. Its sessions and tensors report that it was retired; new ones open it again."""
    _open(device).close()
