"""What a first session needs: the device, and the planner's modules. ONNX Runtime optimises the model meanwhile."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING

from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.common.threads import Background

if TYPE_CHECKING:
    from onnxruntime_ep_opencl.device.device import Device

_EARLY_MODULES = (
    "kernels_cl.dispatch.memo",
    "kernels_cl.generic.pointwise",
    "kernels_cl.generic.scatter",
    "kernels_cl.codegen.sharing",
    "partition.oplib.match_attention",
    "partition.scheduler.fusion",
    "partition.scheduler.small_loops",
    "partition.scheduler.upload_overlap",
)
"""With what they import, the parts of the planner that need neither ONNX nor OpenCL."""


class LoaderError(RuntimeError):
    """OpenCL's own library cannot be loaded, so there is no device."""


@cache
def import_early() -> Background[object]:
    """Start while ONNX Runtime reads the model. Other packages could clash with the program's own imports."""
    job = Background[object](lambda: [import_module(f"onnxruntime_ep_opencl.{name}") for name in _EARLY_MODULES])
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=partial(job.wait, 10))
    return job


def _open(given: Mapping[str, str]) -> Device:
    from onnxruntime_ep_opencl.compiler import programs
    from onnxruntime_ep_opencl.device import devices

    options = Options.resolve(given)
    device = devices.open_device(options.device, options.cache_dir)
    programs.prestart(device, options)
    return device


def start(given: Mapping[str, str]) -> Background[Device]:
    """Import the modules, and return the device, which may still be opening.

    Run it in the background, where Ctrl-C cannot reach it: that would leave libraries half imported for good.
    """
    try:
        import_module("onnxruntime_ep_opencl.compiler.programs")
    except (ImportError, OSError) as error:
        raise LoaderError(f"OpenCL cannot be loaded: {error}. Install pyopencl and an OpenCL driver.") from error
    opening = Background(partial(_open, given))
    import_module("onnxruntime_ep_opencl.plugin.claims")
    return opening
