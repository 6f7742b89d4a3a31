"""`ort-opencl profile`."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxruntime_ep_opencl.cli.output import counted, say, show_json, show_table
from onnxruntime_ep_opencl.cli.workload import Workload, require_launches, write_file
from onnxruntime_ep_opencl.common import observers
from onnxruntime_ep_opencl.common.watching import watching

_REPEATS = 3
_NODES_SHOWN = 1


def subgraph_runs(session: Any, feeds: Any) -> list[tuple[Any, list[np.ndarray]]]:
    """For each subgraph that a run reaches: its executor, and its inputs."""
    runs = []

    def keep(executor: Any, inputs: Sequence[np.ndarray]) -> None:
        runs.append((executor, [np.array(array) for array in inputs]))

    with watching(observers.on_run, keep):
        session.run(None, feeds)
    return runs


def profile_subgraphs(workload: Workload) -> list[tuple[Any, list[Any]]]:
    """For each subgraph that a run reaches: its executor, and the launches of its fastest repeat."""
    feeds, session = workload.feeds, workload.device_session()
    runs = subgraph_runs(session, feeds)
    return [
        (executor, min((executor.profile(inputs) for _ in range(_REPEATS)), key=_busy_ns)) for executor, inputs in runs
    ]


def _busy_ns(launches: Sequence[Any]) -> int:
    return sum(launch.end_ns - launch.start_ns for launch in launches)


def _by_kernel(runs: list[tuple[Any, list[Any]]], each: bool) -> list[dict[str, Any]]:
    """Launches are of one kind if they come from the same template and fuse the same operators."""
    groups: dict[tuple[str, str, int], list[Any]] = defaultdict(list)
    for executor, launches in runs:
        op_types = {node.name: node.op_type for node in executor.model.graph.all_nodes()}
        for launch in launches:
            operators = " ".join(dict.fromkeys(op_types[name] for name in launch.nodes if name in op_types))
            groups[launch.name, operators, len(groups) if each else 0].append(launch)
    return [
        {
            "kernel": name,
            "operators": operators,
            "launches": len(group),
            "microseconds": _busy_ns(group) / 1000,
            "nodes": list(dict.fromkeys(node for launch in group for node in launch.nodes)),
        }
        for (name, operators, _), group in sorted(groups.items(), key=lambda item: -_busy_ns(item[1]))
    ]


def _perfetto_trace(subgraphs: list[list[Any]], device_name: str) -> dict[str, Any]:
    """Subgraphs are timed one by one, so they are laid end to end."""
    events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": device_name}}]
    elapsed_ns = 0
    for launches in filter(None, subgraphs):
        origin = launches[0].start_ns - elapsed_ns
        for launch in launches:
            times = {"ts": (launch.start_ns - origin) / 1000, "dur": (launch.end_ns - launch.start_ns) / 1000}
            details = {"nodes": list(launch.nodes)}
            events.append({"ph": "X", "name": launch.name, "pid": 1, "tid": 1, **times, "args": details})
        elapsed_ns = launches[-1].end_ns - origin
    return {"traceEvents": events}


def _some(nodes: list[str]) -> str:
    rest = len(nodes) - _NODES_SHOWN
    return ", ".join(nodes[:_NODES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def show_profile(workload: Workload, top: int, each: bool, trace: Path | None, as_json: bool, force: bool) -> None:
    workload.check_output(trace, force)
    runs = profile_subgraphs(workload)
    subgraphs = [launches for _, launches in runs]
    launches = [launch for subgraph in subgraphs for launch in subgraph]
    require_launches(len(launches))
    name, kernels, total = workload.device.info.name, _by_kernel(runs, each), _busy_ns(launches) / 1000
    if trace:
        write_file(trace, json.dumps(_perfetto_trace(subgraphs, name)).encode())
    if as_json:
        show_json({"device": name, "microseconds": total, "launches": len(launches), "kernels": kernels})
        return
    say(f"{workload.path.name} on {name}, {workload.precision}, with {workload.describe_feeds()}")
    rows = [
        [
            f"{row['microseconds']:.1f}",
            f"{row['microseconds'] / (total or 1):.0%}",
            row["launches"],
            row["kernel"],
            row["operators"],
            _some(row["nodes"]),
        ]
        for row in kernels[:top]
    ]
    show_table([">Microseconds", ">Share", ">Launches", "Kernel", "Operators", "Nodes"], rows)
    say(f"{total / 1000:.3f} ms on the device, in {counted(len(launches), 'launch')}.")
    if trace:
        say(f"Wrote {trace}; open it at https://ui.perfetto.dev.")
