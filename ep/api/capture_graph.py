"""A model as the provider is shown it: with ONNX Runtime's types, default attributes and rewrites, and carved."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from onnxruntime_ep_opencl.api.registration import session_options
from onnxruntime_ep_opencl.common import observers
from onnxruntime_ep_opencl.common.cpu_provider import cpu_options, open_session
from onnxruntime_ep_opencl.common.messages import one_line
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.common.watching import watching
from onnxruntime_ep_opencl.device.devices import open_device
from onnxruntime_ep_opencl.partition.graph.extract import weights
from onnxruntime_ep_opencl.partition.graph.model_file import ModelFileError
from onnxruntime_ep_opencl.plugin.weight_store import detach_weights


@dataclass
class CapturedGraph:
    model: ir.Model
    groups: list[list[ir.Node]]


def capture_graph(model: ir.Model, provider_options: Mapping[str, Any], optimize: bool) -> CapturedGraph:
    """Load `model`, which must have no local functions, and keep the graph that the provider is offered first."""
    resolved = Options.resolve(provider_options)
    open_device(resolved.device, resolved.cache_dir)  # so that a missing device is reported as that
    seen: list[CapturedGraph] = []

    def keep(offered: ir.Model, groups: list[list[ir.Node]], reasons: object) -> None:
        if not seen:
            detach_weights(weights(offered))
            seen.append(CapturedGraph(offered, groups))

    options = session_options(cpu_options(), **{**provider_options, "on_error": "raise"})
    levels = ort.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_BASIC if optimize else levels.ORT_DISABLE_ALL
    try:
        with watching(observers.on_carved, keep):
            open_session(model, options)
    except Exception as error:  # ONNX Runtime's errors share no other base class
        raise ModelFileError(f"ONNX Runtime cannot load the model: {one_line(error)}") from error
    return seen[0] if seen else CapturedGraph(model, [])
