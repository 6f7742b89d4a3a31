"""Compile the kernels of some models for AMD, Intel, Mali and Adreno GPUs, and print what the compilers report.

It fails if a kernel does not build or uses scratch memory. Nothing runs on those GPUs. It needs Debian's apt, user
namespaces, and any OpenCL device. The compilers (2 GB) and their listings are kept in the user's cache folder.
"""

import argparse
import gzip
import hashlib
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import onnx

from onnxruntime_ep_opencl.cli.output import show_table
from onnxruntime_ep_opencl.cli.profile import subgraph_runs
from onnxruntime_ep_opencl.cli.workload import Workload
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.target.profiles import profile_for
from onnxruntime_ep_opencl.partition.plan.planner import first_plan
from scripts.vendors.compilers import SUITES
from scripts.vendors.listings import Statistics
from scripts.vendors.sample_model import sample_model
from scripts.vendors.targets import TARGETS
from scripts.vendors.trees import HOME


def sampled(kernels: Iterable[Kernel], count: int) -> list[Kernel]:
    """Without repeats. With a `count`, only so many of the longest of each kind and tile."""
    kinds = defaultdict(list)
    for kernel in sorted({k.code: k for k in kernels}.values(), key=lambda kernel: -len(kernel.code)):
        kinds[kernel.name, kernel.group_size, kernel.tuning and kernel.tuning[1]].append(kernel)
    return [kernel for kind in kinds.values() for kernel in kind[: count or None]]


def compiled(name: str, suite: str, sources: Sequence[str]) -> Iterator[tuple[Statistics, Path]]:
    """For each source: what its listing says, and a file of the source, which the listing lies beside."""
    compiler, info = TARGETS[name]
    tree, folder = compiler.set_up(suite), HOME / "listings" / suite / name
    folder.mkdir(parents=True, exist_ok=True)
    paths = {source: folder / f"{hashlib.sha256(source.encode()).hexdigest()[:12]}.cl" for source in sources}
    missing = [source for source, path in paths.items() if not path.exists()]
    for source, log in zip(missing, compiler.logs(tree, info, missing), strict=True):
        paths[source].with_suffix(".gz").write_bytes(gzip.compress(log.encode(), 1))
        paths[source].write_text(source)
    for path in map(paths.get, sources):
        yield compiler.statistics(gzip.decompress(path.with_suffix(".gz").read_bytes()).decode()), path


def _span(values: Iterable[float | None]) -> str:
    known = sorted(round(value, 2) for value in values if value is not None)
    return " to ".join(f"{value:g}" for value in dict.fromkeys(known[:1] + known[-1:]))


def check(name: str, suite: str, kernels: Sequence[Kernel]) -> bool:
    results = compiled(name, suite, [kernel.source for kernel in kernels])
    kinds, faults = defaultdict(list), []
    for kernel, (statistics, path) in zip(kernels, results, strict=True):
        kinds[kernel.name].append(statistics)
        if statistics.error or statistics.scratch:
            faults.append(f"{name}: {kernel.name}: {statistics.error or f'scratch {statistics.scratch}'} ({path})")
    rows = []
    for kind, found in sorted(kinds.items()):
        registers, scratch, occupancy, _, ratios, _ = zip(*found, strict=True)
        rows.append([kind, len(found), _span(registers), sum(map(bool, scratch)), _span(occupancy), _span(ratios)])
    show_table([name, ">Kernels", ">Registers", ">Spilling", ">Occupancy", ">Instructions per multiply-add"], rows)
    print(*faults, sep="\n", flush=True)
    return not faults


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.vendors", description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="ONNX files; by default, a small one with each kernel")
    parser.add_argument("--target", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--precision", nargs="+", choices=["fp32", "fp16"], default=["fp32", "fp16"])
    parser.add_argument("--shape", action="append", default=[], help="as for ort-opencl")
    parser.add_argument("--sample", type=int, default=0, metavar="N", help="only the N longest kernels of each kind")
    parser.add_argument("--suite", choices=SUITES, default="sid", help="Debian's; only sid has Intel's compiler")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.models:
            onnx.save(sample_model(), sample := Path(folder, "sample.onnx"))
        workloads = [Workload(path, arguments.shape, None, {}) for path in arguments.models or [sample]]
        sessions = [workload.device_session() for workload in workloads]  # they own the weights
        runs = [run for w, session in zip(workloads, sessions, strict=True) for run in subgraph_runs(session, w.feeds)]
    passed = []
    for name in arguments.target:
        profile, kernels = profile_for(TARGETS[name].info), []
        for precision in arguments.precision:
            for executor, inputs in runs:
                shapes = [array.shape for array in inputs]
                plan, _ = first_plan(executor.model, shapes, inputs.__getitem__, profile, precision)
                kernels += plan.kernels
        passed.append(check(name, arguments.suite, sampled(kernels, arguments.sample)))
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
