"""Some GPUs run fewer work-items in a group of a kernel that needs many registers. Its subgraph is planned again."""

from collections.abc import Callable, Sequence
from typing import Protocol

import pyopencl as cl

from onnxruntime_ep_opencl.compiler.pool import BuildRefused
from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.device.device import Device
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel


class GroupTooLarge(BuildRefused):
    def __init__(self, kernel: Kernel, limit: int) -> None:
        super().__init__(
            f"the kernel {kernel.name} has {kernel.group_size} work-items in a group, and may have {limit}"
        )
        self.limit = limit


class Replans(Protocol):
    def limit_groups(self, size: int) -> None: ...


def group_limit(device: Device, program: cl.Program) -> int:
    return driver.kernel_of(program).get_work_group_info(
        cl.kernel_work_group_info.WORK_GROUP_SIZE, device.listed.handle
    )


def check_group_sizes(device: Device, kernels: Sequence[Kernel], programs: Sequence[cl.Program]) -> None:
    if device.profile.limits_groups_by_kernel:
        for program, kernel in dict(zip(programs, kernels, strict=True)).items():
            if kernel.group_size > (limit := max(group_limit(device, program), 1)):
                raise GroupTooLarge(kernel, limit)


def with_groups_that_fit[Result](
    executor: Replans, run: Callable[[], Result], may_repeat: Callable[[], bool]
) -> Result:
    tried = None
    while True:
        try:
            return run()
        except GroupTooLarge as error:
            executor.limit_groups(1 << (error.limit.bit_length() - 1))
            if (tried and error.limit >= tried) or not may_repeat():
                raise
            tried = error.limit
