"""Reading and writing ONNX files, with one clear line for each way in which that can fail."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxruntime_ep_opencl.partition.graph.map_types import hide_maps, restore_maps

_LFS_POINTER = b"version https://git-lfs"
_PROTOBUF_LIMIT = 2**31
_LARGEST_INLINE_WEIGHTS = 1800 * 2**20  # leaves room for the graph under protobuf's limit
_SMALLEST_EXTERNAL_BYTES = 1024


class ModelFileError(ValueError):
    """A model cannot be read or written; the message is one line that names the cause."""


def load_model(path: str | os.PathLike) -> ir.Model:
    """Read a model, topologically sorted. External data is checked, and mapped only when it is used."""
    path = Path(path)
    try:
        model = from_proto(_parse(path))
        model.graph.sort()
    except OSError as error:
        raise ModelFileError(f"cannot read {_quoted(path)}: {error.strerror}") from None
    except ModelFileError:
        raise
    except (ir.serde.SerdeError, ValueError) as error:
        raise ModelFileError(f"{_quoted(path)} is not a valid ONNX model: {_root_cause(error)}") from None
    for tensor in stored_tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            _check_external_data(tensor, path)
    return model


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    return ir.from_proto(hide_maps(proto))


def _parse(path: Path) -> onnx.ModelProto:
    if path.is_dir():
        raise ModelFileError(f"{_quoted(path)} is a folder, not a model")
    if path.stat().st_size >= _PROTOBUF_LIMIT:
        raise ModelFileError(f"{_quoted(path)} is not an ONNX model, which is always under 2 GB")
    data = path.read_bytes()
    if not data:
        raise ModelFileError(f"{_quoted(path)} is empty")
    if data.startswith(_LFS_POINTER):
        raise ModelFileError(f"{_quoted(path)} is a Git LFS pointer, not the model; fetch it with `git lfs pull`")
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError:
        proto = onnx.ModelProto()
    if not (proto.ir_version and proto.graph.output and proto.opset_import):
        raise ModelFileError(f"{_quoted(path)} is not an ONNX model, or it is truncated")
    return proto


def _check_external_data(tensor: ir.ExternalTensor, model_path: Path) -> None:
    """The file may also be a link to beside the model's real file, which is how Hugging Face's cache is laid out."""
    location = os.fspath(tensor.location)
    where = f"the external data {location!r} of {_quoted(model_path)}"
    data_path = Path(os.path.realpath(model_path.parent / location.replace("\0", "")))
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    if "\0" in location or Path(location).is_absolute() or not any(map(data_path.is_relative_to, folders)):
        raise ModelFileError(f"{where} is outside the model's folder")
    if not data_path.is_file():
        raise ModelFileError(f"{where} is missing; copy it beside the model")
    if data_path.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise ModelFileError(f"{where} is truncated")
    tensor.base_dir = data_path.parent
    tensor._location = data_path.name


def stored_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """Initializers and tensor attributes, in every graph and function."""
    nodes = [
        *model.graph.all_nodes(),
        *(node for function in model.functions.values() for node in function.all_nodes()),
    ]
    graphs = [model.graph]
    for node in nodes:
        for attribute in node.attributes.values():
            if attribute.is_ref():
                continue
            if attribute.type == ir.AttributeType.GRAPH:
                graphs.append(attribute.value)
            elif attribute.type == ir.AttributeType.TENSOR:
                yield attribute.value
            elif attribute.type == ir.AttributeType.TENSORS:
                yield from attribute.value
    for graph in graphs:
        yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)


def needs_external_data(model: ir.Model) -> bool:
    tensors = [tensor for tensor in stored_tensors(model) if tensor.dtype != ir.DataType.STRING]
    if any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors):
        return True
    return sum(tensor.nbytes for tensor in tensors) > _LARGEST_INLINE_WEIGHTS


def serialized(model: ir.Model) -> bytes:
    try:
        return restore_maps(ir.to_proto(model)).SerializeToString()
    except ir.serde.SerdeError as error:
        raise ModelFileError(_root_cause(error)) from None


def data_path_for(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def write_model(model: ir.Model, path: Path, external_data: bool | None = None) -> None:
    """Write in place. The weights go to `<name>.data` if they came from external data or are too large for ONNX."""
    if external_data is None:
        external_data = needs_external_data(model)
    if external_data:
        data_name = data_path_for(path).name
        ir.save(model, path, format="protobuf", external_data=data_name, size_threshold_bytes=_SMALLEST_EXTERNAL_BYTES)
        path.write_bytes(restore_maps(onnx.ModelProto.FromString(path.read_bytes())).SerializeToString())
    else:
        path.write_bytes(serialized(model))


def check_target(target: Path, sources: set[Path], force: bool) -> None:
    """Refuse to write over an input, and over anything else unless forced."""
    if target.is_dir():
        raise ModelFileError(f"{_quoted(target)} is a folder; give the name of the file to write")
    if target.exists() and any(target.samefile(source) for source in sources):
        raise ModelFileError(f"{_quoted(target)} is part of the input; choose another output")
    if os.path.lexists(target) and not force:
        raise ModelFileError(f"{_quoted(target)} exists; use --force (force=True in Python) to replace it")
    if target.exists() and not target.is_file():
        raise ModelFileError(f"{_quoted(target)} is not a regular file; choose another output")


def files_of(model: ir.Model, path: Path) -> set[Path]:
    return {path, *(Path(tensor.path) for tensor in stored_tensors(model) if isinstance(tensor, ir.ExternalTensor))}


def save_model(
    model: ir.Model,
    path: Path,
    sources: set[Path],
    force: bool,
    external_data: bool = False,
    make_folders: bool = False,
) -> None:
    external_data = external_data or needs_external_data(model)
    targets = [data_path_for(path), path] if external_data else [path]
    with _reporting_failure_to_write(path):
        for target in targets:
            check_target(target, sources, force)
        if make_folders:
            path.parent.mkdir(parents=True, exist_ok=True)
    with written_atomically(*targets) as draft:
        write_model(model, draft, external_data)


def copy_file(source: Path, target: Path) -> None:
    with _reporting_failure_to_write(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    with written_atomically(target) as draft:
        shutil.copyfile(source, draft)


@contextmanager
def written_atomically(*targets: Path) -> Iterator[Path]:
    """Where to write the last of some neighbouring files. They appear under their names only once all are complete."""
    path = targets[-1]
    with (
        _reporting_failure_to_write(path),
        tempfile.TemporaryDirectory(prefix=".ort-opencl-", dir=path.parent) as folder,
    ):
        yield Path(folder, path.name)
        for target in targets:
            if Path(folder, target.name).exists():
                os.replace(Path(folder, target.name), target)


@contextmanager
def _reporting_failure_to_write(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelFileError(f"cannot write {_quoted(path)}: {error.strerror or error}") from None


def _quoted(path: Path) -> str:
    return repr(str(path))


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).partition("\n")[0][:400]
