"""Chains: GEMVs that follow one another run as stages of one launch, whose work-groups they share out in order.

A stage starts to fetch its weights while the one before it ends, and then waits for it on a counter.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.fragments import fragment_format, template_values
from onnxruntime_ep_opencl.kernels_cl.codegen.arguments import MOST_ARGUMENT_BYTES, argument_bytes
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder, Stage
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import INT32, Buffer
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_MOST_STAGES = 10
_EXCHANGED = 4
"""The most fragments that a work-item of a stage passes to an emulated instruction."""
_COUNTERS = Buffer(INT32, 128, zeroed=True)  # two, in different lines of the cache
_DEFINED = re.compile(r"^INLINE [^(]*?(\w+)\(|^typedef .*\b(\w+);$", re.MULTILINE)
_MACRO = re.compile(r"^#define (\w+)", re.MULTILINE)
_ARGUMENT = re.compile(r"\bbuffer\d+\b|sizes\.at\[\d+\]")


def stage_kernel(
    builder: KernelBuilder, template: str, groups: Index, group_size: int, stage: Stage | None, **values: Any
) -> Kernel:
    """For a template that extends stage.cl."""
    builder.define("progress", "", 1)
    values |= template_values(fragment_format("fp16"))
    kernel = builder.build(f"backends/nvidia/{template}", groups, group_size, exchanged=_EXCHANGED, **values)
    return replace(kernel, stage=stage)


@lru_cache(maxsize=64)
def _in_namespace(code: str, number: int, arguments: tuple[tuple[str, str], ...]) -> str:
    """A stage's code with the chain's names for its arguments, and with `number` after each name that it defines."""
    renamed = dict(arguments)
    code = _ARGUMENT.sub(lambda found: renamed[found[0]], code.rpartition("\nKERNEL {")[0])
    names = ["stage", *(function or type_name for function, type_name in _DEFINED.findall(code))]
    code = "".join(f"#define {name} {name}_{number}\n" for name in names) + code
    return code + "".join(f"#undef {macro}\n" for macro in _MACRO.findall(code))


def _chain(stages: Sequence[Kernel], profile: Profile) -> Kernel:
    builder, code = KernelBuilder(profile), ""
    for number, stage in enumerate(stages):
        names = [(name, builder.buffer(buffer, buffer in stage.written)) for buffer, name in stage.arguments.items()]
        names += [(f"sizes.at[{place}]", builder.scalar(scalar)) for place, scalar in enumerate(stage.scalars)]
        code += _in_namespace(stage.code, number, tuple(names))
    builder.define("progress", "", 1)
    ends = list(itertools.accumulate(stage.groups for stage in stages))
    values: dict[str, Any] = {"ends": ends, "counters": _COUNTERS, "exchanged": _EXCHANGED}
    chain = builder.build("backends/nvidia/chain", ends[-1], stages[0].group_size, "gemv_chain", **values)
    return replace(chain, code=code + chain.code, is_chain=True)


def _is_idle(kernel: Kernel, during: Stage) -> bool:
    groups = kernel.groups
    return isinstance(groups, ix.Poly) and ix.map_atoms(groups, lambda atom: during.condition.get(atom, atom)) == 0


def _can_follow(kernel: Kernel, stages: Sequence[Kernel]) -> bool:
    own, first = kernel.stage, stages[0].stage
    if not (own and first and own.condition == first.condition and own.occupancy == first.occupancy):
        return False
    early = {buffer for buffer, name in kernel.arguments.items() if name in own.read_early}
    nbytes = sum(argument_bytes(stage) + 16 for stage in (*stages, kernel))  # with where it ends, and the counters
    has_room = len(stages) < _MOST_STAGES and nbytes <= MOST_ARGUMENT_BYTES
    return has_room and all(early.isdisjoint(stage.written) for stage in stages)


def chains_in(kernels: Sequence[Kernel], profile: Profile) -> Iterator[tuple[list[int], Kernel]]:
    """Kernels for other sizes may stand between the stages."""
    taken = set[int]()
    for start, first in enumerate(kernels):
        if first.stage is None or start in taken:
            continue
        stages = {start: first}
        for number in range(start + 1, len(kernels)):
            if _can_follow(kernels[number], list(stages.values())):
                stages[number] = kernels[number]
            elif not _is_idle(kernels[number], first.stage):
                break
        taken.update(stages)
        if len(stages) > 1:
            yield list(stages), _chain(list(stages.values()), profile)
