"""Images as data URIs, for a page that needs no other file."""

import base64
import io

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from fewpixels.core.images import to_uint8

LARGEST_SIDE = 256
# Changed pixels are drawn at least this share of the image wide, or a single one would not show.
DOT = 1 / 64


def picture(image: Tensor) -> str:
    """C x H x W in [0, 1]. Other than three channels are shown as their mean."""
    shown = image.permute(1, 2, 0) if len(image) == 3 else image.mean(0)
    pixels = Image.fromarray(to_uint8(shown).numpy())
    pixels.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
    buffer = io.BytesIO()
    pixels.save(buffer, format="png")
    return data_uri(buffer, "image/png")


def data_uri(content: io.BytesIO, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def change_map(clean: Tensor, adversarial: Tensor) -> Tensor:
    """RGB: brighter for a larger change."""
    sizes = (adversarial - clean).abs().amax(0, keepdim=True).float()
    reach = int(DOT * min(sizes.shape[1:]) / 2)
    sizes = torch.where(sizes > 0, 0.3 + 0.7 * sizes / sizes.max(), 0)
    for window, padding in (((2 * reach + 1, 1), (reach, 0)), ((1, 2 * reach + 1), (0, reach))):
        sizes = F.max_pool2d(sizes, window, 1, padding)
    # In amber, since a map that is white all over would vanish on the page.
    return sizes * torch.tensor([1.0, 0.75, 0.1]).view(3, 1, 1)
