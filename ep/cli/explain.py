"""`ort-opencl explain`."""

from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from onnxruntime_ep_opencl import observers
from onnxruntime_ep_opencl.cli import page
from onnxruntime_ep_opencl.cli.output import commonest, counted, say, show_json, show_table, size_text, write_file
from onnxruntime_ep_opencl.cli.placement import Step, arrange, total_bytes
from onnxruntime_ep_opencl.cli.profile import profile_subgraphs
from onnxruntime_ep_opencl.cli.subject import Subject, run_unoptimised
from onnxruntime_ep_opencl.sample_inputs import resolve_shapes
from onnxruntime_ep_opencl.watching import watching


def _input_shapes(subject: Subject) -> dict[str, tuple[int, ...]]:
    """Empty for a model that does not say how many dimensions its inputs have, unless the user does."""
    graph = subject.model.graph
    if subject.archive:
        return {name: array.shape for name, array in subject.feeds.items()}
    if subject.shape_options or all(value.shape is not None for value in graph.inputs):
        return resolve_shapes(graph, subject.shape_options, {})
    return {}


def _find_steps(subject: Subject, shapes: dict[str, tuple[int, ...]]) -> list[Step]:
    sizes = {
        str(dim): size
        for value in subject.model.graph.inputs
        for dim, size in zip(value.shape or (), shapes.get(value.name or "", ()), strict=False)
        if not isinstance(dim, int) and dim.value not in (None, "?")
    }
    carvings: list[list[Step]] = []
    with watching(observers.on_carved, lambda _, groups, reasons: carvings.append(arrange(groups, reasons, sizes))):
        subject.device_session()
    steps = carvings[0] if carvings else []
    for crossing in (crossing for step in steps for crossing in step.uploads if crossing.name in shapes):
        crossing.shape = list(shapes[crossing.name])
    return steps


def _find_remaining_sizes(subject: Subject, steps: list[Step]) -> None:
    """Shape inference resolves little of a dynamic model, and one run on the CPU provider is quicker than a build."""
    unknown = [crossing for step in steps for crossing in (*step.uploads, *step.downloads) if crossing.nbytes is None]
    if not unknown:
        return
    model = subject.plain_model()
    computed = {value.name: value for node in model.graph for value in node.outputs}
    model.graph.outputs[:] = [computed[name] for name in {crossing.name for crossing in unknown} & computed.keys()]
    try:
        results = run_unoptimised(model, subject.feeds)
    except Exception:  # the model needs real inputs; the sizes are then shown as unknown
        return
    for crossing in unknown:
        if crossing.name in results:
            crossing.shape = list(results[crossing.name].shape)


def _find_launches(subject: Subject, steps: list[Step]) -> None:
    by_output = {crossing.name: step for step in steps for crossing in step.downloads}
    for executor, launches in profile_subgraphs(subject):
        if step := by_output.get(executor.model.graph.outputs[0].name):
            step.launches = [launch.name for launch in launches]


def _summary(subject: Subject, steps: list[Step], shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    on_device = [step for step in steps if step.on_device]
    refusals = defaultdict(list)
    for node in (node for step in steps if not step.on_device for node in step.nodes):
        refusals[node.op_type, node.reason].append(node.name)
    is_measured = any(step.launches is not None for step in steps)
    return {
        "model": subject.path.name,
        "device": subject.device.info.name,
        "inputs": shapes,
        "subgraphs": len(on_device),
        "device_nodes": sum(len(step.nodes) for step in on_device),
        "cpu_nodes": sum(map(len, refusals.values())),
        "launches": sum(len(step.launches or ()) for step in on_device) if is_measured else None,
        "upload_bytes": total_bytes([crossing for step in on_device for crossing in step.uploads]),
        "download_bytes": total_bytes([crossing for step in on_device for crossing in step.downloads]),
        "refusals": [
            {"op_type": op_type, "reason": reason, "nodes": names}
            for (op_type, reason), names in sorted(refusals.items(), key=lambda item: -len(item[1]))
        ],
    }


def _show(summary: dict[str, Any], steps: list[Step]) -> None:
    shapes = ", ".join(f"{name}={'x'.join(map(str, shape)) or 'scalar'}" for name, shape in summary["inputs"].items())
    say(f"{summary['model']} on {summary['device']}" + (f", with {shapes}" if shapes else ""))
    total = counted(summary["device_nodes"] + summary["cpu_nodes"], "node")
    say(f"{summary['device_nodes']:,} of {total} run on the device, in {counted(summary['subgraphs'], 'subgraph')}.")
    rows = []
    for number, step in enumerate(steps, 1):
        copies = [
            size_text(total_bytes(tensors)) if step.on_device else "" for tensors in (step.uploads, step.downloads)
        ]
        launches = "" if step.launches is None else len(step.launches)
        rows.append(
            [
                number,
                "device" if step.on_device else "CPU",
                len(step.nodes),
                launches,
                *copies,
                commonest(step.operators),
            ]
        )
    show_table([">Step", "Runs on", ">Nodes", ">Launches", ">Uploads", ">Downloads", "Operators"], rows)
    if summary["refusals"]:
        rows = [[len(row["nodes"]), row["op_type"], row["reason"], row["nodes"][0]] for row in summary["refusals"]]
        show_table([">On the CPU", "Operator", "Why", "For example"], rows)
    if summary["launches"] is not None:
        kernels = Counter(name for step in steps for name in step.launches or ())
        say(f"A run takes {counted(summary['launches'], 'launch')}: {commonest(kernels, 6)}")
    elif summary["subgraphs"]:
        say("Add --launches to build the kernels and count the launches of a real run.")


def show_explanation(subject: Subject, launches: bool, as_json: bool, html: Path | None, force: bool) -> None:
    subject.check_output(html, force)
    shapes = _input_shapes(subject)
    steps = _find_steps(subject, shapes)
    _find_remaining_sizes(subject, steps)
    if launches:
        _find_launches(subject, steps)
    summary = _summary(subject, steps, shapes)
    if html:
        write_file(html, page.render(summary, steps).encode(errors="backslashreplace"))
    if as_json:
        show_json(summary | {"steps": [asdict(step) for step in steps]})
    else:
        _show(summary, steps)
    if html:
        say(f"Wrote {html}", stderr=as_json)
