"""PyTorch, eager and compiled, on CUDA unless BENCHMARK_TORCH_DEVICE names another device."""

import itertools
import os
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch._inductor import config as inductor_config
from torch.nn.utils import fuse_conv_bn_eval

from scripts.benchmark import architectures
from scripts.benchmark.cases import Case, Feeds
from scripts.benchmark.peers import Prepared


def _fold_batch_norms(module: nn.Module) -> None:
    """In these architectures a batch norm is declared right after the convolution that feeds it."""
    for parent in list(module.modules()):
        for (name, layer), (next_name, next_layer) in itertools.pairwise(list(parent.named_children())):
            if isinstance(layer, nn.Conv2d) and isinstance(next_layer, nn.BatchNorm2d):
                setattr(parent, name, fuse_conv_bn_eval(layer, next_layer))
                setattr(parent, next_name, nn.Identity())


def as_cuda_graph(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step()

    def replay(_held: object = step) -> Tensor:  # the graph does not keep its weights alive
        graph.replay()
        return output

    return replay


def prepare(case: Case, mode: str, precision: str = "fp32") -> Prepared:
    """`mode` is eager, graph (eager's kernels as a CUDA graph) or compiled (a CUDA graph too)."""
    device = torch.device(os.environ.get("BENCHMARK_TORCH_DEVICE", "cuda"))
    on_gpu = device.type == "cuda"
    dtype = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16}[precision]
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.benchmark = True
    inductor_config.freezing = True  # as an option of torch.compile it comes too late for tracing
    module, example = architectures.build(case.architecture)
    _fold_batch_norms(module)
    module.to(device, dtype)
    for layer in module.modules():  # a graph cannot capture the upload of a table that is no buffer
        vars(layer).update({name: x.to(device) for name, x in vars(layer).items() if isinstance(x, Tensor)})
    inputs = {name: tensor.to(device) for name, tensor in example.items()}

    def forward(*tensors: Tensor) -> Tensor:
        return module(*(x.to(dtype) if x.is_floating_point() else x for x in tensors)).float().contiguous()

    function = torch.compile(forward) if mode == "compiled" else forward

    def launch() -> Tensor:
        return function(*inputs.values())

    shape = launch().shape
    step = as_cuda_graph(launch) if mode != "eager" and on_gpu else launch
    staged = {name: torch.empty_like(tensor, pin_memory=on_gpu) for name, tensor in example.items()}
    staged_output = torch.empty(shape, pin_memory=on_gpu)

    def pageable(feeds: Feeds) -> np.ndarray:
        for name, tensor in inputs.items():
            tensor.copy_(torch.from_numpy(feeds[name]), non_blocking=True)
        return step().cpu().numpy()

    def pinned(feeds: Feeds) -> np.ndarray:
        for name, tensor in inputs.items():
            tensor.copy_(staged[name].copy_(torch.from_numpy(feeds[name])), non_blocking=True)
        return staged_output.copy_(step()).clone().numpy()  # the caller gets an array of its own, as from every peer

    name = torch.cuda.get_device_name() if on_gpu else device.type
    return Prepared({"pageable": pageable, "pinned": pinned}, name, precision)
