"""The arguments of `ort-opencl`. Each command imports its own module when it runs, so that help is quick."""

import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from onnxruntime_ep_opencl.common.messages import one_line

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

Model = Annotated[Path, Argument(help="An ONNX file, plain or converted.", show_default=False)]
Device = Annotated[str | None, Option(help="An index, gpu, cpu, or part of a name. Default: the best that works.")]
Precision = Annotated[str | None, Option(help="fp32 (the default), tf32 or fp16.")]
CpuNodes = Annotated[str | None, Option(help="Node names or operator types to leave on the CPU, with commas.")]
Shapes = Annotated[
    list[str] | None,
    Option(metavar="NAME=SIZES", help="An input's shape (image=1x3x224x224) or a named size (batch=8). Repeatable."),
]
Inputs = Annotated[Path | None, Option(help="An .npz file of inputs. Those that it lacks are generated.")]
Json = Annotated[bool, Option("--json", help="Print JSON in place of text.")]
Force = Annotated[bool, Option("--force", help="Replace an output file that exists.")]


def open_workload(model: Path, shape: list[str] | None, inputs: Path | None, **provider_options: str | None) -> Any:
    from onnxruntime_ep_opencl.cli.workload import Workload

    return Workload(model, shape or [], inputs, provider_options)


def show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"ort-opencl {version('onnxruntime-ep-opencl')}")
        raise typer.Exit


@app.callback()
def common_options(
    context: typer.Context,
    version: Annotated[
        bool, Option("--version", callback=show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Run ONNX models on any OpenCL device through ONNX Runtime."""
    if context.invoked_subcommand != "convert":  # which shows its files too
        from onnxruntime_ep_opencl.cli.progress import showing_builds

        context.with_resource(showing_builds())


@app.command()
def devices(as_json: Json = False) -> None:
    """List the OpenCL devices, and whether each works."""
    from onnxruntime_ep_opencl.cli.devices import show_devices

    show_devices(as_json)


@app.command()
def demo(
    sentences: Annotated[list[str] | None, Argument(help="Your own sentences, two or more.")] = None,
    device: Device = None,
    precision: Precision = None,
) -> None:
    """Download MiniLM (90 MB) and compare sentences on the device."""
    from onnxruntime_ep_opencl.cli.demo import run_demo

    run_demo(sentences, device=device, precision=precision)


@app.command()
def explain(
    model: Model,
    shape: Shapes = None,
    inputs: Inputs = None,
    launches: Annotated[bool, Option("--launches", help="Count launches in a real run, with builds.")] = False,
    as_json: Json = False,
    html: Annotated[Path | None, Option(help="Write a self-contained page with a picture.")] = None,
    force: Force = False,
    device: Device = None,
    cpu_nodes: CpuNodes = None,
) -> None:
    """Show what runs where, why not, and what crosses between."""
    from onnxruntime_ep_opencl.cli.explain import show_explanation

    show_explanation(
        open_workload(model, shape, inputs, device=device, cpu_nodes=cpu_nodes), launches, as_json, html, force
    )


@app.command()
def check(
    model: Model,
    shape: Shapes = None,
    inputs: Inputs = None,
    tolerance: Annotated[float | None, Option(min=0, help="Relative L2. Default: 1e-4, or 2e-2 below fp32.")] = None,
    save: Annotated[Path, Option(help="The folder for a model that reproduces a fault.")] = Path(),
    as_json: Json = False,
    device: Device = None,
    precision: Precision = None,
    cpu_nodes: CpuNodes = None,
) -> None:
    """Compare with the CPU provider, and find the first wrong node.

    The exit status is 0 when no fault is found, 1 for a fault, and 2 when the model could not be checked.
    """
    from onnxruntime_ep_opencl.cli.check import run_check

    workload = open_workload(model, shape, inputs, device=device, precision=precision, cpu_nodes=cpu_nodes)
    raise typer.Exit(run_check(workload, tolerance, save, as_json))


@app.command()
def bench(
    model: Model,
    shape: Shapes = None,
    inputs: Inputs = None,
    seconds: Annotated[float, Option(min=0, max=3600, help="How long to time each provider.")] = 2,
    as_json: Json = False,
    device: Device = None,
    precision: Precision = None,
    cpu_nodes: CpuNodes = None,
) -> None:
    """Time a model beside the CPU provider."""
    from onnxruntime_ep_opencl.cli.bench import show_timings

    workload = open_workload(model, shape, inputs, device=device, precision=precision, cpu_nodes=cpu_nodes)
    show_timings(workload, seconds, as_json)


@app.command()
def profile(
    model: Model,
    shape: Shapes = None,
    inputs: Inputs = None,
    top: Annotated[int, Option(min=1, help="How many kernels the table shows.")] = 25,
    each: Annotated[bool, Option("--each", help="One row for each launch, in place of each kind.")] = False,
    trace: Annotated[Path | None, Option(help="Write a trace for ui.perfetto.dev.")] = None,
    as_json: Json = False,
    force: Force = False,
    device: Device = None,
    precision: Precision = None,
    cpu_nodes: CpuNodes = None,
) -> None:
    """Show device time by kernel, with the nodes behind each."""
    from onnxruntime_ep_opencl.cli.profile import show_profile

    workload = open_workload(model, shape, inputs, device=device, precision=precision, cpu_nodes=cpu_nodes)
    show_profile(workload, top, each, trace, as_json, force)


@app.command()
def tune(
    model: Model,
    shape: Shapes = None,
    inputs: Inputs = None,
    candidates: Annotated[int, Option(min=2, max=200, help="How many tiles to try for each product.")] = 12,
    device: Device = None,
    precision: Precision = None,
    cpu_nodes: CpuNodes = None,
) -> None:
    """Find and keep the fastest tiles for a model on this GPU."""
    from onnxruntime_ep_opencl.cli.tune import tune_model

    tune_model(open_workload(model, shape, inputs, device=device, precision=precision, cpu_nodes=cpu_nodes), candidates)


@app.command()
def report(
    output: Annotated[Path, Argument(help="The file to write.")] = Path("opencl-report.json"),
    device: Device = None,
    force: Force = False,
) -> None:
    """Write a file about this device, with self-tests and timings, to attach to a bug report."""
    from onnxruntime_ep_opencl.cli.report import write_report

    write_report(output, device, force)


@app.command()
def convert(
    source: Annotated[Path, Argument(help="An ONNX file, or a folder of them.")],
    target: Annotated[Path, Argument(help="The file or folder to write.")],
    precision: Annotated[str | None, Option(help="fp32, tf32, or fp16, which also stores smaller weights.")] = None,
    warm: Annotated[bool, Option("--warm", help="Build the kernels into this machine's cache.")] = False,
    shape: Shapes = None,
    inputs: Inputs = None,
    force: Force = False,
    device: Device = None,
    cpu_nodes: CpuNodes = None,
) -> None:
    """Write a model in which each device subgraph is one custom op."""
    from onnxruntime_ep_opencl.cli.convert import convert_files

    options = {"device": device, "precision": precision, "cpu_nodes": cpu_nodes}
    convert_files(source, target, warm=warm, shapes=shape or [], inputs=inputs, force=force, **options)


@app.command()
def restore(
    source: Annotated[Path, Argument(help="A converted file.")],
    target: Annotated[Path, Argument(help="The plain ONNX file to write.")],
    force: Force = False,
) -> None:
    """Turn a converted model back into plain ONNX. Needs no device."""
    from onnxruntime_ep_opencl.cli.convert import restore_file

    restore_file(source, target, force)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    program: Annotated[
        list[str], Argument(metavar="PROGRAM [ARGS]...", help="A Python script or a command, and its arguments.")
    ],
    module: Annotated[bool, Option("-m", help="PROGRAM is a module, as in python -m.")] = False,
    small_models: Annotated[bool, Option("--small-models", help="Move even the smallest models.")] = False,
    device: Device = None,
    precision: Precision = None,
    cpu_nodes: CpuNodes = None,
) -> None:
    """Run a Python program with its models on the device."""
    from onnxruntime_ep_opencl.cli.run import run_program

    options = {"device": device, "precision": precision, "cpu_nodes": cpu_nodes}
    raise typer.Exit(run_program(program, module, small_models, options))


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.formatwarning = lambda message, *_, **__: f"warning: {one_line(message)}\n"
    try:
        app(prog_name="ort-opencl")
    except Exception as error:
        if os.environ.get("ORT_OPENCL_TRACEBACK"):
            raise
        print(f"error: {one_line(error) or type(error).__name__}", file=sys.stderr)
        sys.exit(2)
