"""Planning without a device."""

import onnx_ir as ir

from onnxruntime_ep_opencl.partition.plan.planner import first_plan


def plan_of(model, feeds, profile, precision="fp32"):
    """The first plan. `feeds` are in the order of the model's inputs."""
    arrays = list(feeds.values())
    return first_plan(ir.from_proto(model), [array.shape for array in arrays], arrays.__getitem__, profile, precision)[
        0
    ]
