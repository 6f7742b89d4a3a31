"""A plan on the device: its programs and its weights, which no run changes."""

import operator
from functools import partial
from typing import Any

from onnxruntime_ep_opencl.common import pages
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.common.threads import map_on_threads
from onnxruntime_ep_opencl.compiler.programs import build_programs
from onnxruntime_ep_opencl.device.addresses import FINDER, AddressFinder
from onnxruntime_ep_opencl.device.contexts import ExecutionContext
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import TAKES_ADDRESSES
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.partition.plan.plan import Plan
from onnxruntime_ep_opencl.runtime.bound_plan import BoundPlan
from onnxruntime_ep_opencl.runtime.group_limits import check_group_sizes
from onnxruntime_ep_opencl.runtime.weights import DeviceWeights

_LARGE_WEIGHT_BYTES = 64 << 20


class Executable:
    def __init__(self, plan: Plan, weights: DeviceWeights, context: ExecutionContext, options: Options) -> None:
        mark, helpers = (TAKES_ADDRESSES, [FINDER]) if plan.takes_addresses else ("", [])
        sources = [*(mark + kernel.source for kernel in plan.kernels), *plan.packers, *helpers]
        jobs: list[Any] = [
            partial(build_programs, context.queue.device, sources, options),
            partial(weights.upload, plan.weights, context),
        ]
        built, uploaded = map_on_threads(operator.call, jobs, len(jobs))
        programs = dict(zip(sources, built, strict=True))
        self._plan, self._programs, self._finder = plan, built[: len(plan.kernels)], programs.get(FINDER)
        check_group_sizes(context.queue.device, plan.kernels, self._programs)
        self._weights = weights.complete(plan.weights, uploaded, programs, context)
        if sum(ix.static(buffer.nbytes) for buffer in plan.weights) >= _LARGE_WEIGHT_BYTES:
            pages.trim_heap()  # what packing them and building has left
        self.bound: dict[ExecutionContext, BoundPlan] = {}

    def bind(self, context: ExecutionContext) -> BoundPlan:
        if self._finder is not None and context.address_finder is None:
            context.address_finder = AddressFinder(context.side_queue, self._finder)
        return self.bound.setdefault(context, BoundPlan(self._plan, self._programs, self._weights, context))
