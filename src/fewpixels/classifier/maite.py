"""Models that follow MAITE's protocol: a sequence of images in, and a sequence of score vectors out."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


def follows_maite(model: object) -> bool:
    metadata = getattr(model, "metadata", None)
    return isinstance(metadata, Mapping) and "id" in metadata


class FromSequences(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.training = getattr(model, "training", False)

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([torch.as_tensor(scores) for scores in self.model(list(images))])
