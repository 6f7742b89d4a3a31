"""Which weights a session was given through `SessionOptions.add_initializer`.

ONNX Runtime shows a provider the file's value of such a weight. The given one arrives only as an input of a run.
"""

from functools import cache

from onnxruntime_ep_opencl.common.immortal import immortal
from onnxruntime_ep_opencl.plugin.abi import api, encode, fetch, ffi

_FLOAT = 1


@cache
def _any_tensor() -> int:
    memory = fetch(api.CreateCpuMemoryInfo, 0, 0)
    return fetch(api.CreateTensorWithDataAsOrtValue, memory, immortal(ffi.new("float *")), 4, ffi.NULL, 0, _FLOAT)


class ReplacedWeights:
    """Session options cannot list their initializers, but a copy of them refuses to take a name twice."""

    def __init__(self, session_options: int) -> None:
        self._copy = fetch(api.CloneSessionOptions, session_options)
        self._answers: dict[str, bool] = {}

    def __contains__(self, name: object) -> bool:
        if not (name and isinstance(name, str)):
            return False
        if name not in self._answers:
            if refusal := api.unchecked["AddInitializer"](self._copy, encode(name), _any_tensor()):
                api.ReleaseStatus(refusal)
            self._answers[name] = bool(refusal)
        return self._answers[name]

    def release(self) -> None:
        api.ReleaseSessionOptions(self._copy)
