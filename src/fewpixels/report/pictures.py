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
LEAST_DOT_SHARE = 1 / 64


def rgb_or_grey(image: Tensor) -> Tensor:
    """C x H x W as H x W x 3, or as the mean of its channels if there are not three."""
    return image.permute(1, 2, 0) if len(image) == 3 else image.mean(0)


def png_uri(image: Tensor) -> str:
    pixels = Image.fromarray(to_uint8(rgb_or_grey(image)).numpy())
    pixels.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
    buffer = io.BytesIO()
    pixels.save(buffer, format="png")
    return data_uri(buffer, "image/png")


def data_uri(content: io.BytesIO, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content.getvalue()).decode()}"


def change_map(clean: Tensor, adversarial: Tensor) -> Tensor:
    """RGB: brighter for a larger change."""
    sizes = (adversarial - clean).abs().amax(0, keepdim=True).float()
    sizes = torch.where(sizes > 0, 0.3 + 0.7 * sizes / sizes.max(), 0)
    radius = int(LEAST_DOT_SHARE * min(sizes.shape[1:]) / 2)
    sizes = F.max_pool2d(sizes, (2 * radius + 1, 1), stride=1, padding=(radius, 0))
    sizes = F.max_pool2d(sizes, (1, 2 * radius + 1), stride=1, padding=(0, radius))
    # In amber, since a map that is white all over would vanish on the page.
    return sizes * torch.tensor([1.0, 0.75, 0.1]).view(3, 1, 1)
