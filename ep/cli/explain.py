"""`ort-opencl explain`."""

import contextlib
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxruntime_ep_opencl.api.sample_inputs import resolve_shapes
from onnxruntime_ep_opencl.cli import page
from onnxruntime_ep_opencl.cli.output import commonest, counted, say, show_json, show_table, size_text
from onnxruntime_ep_opencl.cli.placement import Crossing, Step, arrange, total_bytes
from onnxruntime_ep_opencl.cli.profile import profile_subgraphs
from onnxruntime_ep_opencl.cli.workload import Values, Workload, run_unoptimised, write_file
from onnxruntime_ep_opencl.common import observers
from onnxruntime_ep_opencl.common.messages import one_line
from onnxruntime_ep_opencl.common.watching import watching
from onnxruntime_ep_opencl.partition.graph.ep_context import Part, is_context_node, unpack
from onnxruntime_ep_opencl.partition.graph.errors import InputError, Unsupported
from onnxruntime_ep_opencl.partition.graph.extract import extract, weights
from onnxruntime_ep_opencl.partition.ir.host_values import as_integers
from onnxruntime_ep_opencl.partition.plan.planner import first_plan
from onnxruntime_ep_opencl.plugin.weight_store import detach_weights


def _input_shapes(workload: Workload) -> dict[str, tuple[int, ...]]:
    """Empty for a model that does not say how many dimensions its inputs have, unless the user does."""
    graph = workload.model.graph
    if workload.archive:
        return {name: array.shape for name, array in workload.feeds.items()}
    if workload.shape_options or all(value.shape is not None for value in graph.inputs):
        return resolve_shapes(graph, workload.shape_options, {})
    return {}


def _warn_of_unknown_names(model: ir.Model, cpu_nodes: frozenset[str]) -> None:
    known = {name for node in model.graph.all_nodes() for name in (node.name, node.op_type)}
    for name in sorted(cpu_nodes - known):
        say(f"warning: cpu_nodes names {name!r}, but the provider is offered no such node or operator", stderr=True)


def _find_steps(workload: Workload, shapes: dict[str, tuple[int, ...]]) -> tuple[list[Step], list[Part]]:
    """The steps, and the subgraph of each one that is on the device."""
    sizes = {
        str(dim): size
        for value in workload.model.graph.inputs
        for dim, size in zip(value.shape or (), shapes.get(value.name or "", ()), strict=False)
        if not isinstance(dim, int) and dim.value not in (None, "?")
    }
    steps: list[Step] = []
    parts: list[Part] = []

    def keep(model: ir.Model, groups: list[list[ir.Node]], reasons: dict[ir.Node, str]) -> None:
        if not steps:  # ONNX Runtime may offer what is left a second time
            _warn_of_unknown_names(model, workload.options.cpu_nodes)
            steps.extend(arrange(groups, reasons, sizes))
            parts.extend(unpack(g[0]) if is_context_node(g[0]) else Part.of(extract(model, g)) for g in groups)
            detach_weights([weight for part in parts for weight in weights(part.model)])

    with watching(observers.on_carved, keep):
        workload.device_session()
    return steps, parts


def _sample_values(workload: Workload, crossings: list[Crossing]) -> Values:
    """Shape inference resolves little of a dynamic model, and one run on the CPU provider is quicker than a build."""
    try:
        values = dict(workload.feeds)
    except InputError:
        if workload.archive or workload.shape_options:
            raise
        return {}
    wanted = {crossing.name for crossing in crossings if crossing.nbytes is None} - values.keys()
    if wanted:
        model = workload.plain_model()
        model.graph.outputs[:] = [value for node in model.graph for value in node.outputs if value.name in wanted]
        with contextlib.suppress(Exception):  # the model needs real inputs; the sizes are then shown as unknown
            values |= run_unoptimised(model, values)
    return values


def _plan_launches(workload: Workload, step: Step, part: Part, values: Values) -> None:
    """Planning builds nothing, but it ends where a size depends on data."""
    uploads = {crossing.name: crossing for crossing in step.uploads}
    if any(uploads[name].nbytes is None for name in part.input_names):
        return
    shapes: list[Any] = [uploads[name].shape for name in part.input_names]
    try:
        plan, _ = first_plan(
            part.model, shapes, lambda n: values[part.input_names[n]], workload.device.profile, workload.precision
        )
    except InputError as error:
        step.input_error = one_line(error)
        return
    except (KeyError, Unsupported):
        return
    numbers = [extent for shape in shapes for extent in shape]
    for number in plan.value_inputs:
        numbers += [0] if number is None else as_integers(values[part.input_names[number]])
    if plan.is_last and (sizes := plan.sizes(numbers)):
        step.launches = [kernel.name for kernel, groups in zip(plan.kernels, sizes[0], strict=True) if groups > 0]


def _explain(workload: Workload, shapes: dict[str, tuple[int, ...]], run: bool) -> list[Step]:
    steps, parts = _find_steps(workload, shapes)
    crossings = [crossing for step in steps for crossing in (*step.uploads, *step.downloads)]
    values = _sample_values(workload, crossings)
    for crossing in crossings:
        if crossing.name in values:
            crossing.shape = list(values[crossing.name].shape)
    by_output = {crossing.name: step for step in steps for crossing in step.downloads}
    if run:
        for executor, launches in profile_subgraphs(workload):
            if step := by_output.get(executor.model.graph.outputs[0].name):
                step.launches = [launch.name for launch in launches]
    else:
        for part in parts:
            _plan_launches(workload, next(by_output[n] for n in part.output_names if n in by_output), part, values)
    return steps


def _summary(workload: Workload, steps: list[Step], shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    on_device = [step for step in steps if step.on_device]
    refusals = defaultdict(list)
    for node in (node for step in steps if not step.on_device for node in step.nodes):
        refusals[node.op_type, node.reason].append(node.name)
    is_counted = all(step.launches is not None for step in on_device)
    return {
        "model": workload.path.name,
        "device": workload.device.info.name,
        "inputs": shapes,
        "subgraphs": len(on_device),
        "device_nodes": sum(len(step.nodes) for step in on_device),
        "cpu_nodes": sum(map(len, refusals.values())),
        "launches": sum(len(step.launches or ()) for step in on_device) if is_counted else None,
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
    if input_error := next((step.input_error for step in steps if step.input_error), None):
        say(f"These inputs do not suit the model, so the launches are not counted: {input_error}")
    elif summary["launches"]:
        kernels = Counter(name for step in steps for name in step.launches or ())
        say(f"A run takes {counted(summary['launches'], 'launch')}: {commonest(kernels, 6)}")
    elif summary["launches"] is None:
        say("The launches depend on the data. Add --launches to build the kernels and count them in a real run.")


def show_explanation(workload: Workload, launches: bool, as_json: bool, html: Path | None, force: bool) -> None:
    workload.check_output(html, force)
    shapes = _input_shapes(workload)
    steps = _explain(workload, shapes, run=launches)
    summary = _summary(workload, steps, shapes)
    if html:
        write_file(html, page.render(summary, steps).encode(errors="backslashreplace"))
    if as_json:
        show_json(summary | {"steps": [asdict(step) for step in steps]})
    else:
        _show(summary, steps)
    if html:
        say(f"Wrote {html}", stderr=as_json)
