"""What a first session needs: the device, and the planner's modules. ONNX Runtime optimises the model meanwhile."""

from __future__ import annotations

import gc
import sys
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from onnxruntime_ep_opencl.common.collector import collector_paused
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.common.threads import Background

if TYPE_CHECKING:
    from onnxruntime_ep_opencl.device.device import Device

_FOR_ARITHMETIC_ON_DIMENSIONS = ("sympy", "onnx_ir._symbolic_shapes")
"""onnx-ir imports these for a feature that is not used here. They would take longer than all the rest."""


class _ImportedOnUse(ModuleType):
    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]

    def __getattr__(self, name: str) -> Any:
        self.withdraw()
        return getattr(import_module(self.__name__), name)


def _import_onnx_ir() -> None:
    import_module("onnx")  # first, to keep the stand-ins in place only for a moment
    stand_ins = [_ImportedOnUse(name) for name in _FOR_ARITHMETIC_ON_DIMENSIONS]
    try:
        for stand_in in stand_ins:
            vars(stand_in).update(__spec__=ModuleSpec(stand_in.__name__, None))
            sys.modules.setdefault(stand_in.__name__, stand_in)
        import_module("onnx_ir")
    finally:
        for stand_in in stand_ins:
            stand_in.withdraw()


def import_planner() -> None:
    if "onnx_ir" not in sys.modules:
        _import_onnx_ir()
    import_module("onnxruntime_ep_opencl.plugin.claims")


def _open(given: Mapping[str, str]) -> Device:
    from onnxruntime_ep_opencl.compiler import programs
    from onnxruntime_ep_opencl.device import devices

    options = Options.resolve(given)
    device = devices.open_device(options.device, options.cache_dir)
    programs.prestart(device, options)
    return device


@collector_paused()
def start(given: Mapping[str, str]) -> Background[Device]:
    """Import the modules, and return the device, which may still be opening.

    Run it in the background, where Ctrl-C cannot reach it: that would leave libraries half imported for good.
    """
    import_module("onnxruntime_ep_opencl.compiler.programs")
    opening = Background(partial(_open, given))
    import_planner()
    gc.collect(1)  # now, in one pass, rather than in two once the session waits for us
    return opening
