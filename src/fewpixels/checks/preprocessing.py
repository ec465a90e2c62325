"""Whether a model that did not say how to feed it does much better when fed in another usual way."""

from contextlib import suppress
from dataclasses import replace

import torch
from scipy.stats import binomtest
from torch import Tensor

from fewpixels.classifier.prepared import PreparedModel
from fewpixels.core.errors import InputError
from fewpixels.core.preprocessing import fit_fields
from fewpixels.data.selection import Selection

MeanAndStd = tuple[tuple[float, ...], tuple[float, ...]]
_AS_IT_IS: MeanAndStd = (0.0,), (1.0,)
# ImageNet's, -1 to 1, MNIST's, and 0 to 255.
_STANDARDISATIONS: dict[str, MeanAndStd] = {
    "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "--mean 0.5 --std 0.5": ((0.5,), (0.5,)),
    "--mean 0.1307 --std 0.3081": ((0.1307,), (0.3081,)),
    "--std 1/255": ((0.0,), (1 / 255,)),
}
_FITS = ("crop", "resize-crop:0.875")
# Other options stop a run only if they get this share more of the images right,
LEAST_GAIN = 0.2
# and a sign test gives luck no more than this chance of doing so.
MOST_CHANCE = 0.02


def better_options(
    prepared: PreparedModel, images: Selection, indices: Tensor, right: Tensor
) -> tuple[str, int] | None:
    """The options, and how many of these images they get right. `right` is for the run's own settings."""
    model = prepared.health.classifier.model
    # Only a loaded model has this, and a name or a trained file has set it.
    standardises = getattr(model, "standardises", None)
    if standardises is None or right.float().mean() > 1 - LEAST_GAIN:
        return None
    best, standardisation_option, fit_option = right, "", ""
    for option, (mean, std) in _STANDARDISATIONS.items():
        if not standardises and len(mean) in (1, images.shape[0]):
            trial = _right(prepared, images, indices, (mean, std))
            if trial.sum() > best.sum():
                best, standardisation_option = trial, option
    standardisation = _STANDARDISATIONS.get(standardisation_option, _AS_IT_IS)

    files = images.files
    if files and files.fit_is_default:
        preprocessing = files.origin.preprocessing
        stretched = preprocessing.size and preprocessing.fit == "resize"
        # A model that fewpixels trained has a record of its own fit.
        if stretched and not getattr(model, "record", None):
            for fit in _FITS:
                # An image may be too small to crop.
                with suppress(InputError):
                    refitted = files.with_preprocessing(replace(preprocessing, **fit_fields(fit)))
                    trial = _right(prepared, Selection(refitted, None, 0), indices, standardisation)
                    if trial.sum() > best.sum():
                        best, fit_option = trial, f"--fit {fit}"
    if not _clearly_better(best, right):
        return None
    return f"{standardisation_option} {fit_option}".strip(), int(best.sum())


def _clearly_better(after: Tensor, before: Tensor) -> bool:
    gained, lost = int((after & ~before).sum()), int((before & ~after).sum())
    if gained - lost < LEAST_GAIN * len(before):
        return False
    return bool(binomtest(gained, gained + lost, alternative="greater").pvalue <= MOST_CHANCE)


def _right(
    prepared: PreparedModel, images: Selection, indices: Tensor, standardisation: MeanAndStd
) -> Tensor:
    """Which of these images the model gets right, if they are standardised so."""
    mean, std = standardisation
    right = []
    for chunk in indices.split(prepared.health.classifier.chunks.size):
        clean, labels = images.read(chunk.tolist())
        clean = clean.to(prepared.device)
        inputs = (clean - clean.new_tensor(mean).view(-1, 1, 1)) / clean.new_tensor(std).view(-1, 1, 1)
        try:
            right.append(prepared.judge.predict(inputs).cpu() == labels)
        except Exception:  # A model may refuse values outside [0, 1] in any way.
            return torch.zeros(len(indices), dtype=torch.bool)
    return torch.cat(right)
