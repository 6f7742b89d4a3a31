"""Converting models so that each carved subgraph is one custom op, and restoring them."""

import filecmp
import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from onnxruntime_ep_opencl.api.capture_graph import capture_graph
from onnxruntime_ep_opencl.api.registration import session_options
from onnxruntime_ep_opencl.api.sample_inputs import Feeds, make_feeds
from onnxruntime_ep_opencl.common.cpu_provider import cpu_options
from onnxruntime_ep_opencl.common.messages import one_line
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.partition.graph import ep_context, model_file
from onnxruntime_ep_opencl.partition.graph.errors import InputError
from onnxruntime_ep_opencl.partition.graph.extract import extract
from onnxruntime_ep_opencl.partition.graph.model_file import ModelFileError
from onnxruntime_ep_opencl.partition.graph.rewrite import SubgraphWriter, inline_subgraphs, make_plain

type Progress = Callable[[int, int, Path], None]


@dataclass(frozen=True)
class Conversion:
    source: Path
    target: Path
    subgraphs: int
    device_nodes: int
    cpu_nodes: int
    rounded_weights: int
    """How many weights are stored as float16 in place of float32."""


@dataclass(frozen=True)
class Restoration:
    subgraphs: int
    rounded_weights: int
    """How many weights had been stored as float16. They are float32 again, but keep their rounded values."""


@contextmanager
def _letting_go_of_files() -> Iterator[None]:
    """Graphs are cycles, which keep their external data mapped. Windows would let nobody delete or replace it."""
    yield
    gc.collect()


@_letting_go_of_files()
def convert(
    source: str | os.PathLike,
    target: str | os.PathLike,
    *,
    force: bool = False,
    warm: bool = False,
    shapes: Sequence[str] = (),
    inputs: str | os.PathLike | None = None,
    progress: Progress | None = None,
    **provider_options: Any,
) -> list[Conversion]:
    """Convert one model, or every `.onnx` file under a folder into the same place under `target`.

    A folder's other files are copied.

    `warm` then runs each once to fill this machine's cache: on the `.npz` file `inputs`, or else on generated
    inputs, sized by `shapes` such as `batch=8`.
    `progress` is told how many models are done, of how many, and which one is next or was last.
    """
    Options.resolve(provider_options)
    source, target = Path(source), Path(target)
    jobs = _folder_jobs(source, target, force) if source.is_dir() else [(source, target)]
    companions = _companions(source, target, [path for path, _ in jobs], force) if source.is_dir() else []
    conversions: list[Conversion] = []
    failures: list[ModelFileError | InputError] = []
    for done, (model_path, target_path) in enumerate(jobs):
        if progress:
            progress(done, len(jobs), model_path)
        try:
            model = model_file.load_model(model_path)
            feeds = _feeds_for(model, model_path, shapes, inputs) if warm else None
            conversions.append(_convert_file(model, model_path, target_path, force, provider_options, source.is_dir()))
            if feeds is not None:
                _warm_cache(target_path, feeds, provider_options)
        except (ModelFileError, InputError) as error:
            if len(jobs) == 1:
                raise
            failures.append(error)
    for path, copy in companions if conversions else ():
        model_file.copy_file(path, copy)
    if progress:
        progress(len(jobs), len(jobs), jobs[-1][0])
    if failures:
        raise ModelFileError(f"{len(conversions)} of {len(jobs)} models were written: {'; '.join(map(str, failures))}")
    return conversions


@_letting_go_of_files()
def restore(source: str | os.PathLike, target: str | os.PathLike, *, force: bool = False) -> Restoration:
    """Write a converted model as a plain one. This needs no device."""
    source, target = Path(source), Path(target)
    model = model_file.load_model(source)
    inputs = model_file.files_of(model, source)
    subgraphs, rounded_weights = inline_subgraphs(model)
    if not subgraphs:
        raise ModelFileError(f"{str(source)!r} is not a converted model: it has no OpenCL subgraph")
    model_file.save_model(model, target, inputs, force, external_data=len(inputs) > 1)
    return Restoration(subgraphs, rounded_weights)


def _feeds_for(model: ir.Model, path: Path, shapes: Sequence[str], inputs: str | os.PathLike | None) -> Feeds:
    try:
        return make_feeds(
            model.graph, [shapes] if isinstance(shapes, str) else shapes, Path(inputs) if inputs else None
        )
    except InputError as error:
        raise InputError(f"{str(path)!r}: {error}") from None


def _folder_jobs(source: Path, target: Path, force: bool) -> list[tuple[Path, Path]]:
    if target.exists() and target.samefile(source):
        raise ModelFileError(f"{str(target)!r} is the input folder; choose another output")
    models = [path for path in _files_under(source, target) if path.suffix.lower() == ".onnx"]
    if not models:
        raise ModelFileError(f"there is no .onnx file under {str(source)!r}")
    jobs = [(path, target / path.relative_to(source)) for path in models]
    for _, target_path in jobs:
        model_file.check_target(target_path, {path for path in models if path.exists()}, force)
    return jobs


def _companions(source: Path, target: Path, models: Sequence[Path], force: bool) -> list[tuple[Path, Path]]:
    """The folder's other files, such as its configuration and tokenizer, and where their copies go."""
    inputs = set(models)
    for path in models:
        with suppress(ModelFileError):  # it is reported when its turn comes
            inputs |= model_file.files_of(model_file.load_model(path), path)
    real_inputs = {path.resolve() for path in inputs}
    written = {model_file.data_path_for(target / path.relative_to(source)) for path in models}
    copies = [
        (path, target / path.relative_to(source))
        for path in _files_under(source, target)
        if path.is_file()
        and path.resolve() not in real_inputs
        and not any(part.startswith(".") for part in path.relative_to(source).parts)
    ]
    originals = {path for path in inputs if path.exists()} | {path for path, _ in copies}
    for path, copy in copies:
        if copy in written:
            raise ModelFileError(f"{str(path)!r} has the name that a converted model's weights may need; rename it")
        if not (copy.is_file() and filecmp.cmp(path, copy, shallow=False)):
            model_file.check_target(copy, originals, force)
    return [(path, copy) for path, copy in copies if not (copy.exists() and copy.samefile(path))]


def _files_under(source: Path, target: Path) -> list[Path]:
    """Without those of a target folder that lies inside."""
    is_inside = target.resolve().is_relative_to(source.resolve())
    found = sorted(path for path in source.rglob("*") if not path.is_dir())
    return [path for path in found if not (is_inside and path.parent.resolve().is_relative_to(target.resolve()))]


def _convert_file(
    model: ir.Model, source: Path, target: Path, force: bool, provider_options: Mapping[str, Any], make_folders: bool
) -> Conversion:
    inputs = model_file.files_of(model, source)
    model_file.check_target(target, inputs, force)
    make_plain(model)
    try:
        view = capture_graph(model, provider_options, optimize=False)
        subgraphs = [_optimized(extract(view.model, group), provider_options) for group in view.groups]
    except ModelFileError as error:
        raise ModelFileError(f"{str(source)!r}: {error}") from error
    writer = SubgraphWriter(model, view.model.graph, Options.resolve(provider_options).precision)
    writer.write(subgraphs)
    model_file.save_model(model, target, inputs, force, external_data=len(inputs) > 1, make_folders=make_folders)
    cpu_nodes = sum(not ep_context.is_context_node(node) for node in model.graph)
    device_nodes = sum(len(group) for group in view.groups)
    return Conversion(source, target, len(subgraphs), device_nodes, cpu_nodes, len(writer.rounded_weights))


def _warm_cache(path: Path, feeds: Feeds, provider_options: Mapping[str, Any]) -> None:
    """A real run, because some kernels are known only once a size has been computed from the data."""
    options = session_options(cpu_options(), **{**provider_options, "on_error": "raise", "background_builds": False})
    try:
        ort.InferenceSession(path, options, enable_fallback=False).run(None, feeds)
    except Exception as error:  # ONNX Runtime's errors share no other base class
        cause = f"running it failed, so the cache is not warm: {one_line(error)}"
        raise ModelFileError(f"{str(path)!r} was written, but {cause}") from error


def _optimized(subgraph: ir.Model, provider_options: Mapping[str, Any]) -> ir.Model:
    """The subgraph after the rewrites that ONNX Runtime makes in an unconverted model, such as folding batch norms."""
    rewritten = capture_graph(subgraph, provider_options, optimize=True)
    if len(rewritten.groups) != 1 or len(rewritten.groups[0]) != len(rewritten.model.graph):
        return subgraph
    outputs = rewritten.model.graph.outputs
    if any(value.producer() is None for value in outputs):  # folded into a constant, which no node can output
        return subgraph
    return extract(rewritten.model, rewritten.groups[0], outputs)
