"""Whether a model that did not say how to feed it does much better when fed in another usual way."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch
from scipy.stats import binomtest
from torch import Tensor

from fewpixels.classifier.prepared import PreparedModel
from fewpixels.core.errors import InputError
from fewpixels.core.preprocessing import fit_fields
from fewpixels.data.selection import Selection

_STANDARDISATIONS = {
    "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "--mean 0.5 --std 0.5": ((0.5,), (0.5,)),
    "--mean 0.1307 --std 0.3081": ((0.1307,), (0.3081,)),
    "--std 1/255": ((0.0,), (1 / 255,)),
}
_FITS = ("crop", "resize-crop:0.875")
# The gain must be this share of the images, and this unlikely by chance.
LEAST_GAIN, MOST_CHANCE = 0.2, 0.02


def better_options(
    prepared: PreparedModel, images: Selection, indices: Tensor, right: Tensor
) -> tuple[str, int] | None:
    """The options, and how many of these images they get right. `right` is for the run's own settings."""
    model, files = prepared.health.classifier.model, images.files
    # Only a loaded model has this, and a name or a trained file has set it.
    standardises = getattr(model, "standardises", None)
    if standardises is None or right.float().mean() > 1 - LEAST_GAIN:
        return None
    options, best, feed = [], right, _standardising((0.0,), (1.0,))
    for words, (mean, std) in _STANDARDISATIONS.items():
        if not standardises and len(mean) in (1, images.shape[0]):
            trial = _right(prepared, images, indices, other := _standardising(mean, std))
            if trial.sum() > best.sum():
                options, best, feed = [words], trial, other
    if files and files.arguments and files.arguments.options["fit"] is None:
        steps, before = files.origin.preprocessing, list(options)
        for fit in (
            _FITS if steps.size and steps.fit == "resize" and not getattr(model, "record", None) else ()
        ):
            # An image may be too small to crop.
            with suppress(InputError):
                refitted = Selection(files.with_preprocessing(replace(steps, **fit_fields(fit))), None, 0)
                if (trial := _right(prepared, refitted, indices, feed)).sum() > best.sum():
                    options, best = [*before, f"--fit {fit}"], trial
    gained, lost = int((best & ~right).sum()), int((right & ~best).sum())
    if (
        gained - lost < LEAST_GAIN * len(right)
        or binomtest(gained, gained + lost, alternative="greater").pvalue > MOST_CHANCE
    ):
        return None
    return " ".join(options), int(best.sum())


def _standardising(mean: tuple[float, ...], std: tuple[float, ...]) -> Callable[[Tensor], Tensor]:
    return lambda x: (x - x.new_tensor(mean).view(-1, 1, 1)) / x.new_tensor(std).view(-1, 1, 1)


def _right(
    prepared: PreparedModel, images: Selection, indices: Tensor, feed: Callable[[Tensor], Tensor]
) -> Tensor:
    parts = []
    for part in indices.split(prepared.health.classifier.chunks.size):
        clean, labels = images.read(part.tolist())
        try:
            parts.append(prepared.judge.predict(feed(clean.to(prepared.device))).cpu() == labels)
        except Exception:  # A model may refuse values outside [0, 1] in any way.
            return torch.zeros(len(indices), dtype=torch.bool)
    return torch.cat(parts)
