"""Inputs for a model: read from an .npz file, or generated to fit `--shape`."""

import math
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_opencl.partition.graph.errors import InputError

type Feeds = dict[str, np.ndarray]
DEFAULT_SIZE = 64
"""For a dynamic dimension other than the first, which gets 1."""
MAX_ELEMENTS = 2**30


def make_feeds(graph: ir.Graph, shape_options: Sequence[str] = (), archive: Path | None = None) -> Feeds:
    """Each of `shape_options` is `image=1x3x224x224` or `batch=8`. Inputs that `archive` lacks are generated."""
    inputs = {value.name or "": value for value in graph.inputs}
    feeds = _read_archive(archive, inputs) if archive else {}
    shapes = resolve_shapes(graph, shape_options, feeds)
    longest = max((shape[-1] for shape in shapes.values() if len(shape) > 1), default=1)
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        if name not in feeds:
            feeds[name] = _generate(inputs[name], shape, longest, random)
    return feeds


def resolve_shapes(graph: ir.Graph, shape_options: Sequence[str], feeds: Feeds) -> dict[str, tuple[int, ...]]:
    """The shape of every input that must be fed. A size given for one input carries over to others of its name."""
    inputs = {value.name or "": value for value in graph.inputs if value.const_value is None or value.name in feeds}
    named = {str(dim) for value in inputs.values() for dim in value.shape or () if not isinstance(dim, int)} - {"None"}
    shapes = {name: array.shape for name, array in feeds.items()}
    sizes: dict[str, int] = {}
    for option in shape_options:
        name, numbers = _parse(option)
        if name in feeds:
            raise InputError(f"--shape {option} names an input that --inputs already gives")
        if name in inputs:
            shapes[name] = numbers
        elif name in named and len(numbers) == 1:
            sizes[name] = numbers[0]
        else:
            known = ", ".join(f"{name}{value.shape or ''}" for name, value in inputs.items())
            raise InputError(f"--shape {option} fits no input or named size; the inputs are {known}")
    for name, shape in shapes.items():
        for dim, size in _matched(inputs[name], shape):
            if str(dim) in named:
                sizes.setdefault(str(dim), size)
    return {name: shapes[name] if name in shapes else _default_shape(value, sizes) for name, value in inputs.items()}


def _parse(option: str) -> tuple[str, tuple[int, ...]]:
    name, _, text = option.rpartition("=")
    if not name or not re.fullmatch(r"\s*\d{1,12}(\s*[xX,]\s*\d{1,12})*\s*", text):
        raise InputError(f"--shape {option} must look like image=1x3x224x224 or batch=8")
    return name.strip(), tuple(int(number) for number in re.findall(r"\d+", text))


def _is_fixed(dim: object) -> bool:
    return isinstance(dim, int) and dim >= 0


def _matched(value: ir.Value, shape: tuple[int, ...]) -> list[tuple[object, int]]:
    if value.shape is None:
        return []
    pairs: list[tuple[object, int]] = list(zip(value.shape, shape, strict=False))
    if len(shape) != len(value.shape) or any(_is_fixed(dim) and dim != size for dim, size in pairs):
        raise InputError(f"the input {value.name!r} has the shape {value.shape}, which {list(shape)} does not fit")
    return pairs


def _default_shape(value: ir.Value, sizes: dict[str, int]) -> tuple[int, ...]:
    if value.shape is None:
        raise InputError(f"the model gives no shape for its input {value.name!r}; give one with --shape")
    shape = []
    for axis, dim in enumerate(value.shape):
        default = DEFAULT_SIZE if axis else 1
        if isinstance(dim, int):
            shape.append(dim if _is_fixed(dim) else default)
        elif dim.value in (None, "?"):
            shape.append(sizes.get("?", default))
        else:
            shape.append(sizes.setdefault(str(dim), default))
    return tuple(shape)


def _generate(value: ir.Value, shape: tuple[int, ...], longest: int, random: np.random.Generator) -> np.ndarray:
    """Values that most models accept: indices stay at 0 or 1, masks are open, and scales are near 1."""
    name = (value.name or "").lower()
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.STRING:
        raise InputError(f"the input {value.name!r} is not a tensor of numbers; give it with --inputs")
    if math.prod(shape) > MAX_ELEMENTS:
        raise InputError(f"the input {value.name!r} would have over {MAX_ELEMENTS:,} elements: {list(shape)}")
    dtype = value.type.dtype.numpy()
    if "mask" in name:
        return np.ones(shape, dtype)
    if value.type.dtype.is_floating_point():
        few = math.prod(shape) <= 4
        values = random.uniform(0.5, 1.5, shape) if few else random.standard_normal(shape, np.float32)
        return np.asarray(values, dtype)
    if "length" in name and len(shape) <= 1:
        return np.full(shape, longest).astype(dtype)
    if dtype == np.uint8:
        return np.asarray(random.integers(0, 256, shape, np.uint8))
    return np.ones(shape, dtype) if math.prod(shape) == 1 else random.integers(0, 2, shape, np.uint8).astype(dtype)


def _read_archive(path: Path, inputs: dict[str, ir.Value]) -> Feeds:
    try:
        with path.open("rb") as file:
            feeds = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror}") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{str(path)!r} is not an .npz file of plain arrays, as numpy.savez writes") from None
    for name, array in feeds.items():
        if name not in inputs or not isinstance(array, np.ndarray):
            raise InputError(f"{str(path)!r} holds {name!r}, but the model's inputs are {', '.join(inputs)}")
        wanted = inputs[name].dtype
        if wanted not in (None, ir.DataType.STRING) and wanted.numpy() != array.dtype:
            raise InputError(f"{name!r} in {str(path)!r} is {array.dtype}, but the model takes {wanted.numpy()}")
    return feeds
