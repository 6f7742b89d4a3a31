"""Bisects a model to the first node at which the device leaves the CPU provider, and says whose fault that is.

Any run of consecutive nodes can be tried alone, fed with the values that the CPU provider computed for it.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx_ir.passes import common as passes

from onnxruntime_ep_opencl.cli.workload import Values, Workload, run_by_name, run_unoptimised
from onnxruntime_ep_opencl.common.compare import distance, distance_text
from onnxruntime_ep_opencl.common.cpu_provider import open_session
from onnxruntime_ep_opencl.common.messages import one_line
from onnxruntime_ep_opencl.partition.graph.extract import boundary, extract, nested_nodes

_RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
_STEPWISE = {"Floor", "Ceil", "Round", "Sign", "Mod"}
MOST_FINDINGS = 8
"""The search goes on past an ill-conditioned node, which could hide a fault, this many times."""
_ROUNDING_STEPS = 4
_MARGIN = 10


def tolerance_for(expected: Any, tolerance: float) -> float:
    is_half = isinstance(expected, np.ndarray) and expected.dtype == np.float16
    return max(tolerance, 1e-2) if is_half else tolerance


@dataclass
class Finding:
    start: int
    index: int
    node: ir.Node
    is_fault: bool
    detail: str
    is_cpu_inexact: bool = False

    def summary(self) -> dict[str, object]:
        name = self.node.name or self.node.outputs[0].name
        blame = {"is_fault": self.is_fault, "is_cpu_inexact": self.is_cpu_inexact}
        return {"node": name, "op_type": self.node.op_type, **blame, "detail": self.detail}


def _is_random(node: ir.Node) -> bool:
    def draws(part: ir.Node) -> bool:
        training = part.inputs[2] if part.op_type == "Dropout" and len(part.inputs) > 2 else None
        drops = training is not None and (training.const_value is None or bool(training.const_value.numpy()))
        return drops or part.op_type in _RANDOM

    return any(map(draws, (node, *nested_nodes(node))))


class Search:
    def __init__(self, workload: Workload, tolerance: float) -> None:
        self._workload, self._tolerance = workload, tolerance
        self._model = workload.plain_model()
        for value in self._model.graph.inputs:
            if value.const_value is not None and value.name in workload.feeds:
                value.const_value = ir.tensor(workload.feeds[value.name], name=value.name)
        ir.passes.Sequential(
            passes.RemoveInitializersFromInputsPass(),
            passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        )(self._model)
        self.random_nodes = [node for node in self._model.graph if _is_random(node)]
        self._nodes = [node for node in self._model.graph if node not in self.random_nodes]
        self.values = self._record_every_value()

    def run(self) -> list[Finding]:
        """Ill-conditioned nodes in order, ending with a fault if there is one."""
        findings: list[Finding] = []
        start, count = 0, len(self._nodes)
        while start < count and len(findings) < MOST_FINDINGS and self._differs(start, count):
            good, bad = start, count
            while bad - good > 1:
                middle = (good + bad) // 2
                good, bad = (good, middle) if self._differs(start, middle) else (middle, bad)
            findings.append(self._judge(start, good))
            if findings[-1].is_fault:
                break
            start = bad
        return findings

    def smallest_failing_model(self, finding: Finding) -> tuple[ir.Model, Values]:
        """A fault in a fused kernel shows only with some of the nodes before it."""
        end, length = finding.index + 1, 1
        while end - length > finding.start and not self._differs(end - length, end):
            length *= 2
        model = extract(self._model, self._nodes[max(end - length, finding.start) : end])
        return model, {value.name or "": self.values[value.name or ""] for value in model.graph.inputs}

    def _record_every_value(self) -> Values:
        """Also gives each value its type, which a piece of the model needs for its inputs."""
        nodes = list(self._model.graph)
        computed = [value for node in nodes for value in node.outputs if value.uses() or value.is_graph_output()]
        values = self._workload.feeds | run_unoptimised(extract(self._model, nodes, computed), self._workload.feeds)
        for value in computed:
            result = values[value.name or ""]
            if isinstance(result, np.ndarray):
                value.type, value.shape = ir.TensorType(_element_type(result)), ir.Shape(result.shape)
            elif value.type is None and result and isinstance(result, list) and isinstance(result[0], np.ndarray):
                value.type = ir.SequenceType(ir.TensorType(_element_type(result[0])))
        constants = (value for value in self._model.graph.outputs if value.const_value is not None)
        return values | {value.name or "": value.const_value.numpy() for value in constants}  # type: ignore[union-attr]

    def _on_device(self, start: int, end: int) -> Values:
        nodes = self._nodes[start:end]
        if not boundary(nodes)[1]:
            return {}
        return run_by_name(open_session(extract(self._model, nodes), self._workload.device_options()), self.values)

    def _excess(self, results: Values, expected: Values) -> float:
        """The largest difference that is over its tolerance, or 0."""
        differences = {name: distance(result, expected[name]) for name, result in results.items()}
        over = [value for name, value in differences.items() if value > tolerance_for(expected[name], self._tolerance)]
        return max(over, default=0.0)

    def _differs(self, start: int, end: int) -> bool:
        try:
            results = self._on_device(start, end)
        except Exception:
            return True
        return bool(self._excess(results, self.values))

    def _judge(self, start: int, index: int) -> Finding:
        """The node is innocent if the CPU provider strays as far on the device's inputs, or on rounded ones."""
        node = self._nodes[index]
        try:
            after = self._on_device(start, index + 1)
        except Exception as error:
            return Finding(start, index, node, True, f"the device fails: {one_line(error)}")
        difference = self._excess(after, self.values)
        detail = f"it differs {distance_text(difference)}"
        own = {value.name: after[value.name] for value in node.outputs if value.name in after}
        if not self._excess(own, self.values):
            return Finding(start, index, node, True, f"with it, an earlier value differs {distance_text(difference)}")
        alone = extract(self._model, [node])
        from_device_inputs = run_unoptimised(alone, self.values | self._on_device(start, index))
        if not self._excess(own, from_device_inputs):
            return Finding(start, index, node, False, f"{detail}, and so does the CPU provider on the same inputs")
        spread = self._excess(run_unoptimised(alone, self._jittered(alone)), self.values)
        # A node whose result jumps is sensitive by nature, but on the same inputs it must give the same result.
        jumps = math.isinf(spread) or node.op_type in _STEPWISE
        if difference <= _MARGIN * spread and not (jumps and self._differs(index, index + 1)):
            reason = f"rounding its inputs moves the CPU provider's result {distance_text(spread)}"
            return Finding(start, index, node, False, f"{detail}, and {reason}")
        exact = _in_float64(alone, self.values)
        if exact and not self._excess(own, exact):
            return Finding(start, index, node, False, f"{detail}, but the device agrees with float64", True)
        return Finding(start, index, node, True, detail)

    def _jittered(self, model: ir.Model) -> Values:
        """The model's inputs, with each float moved by a few rounding steps."""
        random = np.random.default_rng(0)
        values = {value.name or "": self.values[value.name or ""] for value in model.graph.inputs}
        for name, array in values.items():
            if isinstance(array, np.ndarray) and array.dtype.kind == "f":
                step = np.finfo(array.dtype if self._workload.precision == "fp32" else np.float16).eps
                with np.errstate(over="ignore"):
                    moved = np.asarray(
                        array * (1 + random.uniform(-1, 1, array.shape) * _ROUNDING_STEPS * step), array.dtype
                    )
                values[name] = np.where(np.isfinite(moved), moved, array)
        return values


def _in_float64(model: ir.Model, values: Values) -> Values:
    """From ONNX's own reference implementation, rounded to the types in `values`. Nothing if it lacks an operator."""
    model, inputs = model.clone(), {value.name or "": values[value.name or ""] for value in model.graph.inputs}
    for name, value in [*model.graph.initializers.items()]:
        inputs[name] = model.graph.initializers.pop(name).const_value.numpy()  # type: ignore[union-attr]
        model.graph.inputs.append(value)
    try:
        evaluator = ReferenceEvaluator(ir.to_proto(model))
        wide = {name: array.astype(np.float64) if array.dtype.kind == "f" else array for name, array in inputs.items()}
        results = zip(evaluator.output_names, evaluator.run(None, wide), strict=True)
        return {name: np.asarray(result, values[name].dtype) for name, result in results}
    except Exception:
        return {}


def _element_type(array: np.ndarray) -> ir.DataType:
    return ir.DataType.STRING if array.dtype.kind in "OU" else ir.DataType.from_numpy(array.dtype)
