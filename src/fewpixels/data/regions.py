"""Where changes may fall: a fixed mask, a mask or boxes for each image, or a segmentation."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from fewpixels.core.batch import as_region
from fewpixels.core.errors import InputError, as_input_error
from fewpixels.core.files import hash_of
from fewpixels.core.preprocessing import Preprocessing
from fewpixels.core.scaling import linear
from fewpixels.data.dataset import ImageData
from fewpixels.data.formats.image_files import SUFFIXES, is_array, read_image
from fewpixels.data.readers.folders import files_under
from fewpixels.data.segmentation import SEGMENTERS, segment
from fewpixels.data.selection import Selection


@dataclass(frozen=True)
class Regions:
    identity: str
    """What a run records: a method's name, or a hash of the masks."""
    masks: Callable[[Tensor, Tensor], Tensor]
    """From places in the data, and the images there, to bool N x 1 x H x W."""


def as_regions(region: Any, images: Selection, model: object = None) -> Regions | None:
    """Accepts None, "otsu", "gabor", "box", a mask file, a folder of masks, or a bool array."""
    if region is None:
        return None
    if isinstance(region, str) and (name := region.lower()) in SEGMENTERS:
        # In decibels the shadow stands out from the clutter more than the target does.
        steps = getattr(model if images.files is None else images.files.origin, "preprocessing", None)
        scale = steps.scale if isinstance(steps, Preprocessing) else None
        return Regions(name, lambda _, clean: segment(linear(clean, scale), name))
    if isinstance(region, str) and region.lower() == "box":
        return _for_each_image("box", _files_of(images, "boxes").box_mask, images)
    if isinstance(region, str | Path):
        path = Path(region).expanduser()
        if not path.exists():
            raise InputError(f"The region is otsu, gabor, box, a mask file or a folder, not {str(region)!r}.")
        if path.is_dir():
            return _for_each_image("masks", _masks_in(path, _files_of(images, "masks"), images.shape), images)
        region = read_region(path)
    fixed = as_region(region, images.available, *images.shape[1:])
    # One mask that all images share is hashed once.
    distinct = fixed[:1] if fixed.stride(0) == 0 else fixed
    return Regions(hash_of([distinct]), lambda places, _: fixed[places])


def read_region(path: Path) -> NDArray[Any]:
    """A black and white image or an .npy. Non-zero may change."""
    if is_array(path):
        with as_input_error(f"{path} cannot be read as a region"):
            mask = np.load(path, allow_pickle=False).astype(float)
    else:
        mask = read_image(path).max(0)
        with suppress(UnidentifiedImageError), Image.open(path) as image:
            if image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
                raise InputError(f"{path} has transparent parts. Draw the region in white on black.")
    if not ((mask == 0) | (mask == mask.max(initial=0))).all():
        raise InputError(f"{path} has shades of grey. A region is black and white; save it as PNG, not JPEG.")
    return np.asarray(mask != 0)


def _files_of(images: Selection, what: str) -> ImageData:
    if images.files is None:
        raise InputError(f"Only data from fp.load_data can be matched with {what}. Pass a bool array.")
    return images.files


def _for_each_image(kind: str, mask_of: Callable[[int], NDArray[Any]], images: Selection) -> Regions:
    def read(index: int) -> Tensor:
        return torch.tensor(mask_of(index))[None]

    # Hashing reads every mask, so a missing one stops the work before it starts.
    identity = f"{kind}:{hash_of(map(read, images.indices.tolist()))}"
    return Regions(identity, lambda places, _: torch.stack([read(index) for index in places.tolist()]))


def _masks_in(folder: Path, data: ImageData, shape: tuple[int, ...]) -> Callable[[int], NDArray[Any]]:
    by_stem = defaultdict(list)
    for file in files_under(folder):
        if file.suffix.lower() in SUFFIXES or is_array(file):
            by_stem[file.stem].append(file)

    images_named = Counter(Path(data.source(index)).stem for index in range(len(data)))

    def mask_of(index: int) -> NDArray[Any]:
        source = Path(data.source(index))
        # An MSTAR chip's stem names its scene, which other chips share.
        name = source.name if data.raw or source.name in by_stem else source.stem
        found = by_stem.get(name, [])
        # A mask under another class's folder belongs to another image of the same name.
        in_its_folder = [file for file in found if _same_folders(source, file.relative_to(folder))]
        found = in_its_folder or [file for file in found if file.parent == folder and images_named[name] < 2]
        if len(found) != 1:
            raise InputError(
                f"{folder} has {len(found) or 'no'} masks for {source}. It needs one, named "
                f"{name}.png, in the same class folder; or at the top, if no other image has that name."
            )
        mask, stored = read_region(found[0]), data.stored_shape(index)[1:]
        if mask.shape not in (stored, shape[1:]):
            raise InputError(
                f"{found[0]} is {mask.shape}, but must be as large as its image, {stored}, or as the "
                f"model's input, {shape[1:]}."
            )
        return data.origin.preprocessing.apply_to_mask(mask) if mask.shape == stored else mask

    return mask_of


def _same_folders(source: Path, mask: Path) -> bool:
    depth = len(mask.parent.parts)
    return depth > 0 and source.parent.parts[-depth:] == mask.parent.parts
