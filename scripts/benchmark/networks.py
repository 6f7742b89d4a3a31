"""Architectures that neither torchvision nor transformers has, written from their papers' descriptions."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional


def _twice(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2.0)


def _same(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1)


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
            skips.append(block(functional.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([skips.pop(), enlarge(x)], dim=1))
        return self.head(x)


def _unit(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class _CrossStage(nn.Module):
    """Half of the channels pass through bottlenecks, and every intermediate result is concatenated."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, adds: bool = False) -> None:
        super().__init__()
        half, self.adds = outputs // 2, adds
        self.first, self.last = _unit(inputs, outputs), _unit((2 + depth) * half, outputs)
        self.steps = nn.ModuleList(nn.Sequential(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, dim=1))
        for step in self.steps:
            parts.append(parts[-1] + step(parts[-1]) if self.adds else step(parts[-1]))
        return self.last(torch.cat(parts, dim=1))


class Detector(nn.Module):
    """In the style of the smallest YOLO models: for each cell of three scales, four distances and 80 scores."""

    _BINS, _CLASSES = 16, 80

    def __init__(self) -> None:
        super().__init__()
        self.stem = _unit(3, 16, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_unit(width // 2, width, 3, 2), _CrossStage(width, width, depth, adds=True))
            for width, depth in ((32, 1), (64, 2), (128, 2), (256, 1))
        )
        self.squeeze, self.pooled = _unit(256, 128), _unit(512, 256)
        self.up = nn.ModuleList([_CrossStage(384, 128), _CrossStage(192, 64)])
        self.shrink = nn.ModuleList(_unit(width, width, 3, 2) for width in (64, 128))
        self.down = nn.ModuleList([_CrossStage(192, 128), _CrossStage(384, 256)])
        self.boxes, self.scores = (
            nn.ModuleList(
                nn.Sequential(_unit(width, n, 3), _unit(n, n, 3), nn.Conv2d(n, n, 1)) for width in (64, 128, 256)
            )
            for n in (4 * self._BINS, self._CLASSES)
        )

    def forward(self, x: Tensor) -> Tensor:
        *_, large, middle, small = itertools.accumulate(self.stages, lambda x, stage: stage(x), initial=self.stem(x))
        pools = [self.squeeze(small)]
        for _ in range(3):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        small = self.pooled(torch.cat(pools, dim=1))
        middle = self.up[0](torch.cat([_twice(small), middle], dim=1))
        scales = [self.up[1](torch.cat([_twice(middle), large], dim=1))]
        for shrink, block, skip in zip(self.shrink, self.down, (middle, small), strict=True):
            scales.append(block(torch.cat([shrink(scales[-1]), skip], dim=1)))
        boxes, scores = (
            torch.cat([head(scale).flatten(2) for head, scale in zip(heads, scales, strict=True)], dim=2)
            for heads in (self.boxes, self.scores)
        )
        shares = boxes.view(len(x), 4, self._BINS, -1).softmax(2)
        distances = (shares * torch.arange(self._BINS, dtype=x.dtype, device=x.device)[:, None]).sum(2)
        return torch.cat([distances, scores.sigmoid()], dim=1)


class _DenseBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_same(64 + 32 * number, 32) for number in range(4))
        self.last = _same(192, 64)

    def forward(self, x: Tensor) -> Tensor:
        parts = [x]
        for layer in self.layers:
            parts.append(functional.leaky_relu(layer(torch.cat(parts, dim=1)), 0.2))
        return x + 0.2 * self.last(torch.cat(parts, dim=1))


class Upscaler(nn.Module):
    """ESRGAN's dense blocks, and two doublings."""

    def __init__(self, blocks: int = 6) -> None:
        super().__init__()
        self.first, self.last = _same(3, 64), _same(64, 3)
        self.body = nn.Sequential(*(_DenseBlock() for _ in range(blocks)), _same(64, 64))
        self.up = nn.ModuleList(_same(64, 64) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        x = x + self.body(x)
        for layer in self.up:
            x = functional.leaky_relu(layer(_twice(x)), 0.2)
        return self.last(x)


def _normed(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), _same(inputs, outputs))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(_normed(inputs, outputs), _normed(outputs, outputs))
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.skip(x) + self.body(x)


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int, context: int = 0) -> None:
        super().__init__()
        self.heads, self.norm, self.out = heads, nn.LayerNorm(width), nn.Linear(width, width)
        self.projections = nn.ModuleList(nn.Linear(n, width) for n in (width, context or width, context or width))

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        normed = self.norm(x)
        sources = normed, *2 * [normed if context is None else context]
        query, key, value = (
            project(source).view(*source.shape[:2], self.heads, -1).transpose(1, 2)
            for project, source in zip(self.projections, sources, strict=True)
        )
        return x + self.out(functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class LatentDecoder(nn.Module):
    """The decoder of a latent diffusion model's autoencoder, which enlarges eight times."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.attention = nn.Sequential(_same(4, 512), _Residual(512, 512)), _Attention(512, 1)
        layers: list[nn.Module] = [_Residual(512, 512)]
        for inputs, width in itertools.pairwise((512, 512, 512, 256, 128)):
            layers += [_Residual(inputs, width), _Residual(width, width), _Residual(width, width)]
            layers += [nn.Upsample(scale_factor=2.0), _same(width, width)] if width > 128 else [_normed(width, 3)]
        self.rest = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        return self.rest(self.attention(x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape))


class _DenoisingStage(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.residual, self.norm = _Residual(inputs, width), nn.GroupNorm(32, width)
        self.own, self.cross = _Attention(width, 8), _Attention(width, 8, 768)
        self.expand = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 8 * width))
        self.contract = nn.Linear(4 * width, width)

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        x = self.residual(x)
        tokens = self.cross(self.own(self.norm(x).flatten(2).transpose(1, 2)), text)
        values, gates = self.expand(tokens).chunk(2, dim=2)
        tokens = tokens + self.contract(values * functional.gelu(gates))
        return x + tokens.transpose(1, 2).reshape(x.shape)


class Denoiser(nn.Module):
    """A latent diffusion model's U-Net with one stage at each width, guided by text."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = _same(4, 320), _normed(320, 4)
        self.down = nn.ModuleList(_DenoisingStage(*pair) for pair in ((320, 320), (320, 640)))
        self.shrink = nn.ModuleList(_same(width, width, 2) for width in (320, 640))
        self.middle = _DenoisingStage(640, 1280)
        self.up = nn.ModuleList(_DenoisingStage(3 * width, width) for width in (640, 320))

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        x, skips = self.first(x), []
        for stage, shrink in zip(self.down, self.shrink, strict=True):
            skips.append(stage(x, text))
            x = shrink(skips[-1])
        x = self.middle(x, text)
        for stage in self.up:
            x = stage(torch.cat([_twice(x), skips.pop()], dim=1), text)
        return self.last(x)
