"""Well-known architectures with seeded random weights, as PyTorch modules and as ONNX files."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from scripts.benchmark import networks

type Built = tuple[nn.Module, dict[str, Tensor]]


class FirstOutput(nn.Module):
    """Takes a model's inputs by position, and returns only its first tensor."""

    def __init__(self, model: nn.Module, names: Sequence[str] = ()) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        result = self.model(**dict(zip(self.names, inputs, strict=True))) if self.names else self.model(*inputs)
        return result if isinstance(result, Tensor) else next(iter(result.values()))


def _images(batch: int, side: int, channels: int = 3) -> Tensor:
    return torch.randn(batch, channels, side, side)


def _vision(name: str, batch: int = 1, side: int = 224) -> Built:
    import torchvision

    return torchvision.models.get_model(name), {"image": _images(batch, side)}


def _segmenter(name: str, batch: int = 1, side: int = 512) -> Built:
    import torchvision

    return FirstOutput(torchvision.models.get_model(name, weights_backbone=None)), {"image": _images(batch, side)}


def _video(name: str, batch: int = 1, side: int = 112) -> Built:
    return _vision(name)[0], {"clip": torch.randn(batch, 3, 16, side, side)}


def _transformer(name: str, inputs: dict[str, Tensor], **settings: Any) -> Built:
    """The class `name` of transformers, with its default configuration but for `settings`."""
    import transformers

    kind = getattr(transformers, name)
    options = {"add_pooling_layer": False} if "add_pooling_layer" in inspect.signature(kind).parameters else {}
    return FirstOutput(kind(kind.config_class(**settings), **options), list(inputs)), inputs


def _text(name: str, batch: int = 1, length: int = 128, **settings: Any) -> Built:
    tokens = torch.randint(30_000, (batch, length))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if name == "BertModel":
        inputs["token_type_ids"] = torch.zeros_like(tokens)
    return _transformer(name, inputs, **settings)


def _pixels(name: str, batch: int = 1, side: int = 224, **settings: Any) -> Built:
    return _transformer(name, {"pixel_values": _images(batch, side)}, **settings)


def _videomae(batch: int = 1) -> Built:
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
    return _transformer("VideoMAEModel", {"pixel_values": torch.randn(batch, 16, 3, 224, 224)}, **sizes)


def _wav2vec2(batch: int = 1, seconds: int = 5) -> Built:
    return _transformer("Wav2Vec2Model", {"input_values": torch.randn(batch, 16_000 * seconds)})


def _hifigan(batch: int = 1, frames: int = 200) -> Built:
    return _transformer("SpeechT5HifiGan", {"spectrogram": torch.randn(batch, frames, 80)}, initializer_range=0.03)


def _whisper_encoder(batch: int = 1) -> Built:
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    inputs = {"input_features": torch.randn(batch, 80, 3000)}
    return FirstOutput(WhisperEncoder(WhisperConfig()), list(inputs)), inputs


def _own(network: type[nn.Module], channels: int, batch: int = 1, side: int = 256) -> Built:
    return network(), {"image": _images(batch, side, channels)}


def _denoiser(batch: int = 2, side: int = 64) -> Built:
    return networks.Denoiser(), {"latent": _images(batch, side, 4), "text": torch.randn(batch, 77, 768)}


def _product(size: int = 4096) -> Built:
    return nn.Linear(size, size, bias=False), {"rows": torch.randn(size, size)}


def _vocoder(kernel: int = 3, dilation: int = 1) -> Built:
    convolution = nn.Conv1d(64, 64, kernel, dilation=dilation, padding=dilation * (kernel // 2))
    return convolution, {"signal": torch.randn(1, 64, 104_281)}


_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
_TINY_VIT = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
_DEBERTA = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
_DEBERTA |= {"vocab_size": 32_000, "relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 256}
_BUILDERS: dict[str, Callable[..., Built]] = {
    "resnet50": partial(_vision, "resnet50"),
    "mobilenet_v2": partial(_vision, "mobilenet_v2"),
    "convnext": partial(_vision, "convnext_tiny"),
    "efficientnet": partial(_vision, "efficientnet_b0"),
    "resnext": partial(_vision, "resnext50_32x4d"),
    "densenet": partial(_vision, "densenet121"),
    "regnet": partial(_vision, "regnet_y_1_6gf"),
    "shufflenet": partial(_vision, "shufflenet_v2_x1_0"),
    "swin": partial(_vision, "swin_t"),
    "vit": partial(_pixels, "ViTModel"),
    "dinov2": partial(_pixels, "Dinov2Model"),
    "yolo": partial(_own, networks.Detector, 3),
    "yolos": partial(_pixels, "YolosForObjectDetection", **_TINY_VIT),
    "unet": partial(_own, networks.UNet, 3),
    "deeplab": partial(_segmenter, "deeplabv3_resnet50"),
    "lraspp": partial(_segmenter, "lraspp_mobilenet_v3_large"),
    "segformer": partial(_pixels, "SegformerForSemanticSegmentation", num_labels=150),
    "esrgan": partial(_own, networks.Upscaler, 3),
    "swin2sr": partial(_pixels, "Swin2SRForImageSuperResolution", embed_dim=60, depths=[6] * 4, num_heads=[6] * 4),
    "latent_decoder": partial(_own, networks.LatentDecoder, 4),
    "denoiser": _denoiser,
    "r2plus1d": partial(_video, "r2plus1d_18"),
    "videomae": _videomae,
    "whisper_encoder": _whisper_encoder,
    "wav2vec2": _wav2vec2,
    "hifigan": _hifigan,
    "minilm": partial(_text, "BertModel", **_MINILM),
    "minilm_dynamic": partial(_text, "BertModel", **_MINILM),
    "bert": partial(_text, "BertModel"),
    "deberta": partial(_text, "DebertaV2Model", **_DEBERTA),
    "modernbert": partial(_text, "ModernBertModel"),
    "product": _product,
    "vocoder": _vocoder,
}


def _normalise_input(norm: nn.BatchNorm2d | nn.BatchNorm3d, inputs: tuple[Tensor]) -> None:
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
    norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d)]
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
    if isinstance(module, FirstOutput) and module.names:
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
