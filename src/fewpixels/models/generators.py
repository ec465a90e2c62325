"""Networks that map an image to where it should change, and by how much."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fewpixels.core.budget import Budget
from fewpixels.core.errors import InputError
from fewpixels.models.architectures import conv_block

# Training starts with large changes that all pass the threshold: only a change that is made gives a
# gradient that can be trusted.
FIRST_AMPLITUDE, FIRST_SCORE = 0.7, 2.0
# Adam moves every weight at one speed, and one that is added straight to a map has much further to go.
PATTERN_GAIN, LEVEL_GAIN, OFFSET_GAIN = 30.0, 10.0, 3.0
MAX_PATTERNS, MAX_PATTERN_VALUES = 32, 2**23


class Maps(NamedTuple):
    amplitude: Tensor
    """N x C x H x W, as a share of eps. It is clamped to the budget later."""
    scores: Tensor
    """N x 1 x H x W, or N x C x H x W if values are counted. The paper's rho is their sigmoid."""
    class_logits: Tensor | None = None
    """The generator's own prediction of the image's class, if it makes one."""


class Generator(nn.Module):
    """`labels` are given in training alone. The names of the layers are keys in model files, so they stay."""

    def __init__(self, shape: tuple[int, ...], classes: int, budget: Budget) -> None:
        super().__init__()
        self.channels = shape[0]
        self.score_channels = budget.unit_type.planes(shape[0])
        self.level = nn.Parameter(torch.zeros(1))
        """A bias on all scores, which decides how many pass the threshold."""

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Maps:
        maps = self._maps(images, labels)
        return maps._replace(scores=maps.scores + FIRST_SCORE + LEVEL_GAIN * self.level)

    def _maps(self, images: Tensor, labels: Tensor | None) -> Maps:
        raise NotImplementedError

    def reset_heads(self) -> None:
        """Go back to large changes that pass the threshold, and keep the features."""
        nn.init.zeros_(self.level)


class Paper(Generator):
    """Table 1 of the FSAA paper. Kernels and normalisation, which it leaves out, follow He et al.'s TSAA."""

    def __init__(self, shape: tuple[int, ...], classes: int, budget: Budget) -> None:
        super().__init__(shape, classes, budget)
        self.encoder = nn.Sequential(
            conv_block(self.channels, 64, 7),
            conv_block(64, 128, stride=2),
            conv_block(128, 256, stride=2),
            *(_Residual(256) for _ in range(6)),
        )
        # The paper's decoders D1 and D2.
        self.amplitude, self.position = (
            nn.Sequential(_upsampling(256, 128), _upsampling(128, 64), nn.Conv2d(64, outputs, 7, padding=3))
            for outputs in (self.channels, self.score_channels)
        )
        self.reset_heads()

    def _maps(self, images: Tensor, labels: Tensor | None) -> Maps:
        height, width = images.shape[2:]
        features = self.encoder(_channels_last(images))
        return Maps(*(decoder(features)[..., :height, :width] for decoder in (self.amplitude, self.position)))

    def reset_heads(self) -> None:
        super().reset_heads()
        _reset_head(self.amplitude[-1], FIRST_AMPLITUDE)
        _reset_head(self.position[-1], 0)


class Compact(Generator):
    """A small U-Net that also predicts the class, and adds a learnt pattern of positions for that class."""

    WIDTHS = (32, 64, 96)
    CONTEXT = 128

    def __init__(self, shape: tuple[int, ...], classes: int, budget: Budget) -> None:
        super().__init__(shape, classes, budget)
        self.cell = 4 if min(shape[1:]) >= 64 else 2
        fine, middle, coarse = self.WIDTHS
        self.down = nn.ModuleList(
            [
                conv_block(self.channels * self.cell**2, fine),
                nn.Sequential(conv_block(fine, middle, stride=2), conv_block(middle, middle)),
                nn.Sequential(conv_block(middle, coarse, stride=2), conv_block(coarse, coarse)),
            ]
        )
        self.summary = conv_block(coarse, self.CONTEXT, stride=2)
        self.guess = nn.Linear(self.CONTEXT, classes)
        # A gain and a shift for each channel of the decoder (FiLM).
        self.modulation = nn.Sequential(
            nn.Linear(self.CONTEXT + classes, self.CONTEXT),
            nn.ReLU(),
            nn.Linear(self.CONTEXT, 2 * sum(self.WIDTHS)),
        )
        # Position embeddings.
        self.places = nn.ParameterList(
            0.3 * torch.randn(1, width, *(math.ceil(side / (self.cell * 2**level)) for side in shape[1:]))
            for level, width in enumerate(self.WIDTHS)
        )
        self.up = nn.ModuleList(
            [conv_block(fine, fine), conv_block(middle, fine), conv_block(coarse, middle)]
        )
        self.amplitude = nn.Conv2d(fine, self.channels * self.cell**2, 1)
        self.position = nn.Conv2d(fine, self.score_channels * self.cell**2, 3, padding=1)
        size = self.score_channels, *shape[1:]
        count = max(1, min(classes, MAX_PATTERNS, MAX_PATTERN_VALUES // torch.Size(size).numel()))
        self.common, self.by_class = _Patterns(1, size), _Patterns(count, size)
        self.offsets = nn.Parameter(torch.zeros(count, self.channels, 1, 1))
        self.reset_heads()

    def _maps(self, images: Tensor, labels: Tensor | None) -> Maps:
        height, width = images.shape[2:]
        # The root lifts the dark clutter and shadow of a radar chip.
        padded = F.pad(images.sqrt(), (0, -width % self.cell, 0, -height % self.cell))
        levels = [_channels_last(F.pixel_unshuffle(padded, self.cell))]
        for stage in self.down:
            levels.append(stage(levels[-1]))
        summary = self.summary(levels[-1]).mean((2, 3))
        logits = self.guess(summary)
        modulation = self.modulation(torch.cat([summary, 4 * logits.detach().softmax(1)], 1))[..., None, None]
        controls = modulation.split([2 * channels for channels in self.WIDTHS], 1)
        features = None
        for level in reversed(range(len(self.WIDTHS))):
            skip = levels[level + 1]
            skip = skip + _resized(self.places[level], skip)
            gain, shift = controls[level].chunk(2, 1)
            joined = skip if features is None else skip + _resized(features, skip)
            features = self.up[level](torch.addcmul(shift, joined, 1 + gain))
        amplitude, scores = (
            F.pixel_shuffle(head(features), self.cell)[..., :height, :width]
            for head in (self.amplitude, self.position)
        )
        # Beyond MAX_PATTERNS, classes share a pattern.
        which = (logits.argmax(1) if labels is None else labels) % len(self.offsets)
        patterns = _resized(self.common() + self.by_class(), images).index_select(0, which)
        return Maps(amplitude + OFFSET_GAIN * self.offsets.index_select(0, which), scores + patterns, logits)

    def reset_heads(self) -> None:
        super().reset_heads()
        _reset_head(self.amplitude, FIRST_AMPLITUDE)
        _reset_head(self.position, 0)
        nn.init.zeros_(self.offsets)
        self.common.drop_negative()
        self.by_class.drop_negative()


class Fixed(Generator):
    """One pattern for every image: the control that shows what a generator gains from its input."""

    def __init__(self, shape: tuple[int, ...], classes: int, budget: Budget) -> None:
        super().__init__(shape, classes, budget)
        self.pattern = _Patterns(1, (self.score_channels, *shape[1:]))
        self.offsets = nn.Parameter(torch.zeros(1, *shape))

    def _maps(self, images: Tensor, labels: Tensor | None) -> Maps:
        amplitude = _resized(FIRST_AMPLITUDE + OFFSET_GAIN * self.offsets, images)
        scores = _resized(self.pattern(), images)
        return Maps(amplitude.expand(len(images), -1, -1, -1), scores.expand(len(images), -1, -1, -1))

    def reset_heads(self) -> None:
        super().reset_heads()
        nn.init.zeros_(self.offsets)
        self.pattern.drop_negative()


GENERATORS: dict[str, type[Generator]] = {"compact": Compact, "paper": Paper, "fixed": Fixed}


def build_generator(name: str | None, shape: tuple[int, ...], classes: int, budget: Budget) -> Generator:
    if name not in GENERATORS:
        raise InputError(f"There is no generator named {name!r}. The names are {', '.join(GENERATORS)}.")
    return GENERATORS[name](shape, classes, budget)


class _Patterns(nn.Module):
    """Maps of scores. Through the coarse part, what is learnt at one pixel reaches its neighbours."""

    def __init__(self, count: int, size: tuple[int, ...]) -> None:
        super().__init__()
        self.fine = nn.Parameter(torch.zeros(count, *size))
        self.coarse = nn.Parameter(torch.zeros(count, size[0], *(math.ceil(side / 4) for side in size[1:])))

    def forward(self) -> Tensor:
        return PATTERN_GAIN * (self.fine + F.interpolate(self.coarse, self.fine.shape[2:], mode="bilinear"))

    @torch.no_grad()
    def drop_negative(self) -> None:
        for part in (self.fine, self.coarse):
            part.clamp_(min=0)


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        last = nn.BatchNorm2d(width)
        # Each block starts as the identity, which shortens training.
        nn.init.zeros_(last.weight)
        self.branch = nn.Sequential(
            conv_block(width, width), nn.Conv2d(width, width, 3, padding=1, bias=False), last
        )

    def forward(self, features: Tensor) -> Tensor:
        summed: Tensor = features + self.branch(features)
        return summed


def _upsampling(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.ConvTranspose2d(inputs, outputs, 3, 2, 1, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(True))


@torch.no_grad()
def _reset_head(head: nn.Module, bias: float) -> None:
    assert isinstance(head, nn.Conv2d) and head.bias is not None
    head.reset_parameters()
    head.weight.mul_(0.1)
    head.bias.fill_(bias)


def _resized(maps: Tensor, like: Tensor) -> Tensor:
    return maps if maps.shape[2:] == like.shape[2:] else F.interpolate(maps, like.shape[2:])


def _channels_last(images: Tensor) -> Tensor:
    return images if images.device.type == "mps" else images.contiguous(memory_format=torch.channels_last)
