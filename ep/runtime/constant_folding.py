"""Has the CPU provider compute once what a float16 model would compute from its weights in every run."""

import onnx_ir as ir
import onnxruntime as ort

from onnxruntime_ep_opencl.common.cpu_provider import cpu_options, cpu_session
from onnxruntime_ep_opencl.partition.graph.constant_nodes import constant_part, replace_with_weights


def folded(model: ir.Model) -> ir.Model:
    """`model` itself, changed."""
    if found := constant_part(model):
        part, values = found
        options = cpu_options()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
        try:
            arrays = cpu_session(part, options).run(None, {})
        except Exception:  # ONNX Runtime's errors have no narrower base. The device then computes it, or says why not.
            return model
        replace_with_weights(model.graph, values, arrays)
    return model
