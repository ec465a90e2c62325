"""Image classifiers from transformers, with their processor's steps and their class names."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fewpixels.core.errors import InputError, as_input_error
from fewpixels.core.preprocessing import Preprocessing
from fewpixels.models.checkpoints import Checkpoint
from fewpixels.models.model import Network
from fewpixels.models.weights import load_weights
from fewpixels.models.zoo import from_timm

# Pillow and torchvision resize alike to within a grey level or two.
MOST_LEVELS_OFF = 2.5
# Heights and widths whose margins are odd for most models, so that rounding shows.
_TRIED_SIZES = (301, 411), (415, 299), (300, 407), (333, 500)


def from_hugging_face(name: str, weights: Checkpoint | None) -> Network:
    """`name` is a model on the hub, or a folder from `save_pretrained`. None of its code is run."""
    try:
        import transformers
    except ImportError as error:
        raise InputError(f"{name} needs the extra 'hf': pip install transformers ({error}).") from error

    no_remote_code: dict[str, Any] = {"trust_remote_code": False}
    with as_input_error(f"transformers cannot load {name!r} as an image classifier"):
        if transformers.AutoConfig.from_pretrained(name, **no_remote_code).model_type == "timm_wrapper":
            return from_timm(f"{'local-dir' if Path(name).is_dir() else 'hf-hub'}:{name}", weights)
        network, report = transformers.AutoModelForImageClassification.from_pretrained(
            name, output_loading_info=True, **no_remote_code
        )
    # A classifier does not use the pooler of the backbone that it was made from.
    stray = [key for key in report["unexpected_keys"] if ".pooler." not in key]
    standardisation: dict[str, tuple[float, ...]] = {}
    if weights is not None:
        standardisation = load_weights(network, weights.read(), weights)
    elif missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} is not a trained classifier: it has no weights for {missing[0]!r}.")
    elif stray:
        raise InputError(f"{name} has weights that {type(network).__name__} lacks, such as {min(stray)!r}.")
    with as_input_error(f"{name} has no image processor that can be read, so its preprocessing is not known"):
        processor = transformers.AutoImageProcessor.from_pretrained(name, **no_remote_code)
        steps, mean, std = _preprocessing_of(processor, name, getattr(network.config, "num_channels", 3))
    labels = network.config.id2label
    names = [str(labels[number]) for number in range(len(labels))]
    # Unnamed classes get LABEL_0 and so on; a single output stands for two classes.
    named = len(names) > 1 and names != [f"LABEL_{number}" for number in range(len(names))]
    mean, std = standardisation.get("mean", mean), standardisation.get("std", std)
    return Network(network.float(), steps, names if named else None, mean, std)


def _preprocessing_of(
    processor: Any, name: str, channels: int
) -> tuple[Preprocessing, Sequence[float], Sequence[float]]:
    """Processors read their settings in many ways, so the steps are found by trying this one."""

    def processed(pixels: NDArray[Any]) -> NDArray[Any]:
        image = Image.fromarray(pixels[0] if channels == 1 else pixels.transpose(1, 2, 0))
        return np.asarray(processor(image, return_tensors="pt")["pixel_values"][0], np.float64)

    # Black and white images give its standardisation, and noise its resizing.
    blank = np.zeros((channels, *_TRIED_SIZES[0]), np.uint8)
    black, white = (np.median(processed(blank + level), (1, 2), keepdims=True) for level in (0, 255))
    draws = np.random.default_rng(0)
    noise = [draws.integers(0, 256, (channels, *size), np.uint8) for size in _TRIED_SIZES]
    expected = [255 * (processed(image) - black) / (white - black) for image in noise]

    def gap(steps: Preprocessing) -> float:
        pairs = [(steps.apply(image), theirs) for image, theirs in zip(noise, expected, strict=True)]
        return max(
            np.abs(ours - theirs).max() if ours.shape == theirs.shape else 255 for ours, theirs in pairs
        )

    best = min(_candidates(processor, expected[0].shape), key=gap)
    if gap(best) > MOST_LEVELS_OFF:
        raise InputError(
            f"{name}'s {type(processor).__name__} prepares images in a way that fewpixels lacks. Load the "
            "model in a function of your own, and give --size, --fit, --mean and --std."
        )
    std = 1 / (white - black).ravel()
    return best, (-black.ravel() * std).round(6).tolist(), std.round(8).tolist()


def _candidates(processor: Any, shape: tuple[int, ...]) -> Iterator[Preprocessing]:
    channels, height, width = shape
    settings = json.loads(processor.to_json_string())
    plain = Preprocessing(
        (height, width),
        channels=channels,
        interpolation=Image.Resampling(settings.get("resample", Image.Resampling.BILINEAR)).name.lower(),
        bgr=bool(settings.get("do_flip_channel_order")),
        floor_offset=True,
    )
    sizes = settings.get("size") or {}
    fractions = {1.0, 0.875, settings.get("crop_pct") or 1.0}
    fractions |= {height / sizes[key] for key in ("shortest_edge", "height") if sizes.get(key)}
    if not settings.get("do_resize"):
        yield replace(plain, fit="crop") if settings.get("do_center_crop") else replace(plain, size=None)
        return
    for fraction, by_torchvision in product(sorted(fractions), (False, True)):
        steps = replace(plain, crop_fraction=fraction, by_torchvision=by_torchvision)
        yield replace(steps, fit="resize" if fraction == 1 else "squash")
        yield replace(steps, fit="resize-crop")
