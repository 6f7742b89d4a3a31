"""Well-known architectures with seeded random weights, as PyTorch modules and as ONNX files."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

Built = tuple[nn.Module, dict[str, Tensor]]


class Encoder(nn.Module):
    """A transformers model that takes its inputs by position and returns one tensor."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True))).last_hidden_state


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()
        self.down = nn.ModuleList(self._block(a, b) for a, b in zip((3, *widths), widths, strict=False))
        narrower = widths[-2::-1]
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, stride=2) for width in narrower)
        self.up = nn.ModuleList(self._block(2 * width, width) for width in narrower)
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Module:
        layers: list[nn.Module] = []
        for width in (inputs, outputs):
            layers += [nn.Conv2d(width, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
        return nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([skips.pop(), enlarge(x)], dim=1))
        return self.head(x)


def _vision(name: str, batch: int = 1) -> Built:
    import torchvision

    return torchvision.models.get_model(name), {"image": torch.randn(batch, 3, 224, 224)}


def _bert(settings: dict[str, int], batch: int = 1, length: int = 128) -> Built:
    from transformers import BertConfig, BertModel

    config = BertConfig(**settings)  # type: ignore[arg-type]
    inputs = {
        "input_ids": torch.randint(config.vocab_size, (batch, length)),
        "attention_mask": torch.ones(batch, length, dtype=torch.int64),
        "token_type_ids": torch.zeros(batch, length, dtype=torch.int64),
    }
    return Encoder(BertModel(config, add_pooling_layer=False), list(inputs)), inputs


def _vit(batch: int = 1) -> Built:
    from transformers import ViTConfig, ViTModel

    inputs = {"pixel_values": torch.randn(batch, 3, 224, 224)}
    return Encoder(ViTModel(ViTConfig(), add_pooling_layer=False), list(inputs)), inputs


def _whisper_encoder(batch: int = 1) -> Built:
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    inputs = {"input_features": torch.randn(batch, 80, 3000)}
    return Encoder(WhisperEncoder(WhisperConfig()), list(inputs)), inputs


def _unet(batch: int = 1, side: int = 256) -> Built:
    return UNet(), {"image": torch.randn(batch, 3, side, side)}


def _product(size: int = 4096) -> Built:
    return nn.Linear(size, size, bias=False), {"rows": torch.randn(size, size)}


def _vocoder(kernel: int = 3, dilation: int = 1) -> Built:
    convolution = nn.Conv1d(64, 64, kernel, dilation=dilation, padding=dilation * (kernel // 2))
    return convolution, {"signal": torch.randn(1, 64, 104_281)}


_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
_BUILDERS: dict[str, Callable[..., Built]] = {
    "resnet50": partial(_vision, "resnet50"),
    "mobilenet_v2": partial(_vision, "mobilenet_v2"),
    "convnext": partial(_vision, "convnext_tiny"),
    "efficientnet": partial(_vision, "efficientnet_b0"),
    "minilm": partial(_bert, _MINILM),
    "minilm_dynamic": partial(_bert, _MINILM),
    "bert": partial(_bert, {}),
    "vit": _vit,
    "whisper_encoder": _whisper_encoder,
    "unet": _unet,
    "product": _product,
    "vocoder": _vocoder,
}


def _normalise_input(norm: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
    assert norm.running_var is not None
    norm.running_var.fill_(inputs[0].square().mean())


@torch.no_grad()
def _condition(module: nn.Module, inputs: dict[str, Tensor]) -> None:
    """Untrained defaults give zero biases and activations that vanish or explode, which no check could judge."""
    for name, parameter in module.named_parameters():
        if name.endswith("layer_scale"):
            parameter.fill_(0.2)
        if parameter.ndim == 1:
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(_normalise_input) for norm in norms]
    if hooks:
        module(*(tensor[:1] for tensor in inputs.values()))
    for hook in hooks:
        hook.remove()


def build(case: str) -> Built:
    """The module and inputs of a case such as `bert-8x128`: the same ones in every process."""
    name, _, sizes = case.partition("-")
    if name not in _BUILDERS:
        raise SystemExit(f"unknown model {name!r}; the architectures are {', '.join(_BUILDERS)}")
    torch.manual_seed(0)
    module, inputs = _BUILDERS[name](*(int(size) for size in sizes.split("x") if size))
    _condition(module.eval(), inputs)
    return module.requires_grad_(False), inputs


def export(case: str, path: Path) -> dict[str, Tensor]:
    module, inputs = build(case)
    if isinstance(module, Encoder):
        # PyTorch's fused attention exports with IsNaN nodes, which would send the WebGPU provider back to the CPU.
        module.model.set_attn_implementation("eager")  # type: ignore[operator]
    axes = {name: {0: "batch", 1: "length"} for name in [*inputs, "output"]} if "_dynamic" in case else None
    torch.onnx.export(
        module,
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["output"],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )
    return inputs
