"""The functions of ONNX Runtime's C interface that the provider calls. Handles are plain integers."""

import ctypes
import os
from collections.abc import Callable
from typing import Any

from onnxruntime_ep_opencl.plugin._shim import ffi
from onnxruntime_ep_opencl.plugin.signatures import declaration

API_VERSION = 25  # the tables only grow, so every later release serves this version
EP_NAME = "OpenCLExecutionProvider"

# name: (position in its table, signature).
_CORE = {
    "CreateStatus": (0, "h is"),
    "GetErrorMessage": (2, "s h"),
    "CloneSessionOptions": (12, "! hp"),
    "CreateTensorWithDataAsOrtValue": (49, "! hpnpnip"),
    "CreateEnv": (3, "! isp"),
    "CreateSessionFromArray": (8, "! hsnhp"),
    "Run": (9, "! hhppnpnp"),
    "CreateSessionOptions": (10, "! p"),
    "SetSessionLogSeverityLevel": (22, "! hi"),
    "SetSessionGraphOptimizationLevel": (23, "! hi"),
    "SetIntraOpNumThreads": (24, "! hi"),
    "CreateRunOptions": (39, "! p"),
    "RunOptionsSetTerminate": (46, "! h"),
    "GetTensorMutableData": (51, "! hp"),
    "CastTypeInfoToTensorInfo": (55, "! hp"),
    "GetOnnxTypeFromTypeInfo": (56, "! hp"),
    "GetTensorElementType": (60, "! hp"),
    "GetDimensionsCount": (61, "! hp"),
    "GetDimensions": (62, "! hpn"),
    "GetSymbolicDimensions": (63, "! hpn"),
    "CreateCpuMemoryInfo": (69, "! iip"),
    "KernelContext_GetInput": (90, "! hnp"),
    "KernelContext_GetOutput": (91, "! hnpnp"),
    "ReleaseEnv": (92, "v h"),
    "ReleaseStatus": (93, "v h"),
    "ReleaseValue": (96, "v h"),
    "ReleaseSessionOptions": (100, "v h"),
    "AddInitializer": (150, "! hsh"),
    "GetTensorMemoryInfo": (194, "! hp"),
    "ReleaseRunOptions": (97, "v h"),
    "AddSessionConfigEntry": (130, "! hss"),
    "CreateOpAttr": (211, "! spiip"),
    "ReadOpAttr": (272, "! hipnp"),
    "GetValueInfoName": (289, "! hp"),
    "GetValueInfoTypeInfo": (290, "! hp"),
    "GetModelEditorApi": (291, "h "),
    "CreateKeyValuePairs": (295, "v p"),
    "AddKeyValuePair": (296, "v hss"),
    "GetKeyValue": (297, "s hs"),
    "GetKeyValuePairs": (298, "v hppp"),
    "ReleaseKeyValuePairs": (300, "v h"),
    "GetEpApi": (317, "h "),
    "GetTensorSizeInBytes": (318, "! hp"),
    "CreateMemoryInfo_V2": (320, "! siiiinip"),
    "ValueInfo_GetInitializerValue": (326, "! hp"),
    "ValueInfo_GetExternalInitializerInfo": (327, "! hp"),
    "ValueInfo_IsOptionalGraphInput": (329, "! hp"),
    "ValueInfo_IsConstantInitializer": (331, "! hp"),
    "Graph_GetModelPath": (334, "! hp"),
    "Graph_GetOnnxIRVersion": (335, "! hp"),
    "Graph_GetNumOperatorSets": (336, "! hp"),
    "Graph_GetOperatorSets": (337, "! hppn"),
    "Graph_GetNumInputs": (338, "! hp"),
    "Graph_GetInputs": (339, "! hpn"),
    "Graph_GetNumOutputs": (340, "! hp"),
    "Graph_GetOutputs": (341, "! hpn"),
    "Graph_GetNumInitializers": (342, "! hp"),
    "Graph_GetInitializers": (343, "! hpn"),
    "Graph_GetNumNodes": (344, "! hp"),
    "Graph_GetNodes": (345, "! hpn"),
    "Graph_GetParentNode": (346, "! hp"),
    "Node_GetName": (349, "! hp"),
    "Node_GetOperatorType": (350, "! hp"),
    "Node_GetDomain": (351, "! hp"),
    "Node_GetNumInputs": (353, "! hp"),
    "Node_GetInputs": (354, "! hpn"),
    "Node_GetNumOutputs": (355, "! hp"),
    "Node_GetOutputs": (356, "! hpn"),
    "Node_GetNumAttributes": (359, "! hp"),
    "Node_GetAttributes": (360, "! hpn"),
    "OpAttr_GetTensorAttributeAsOrtValue": (362, "! hp"),
    "OpAttr_GetType": (363, "! hp"),
    "OpAttr_GetName": (364, "! hp"),
    "Node_GetNumSubgraphs": (365, "! hp"),
    "Node_GetSubgraphs": (366, "! hpnp"),
    "Node_GetEpName": (368, "! hp"),
    "ReleaseExternalInitializerInfo": (369, "v h"),
    "ExternalInitializerInfo_GetFilePath": (370, "p h"),
    "ExternalInitializerInfo_GetFileOffset": (371, "l h"),
    "GetTensorData": (378, "! hp"),
    "GetSessionOptionsConfigEntries": (379, "! hp"),
    "TensorTypeAndShape_HasShape": (390, "b h"),
    "GetTensorElementTypeAndShapeDataReference": (414, "! hppp"),
}
_PROVIDER = {
    "CreateEpDevice": (0, "! hhhhp"),
    "EpGraphSupportInfo_AddNodesToFuse": (2, "! hpnp"),
    "EpDevice_AddAllocatorInfo": (5, "! hh"),
    "MemoryDevice_GetDeviceType": (9, "i h"),
    "MemoryDevice_GetVendorId": (11, "i h"),
    "CreateHardwareDevice": (16, "! iiishp"),
    "CreateProfilingEvent": (65, "! iiisllppnp"),
    "ReleaseProfilingEvent": (66, "v h"),
    "ProfilingEventsContainer_AddEvents": (72, "! hpn"),
}
_MODEL_EDITOR = {"CreateNode": (6, "! ssspnpnpnp")}


class OrtError(RuntimeError):
    """A function of ONNX Runtime's C interface failed."""


def function_type(signature: str) -> Any:
    return ffi.typeof(declaration(signature, "(*)"))


class Api:
    """One attribute for each function. Those in `unchecked` return their status."""

    unchecked: dict[str, Any]
    quick: dict[str, Any]
    """For warm runs: these take ctypes' objects, return their status, and keep Python's lock."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name} is undeclared, or ONNX Runtime has not loaded the provider yet")

    def bind(self, api_base: int) -> None:
        self.unchecked, self.quick = {}, {}
        get_api = ffi.cast(function_type("h i"), ffi.cast("void **", api_base)[0])
        self._bind_table(get_api(API_VERSION), _CORE)
        self._bind_table(self.GetEpApi(), _PROVIDER)
        self._bind_table(self.GetModelEditorApi(), _MODEL_EDITOR)

    def _bind_table(self, address: int, declarations: dict[str, tuple[int, str]]) -> None:
        table = ffi.cast("void **", address)
        for name, (position, signature) in declarations.items():
            function = self.unchecked[name] = ffi.cast(function_type(signature), table[position])
            self.quick[name] = ctypes.PYFUNCTYPE(ctypes.c_size_t)(int(ffi.cast("uintptr_t", function)))
            setattr(self, name, _checked(function) if signature.startswith("!") else function)


api = Api()


def error_from(status: int) -> OrtError:
    message = decode(api.GetErrorMessage(status))
    api.ReleaseStatus(status)
    return OrtError(message)


def _checked(function: Callable[..., int]) -> Callable[..., None]:
    def call(*arguments: Any) -> None:
        if status := function(*arguments):
            raise error_from(status)

    return call


def decode(pointer: Any) -> str:
    return ffi.string(pointer).decode(errors="surrogateescape") if pointer else ""


def decode_path(pointer: Any) -> str:
    return os.fsdecode(ffi.string(ffi.cast("wchar_t *" if os.name == "nt" else "char *", pointer))) if pointer else ""


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def fetch(function: Callable[..., None], *arguments: Any, c_type: str = "uintptr_t *") -> Any:
    """Call a function whose last parameter receives its result."""
    result = ffi.new(c_type)
    function(*arguments, result)
    return result[0]


def fetch_text(function: Callable[..., None], handle: int) -> str:
    return decode(fetch(function, handle, c_type="char **"))


def fetch_list(
    count: Callable[..., None], fill: Callable[..., None], handle: int, c_type: str = "uintptr_t[]"
) -> list[Any]:
    """Call a pair of functions, of which the first tells how many items the second gives."""
    length = fetch(count, handle)
    items = ffi.new(c_type, length)
    if length:
        fill(handle, items, length)
    return list(items)


def take_pairs(handle: int) -> dict[str, str]:
    """Read and release an OrtKeyValuePairs."""
    keys, values, count = ffi.new("char ***"), ffi.new("char ***"), ffi.new("size_t *")
    api.GetKeyValuePairs(handle, keys, values, count)
    pairs = {decode(keys[0][index]): decode(values[0][index]) for index in range(count[0])}
    api.ReleaseKeyValuePairs(handle)
    return pairs


def make_pairs(pairs: dict[str, str]) -> int:
    handle = fetch(api.CreateKeyValuePairs)
    for key, value in pairs.items():
        api.AddKeyValuePair(handle, encode(key), encode(value))
    return handle
