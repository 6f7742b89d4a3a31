"""The decoding benchmark in PyTorch, on CUDA unless BENCHMARK_TORCH_DEVICE names another device.

`Runner` is compiled layer by layer and replayed as a CUDA graph. `Reference` is the same model in eager float32.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from scripts.benchmark.decoder import BLOCK, EPSILON, Decoder
from scripts.benchmark.decoding_measures import Measure, Step
from scripts.benchmark.torch_peers import as_cuda_graph

type Matrix = tuple[Tensor, ...]
type Project = Callable[[Tensor, Matrix], Tensor]
_DEVICE = torch.device(os.environ.get("BENCHMARK_TORCH_DEVICE", "cuda"))
_ON_GPU = _DEVICE.type == "cuda"
_ROWS_AT_ONCE = 16384


def _load(model: Path) -> dict[str, Tensor]:
    """The large weights are overlapping views of the files."""
    weights, files = {}, {}
    for weight in onnx.load(model, load_external_data=False).graph.initializer:
        if not weight.external_data:
            weights[weight.name] = torch.tensor(onnx.numpy_helper.to_array(weight), device=_DEVICE)
            continue
        place = onnx.external_data_helper.ExternalDataInfo(weight)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(weight.data_type)
        if place.location not in files:
            files[place.location] = torch.from_numpy(np.fromfile(model.parent / place.location, dtype)).to(_DEVICE)
        window = files[place.location].narrow(0, place.offset // dtype.itemsize, place.length // dtype.itemsize)
        weights[weight.name] = window.view(*weight.dims)
    return weights


def _stored(weights: dict[str, Tensor], name: str) -> Matrix:
    """With one row for each output."""
    if "experts" in name:
        return tuple(weights[part] for kind in ("dense", "packed", "scales") if (part := f"{name}.{kind}") in weights)
    if f"{name}.dense" in weights:
        return (weights[f"{name}.dense"].mT,)
    return weights[f"{name}.packed"].flatten(-2), weights[f"{name}.scales"]


def _fields(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def _real(values: Tensor, scales: Tensor | None = None) -> Tensor:
    if scales is None:
        return values.float()
    return ((_fields(values).unflatten(-1, (-1, BLOCK)).float() - 8) * scales.float()[..., None]).flatten(-2)


def _exact_product(x: Tensor, matrix: Matrix) -> Tensor:
    pieces = zip(*(part.split(_ROWS_AT_ONCE) for part in matrix), strict=True)
    return torch.cat([x @ _real(*piece).T for piece in pieces], -1)


def _fast_form(values: Tensor, scales: Tensor | None = None) -> Matrix:
    if scales is None:
        return (values.to(torch.bfloat16).contiguous(),)
    if _ON_GPU:  # which wants the first of two fields in the high half
        packed = torch._convert_weight_to_int4pack((values << 4 | values >> 4).contiguous(), 8)
    else:
        packed = torch._convert_weight_to_int4pack_for_cpu(_fields(values).int(), 1)
    return packed, torch.stack([scales.T, torch.zeros_like(scales.T)], -1).to(torch.bfloat16).contiguous()


def _fast_product(x: Tensor, matrix: Matrix) -> Tensor:
    if len(matrix) == 1:
        return functional.linear(x, matrix[0])
    product = torch.ops.aten._weight_int4pack_mm if _ON_GPU else torch.ops.aten._weight_int4pack_mm_for_cpu
    return product(x.contiguous(), matrix[0], BLOCK, matrix[1])


def _normed(x: Tensor, gain: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPSILON) * gain).to(x.dtype)


def _before_attention(
    project: Project,
    stream: Tensor,
    addend: Tensor,
    gain: Tensor,
    matrix: Matrix,
    rotation: tuple[Tensor, Tensor, Tensor],
    keys: Tensor,
    values: Tensor,
) -> tuple[Tensor, Tensor]:
    """Extends the cache, and returns the stream and the queries."""
    (batch, shared, _, channels), (positions, cosines, sines) = keys.shape, rotation
    stream = stream + addend
    heads = project(_normed(stream, gain), matrix).view(batch, positions.shape[0], -1, channels)

    def rotated(x: Tensor) -> Tensor:
        first, second = x.float().chunk(2, -1)
        return torch.cat([first * cosines - second * sines, second * cosines + first * sines], -1).to(x.dtype)

    keys[:, :, positions] = rotated(heads[:, :, -2 * shared : -shared]).transpose(1, 2)
    values[:, :, positions] = heads[:, :, -shared:].transpose(1, 2)
    return stream, rotated(heads[:, :, : -2 * shared])


def _after_attention(
    project: Project, stream: Tensor, attended: Tensor, gain: Tensor, out: Matrix, gate_and_up: Matrix, down: Matrix
) -> tuple[Tensor, Tensor]:
    stream = stream + project(attended, out)
    gate, up = project(_normed(stream, gain), gate_and_up).chunk(2, -1)
    return stream, project(functional.silu(gate) * up, down)


def _after_attention_with_experts(
    chosen: int,
    project: Project,
    stream: Tensor,
    attended: Tensor,
    gain: Tensor,
    out: Matrix,
    router: Matrix,
    gate_and_up: Matrix,
    down: Matrix,
) -> tuple[Tensor, Tensor]:
    stream = stream + project(attended, out)
    x, result = _normed(stream, gain), torch.zeros_like(stream)
    scores, experts = project(x, router).topk(chosen)
    for expert in experts.unique().tolist():
        tokens, choices = torch.where(experts == expert)
        both = project(x[tokens], tuple(part[expert] for part in gate_and_up))
        own = project(functional.silu(both[:, ::2]) * both[:, 1::2], tuple(part[expert] for part in down))
        result[tokens] += scores.softmax(-1)[tokens, choices, None] * own
    return stream, result


def _head(project: Project, stream: Tensor, addend: Tensor, gain: Tensor, matrix: Matrix) -> Tensor:
    return project(_normed(stream + addend, gain), matrix)


class Reference:
    _dtype, _project = torch.float32, staticmethod(_exact_product)

    def __init__(self, peer: str, model: Path, sizes: Decoder) -> None:
        torch.set_grad_enabled(False)
        self._sizes, self._weights = sizes, _load(model)
        self._parts: list[Callable[..., Any]] = [_before_attention, _after_attention, _head]
        self._later_matrices = [["out"], ["gate", "up"], ["down"]]
        if sizes.experts:
            self._parts[1] = partial(_after_attention_with_experts, sizes.chosen)
            self._later_matrices = [["out"], ["router"], ["experts_up"], ["experts_down"]]
        self._embedding = _stored(self._weights, "logits") if sizes.tied else (self._weights["embedding.dense"],)

    def _matrix(self, *names: str) -> Matrix:
        """The named matrices, one below the other."""
        parts = zip(*(_stored(self._weights, name) for name in names), strict=True)
        return tuple(torch.cat(part, -2) if len(names) > 1 else part[0] for part in parts)

    def _embed(self, text: Tensor) -> Tensor:
        return _real(*(part[text] for part in self._embedding))

    def _forward(self, measure: Measure, text: Tensor) -> Callable[[], Tensor]:
        """The cache holds just the positions in use."""
        sizes, weights, matrix = self._sizes, self._weights, self._matrix
        caches = [torch.from_numpy(x).to(_DEVICE).to(self._dtype) for x in measure.caches(sizes, measure.length)]
        positions = torch.arange(measure.context, measure.length, device=_DEVICE)
        rotation = positions, *(weights[name][positions, None].float() for name in ("cos", "sin"))
        zeros = torch.zeros(text.numel(), sizes.width, dtype=self._dtype, device=_DEVICE)
        before, after, head = (partial(part, self._project) for part in self._parts)

        def forward() -> Tensor:
            stream, addend = self._embed(text.flatten()), zeros
            for layer, cache in enumerate(zip(caches[::2], caches[1::2], strict=True)):
                gains = weights[f"{layer}.qkv.gain"], weights[f"{layer}.up.gain"]
                stream, queries = before(stream, addend, gains[0], matrix(f"{layer}.qkv"), rotation, *cache)
                attended = functional.scaled_dot_product_attention(
                    queries.transpose(1, 2), *cache, is_causal=measure.tokens > 1, enable_gqa=True
                )
                attended = attended.transpose(1, 2).reshape(stream.shape)
                rest = (matrix(*(f"{layer}.{name}" for name in names)) for names in self._later_matrices)
                stream, addend = after(stream, attended, gains[1], *rest)
            last = (x.view(measure.batch, measure.tokens, -1)[:, -1] for x in (stream, addend))
            return head(*last, weights["logits.gain"], matrix("logits"))

        return forward

    def steps(self, measure: Measure) -> dict[str, Step]:
        forward = self._forward(measure, torch.from_numpy(measure.text(self._sizes)).to(_DEVICE))
        return {"default": lambda: forward().cpu().numpy()}

    def facts(self, step: Step, with_kernels: bool) -> dict[str, Any]:
        return {}


class Runner(Reference):
    _dtype, _project = torch.bfloat16, staticmethod(_fast_product)

    def __init__(self, peer: str, model: Path, sizes: Decoder) -> None:
        if sizes.experts:
            raise NotImplementedError("a mixture of experts is compared with the dense model of its active size")
        super().__init__(peer, model, sizes)
        torch._dynamo.config.recompile_limit = 64
        self._parts = [torch.compile(part, dynamic=False, fullgraph=True) for part in self._parts]
        self._matrices: dict[tuple[str, ...], Matrix] = {}
        self._table = _real(*self._embedding).to(self._dtype).contiguous()
        torch.cuda.empty_cache()

    def _matrix(self, *names: str) -> Matrix:
        if names not in self._matrices:
            self._matrices[names] = _fast_form(*super()._matrix(*names))
        return self._matrices[names]

    def _embed(self, text: Tensor) -> Tensor:
        return functional.embedding(text, self._table)

    def steps(self, measure: Measure) -> dict[str, Step]:
        """One for each of the attention kernels."""
        text = torch.from_numpy(measure.text(self._sizes))
        staged, on_device = torch.empty_like(text, pin_memory=_ON_GPU), text.to(_DEVICE)
        logits = torch.empty(measure.batch, self._sizes.vocabulary, dtype=torch.float16, pin_memory=_ON_GPU)
        forward = self._forward(measure, on_device)
        forward()

        def step(launch: Callable[[], Tensor], _held: object = forward) -> np.ndarray:
            on_device.copy_(staged.copy_(text), non_blocking=True)
            return logits.copy_(launch()).numpy()

        if not _ON_GPU:
            return {"default": partial(step, forward)}
        steps = {}
        for name, backend in {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}.items():
            try:
                with sdpa_kernel(backend):
                    steps[name] = partial(step, as_cuda_graph(lambda: forward().half()))
            except RuntimeError as error:
                print(f"PyTorch's {name} attention refuses {measure}: {str(error)[:200]}")
        return steps
