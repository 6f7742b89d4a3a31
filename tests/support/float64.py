"""A float32 model computed in float64 by ONNX's reference evaluator, to tell which of two providers is off."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops import op_conv_transpose
from onnx_ir.passes.common import RemoveUnusedNodesPass


class ConvTranspose(op_conv_transpose.ConvTranspose):
    """The evaluator's own is right only for one group."""

    op_domain = ""

    def _run(self, x, weights, bias, *, group, **attributes):
        one_group = super()._run
        parts = zip(np.split(x, group, axis=1), np.split(weights, group), np.split(bias, group), strict=True)
        return (np.concatenate([one_group(*part, group=1, **attributes)[0] for part in parts], axis=1),)


def _widened(array):
    return array.astype(np.float64) if array.dtype == np.float32 else array


def run_in_float64(model, feeds):
    wide = ir.from_proto(model)
    RemoveUnusedNodesPass()(wide)
    for value in wide.graph.initializers.values():
        value.const_value = ir.tensor(_widened(value.const_value.numpy()))
    for node in wide.graph:
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, ir.tensor(_widened(attribute.value.numpy())))
            elif (node.op_type, attribute.value) == ("Cast", onnx.TensorProto.FLOAT) and name == "to":
                node.attributes[name] = ir.AttrInt64(name, onnx.TensorProto.DOUBLE)
    evaluator = ReferenceEvaluator(ir.to_proto(wide), new_ops=[ConvTranspose])
    return evaluator.run(None, {name: _widened(array) for name, array in feeds.items()})
