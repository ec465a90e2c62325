"""`fp.localise`: where a run's changes fall, against the boxes in its data."""

from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fewpixels.core.budget import Budget
from fewpixels.core.errors import InputError
from fewpixels.data.dataset import ImageData
from fewpixels.metrics.rates import Mean
from fewpixels.runs.run import StoredRun
from fewpixels.runs.store.shard import EXAMPLES_AT_ONCE


@dataclass(frozen=True)
class Localisation:
    """How well the changes of one attack, at one budget, coincide with the boxes.

    Each figure is a mean over the fooled images that have a box in the model's input, each by its sparsest
    example. It is None if there is no such image.
    """

    attack: str
    """The attack's name."""
    budget: Budget
    """The budget that the examples are within."""
    score: Mean
    """The changed pixels in a box, over the pixels that are changed or in a box. It has the mean as `value`,
    its 95% `interval`, and the number of images as `total`."""
    highest: float | None
    """The highest score that k allows, since a few pixels cannot fill a box."""
    inside: float | None
    """The share of the changed pixels that lie in a box."""
    by_chance: float | None
    """The share of the image that the boxes cover, which is what `inside` would be for random changes."""

    def to_dict(self) -> dict[str, Any]:
        """The form that `fewpixels localise --json` prints."""
        score = {"score": self.score.value, "score_interval": self.score.interval, "images": self.score.total}
        shares = {"highest": self.highest, "inside": self.inside, "by_chance": self.by_chance}
        return {"attack": self.attack, **asdict(self.budget), **score, **shares}


def localise(run: StoredRun | str | Path, data: ImageData | None = None) -> list[Localisation]:
    """Score how well a run's changes coincide with the boxes in its data, by the SAIF paper's equation 7.

    Args:
        run: A run, or its folder.
        data: The run's images with their boxes, from `fp.load_data` on a CSV. By default they are loaded
            from where the run read them.

    Returns:
        One entry for each attack and budget.
    """
    run = run if isinstance(run, StoredRun) else StoredRun(run)
    data = run.load_data() if data is None else data
    if not isinstance(data, ImageData):
        raise InputError(
            "The run's data is not at hand. Give it, from a CSV with the columns x0, y0, x1, y1."
        )
    if not data.has_boxes:
        raise InputError("The data has no boxes. They come from a CSV with the columns x0, y0, x1, y1.")
    if not run.was_made_from(data):
        raise InputError(f"These images or labels are not the ones that {run.path} was made from.")

    settings = run.manifest.settings
    no_box = torch.zeros(run.manifest.data.shape[1:], dtype=torch.bool)
    figures = {cell: [torch.zeros(0, 4)] for cell in product(settings.attacks, settings.budgets)}
    for shard in run.shards():
        indices = shard.indices.tolist()
        boxes = torch.stack([torch.tensor(data.box_mask(i)) if data.has_box(i) else no_box for i in indices])
        has_box = boxes.any((1, 2))[shard.example_row]
        for attack_index, attack in enumerate(settings.attacks):
            for budget_index, budget in enumerate(settings.budgets):
                pixels = budget.k and budget.k * budget.unit_type.area
                among = has_box & shard.counted_for([attack_index], budget_index)
                sparsest = shard.sparsest(shard.changed(budget.unit_type), among)
                for examples in sparsest.split(EXAMPLES_AT_ONCE):
                    clean, adversarial, _ = shard.rebuild(examples)
                    changed, their_boxes = (clean != adversarial).any(1), boxes[shard.example_row[examples]]
                    figures[attack, budget].append(_figures(changed, their_boxes, pixels))

    results = []
    for (attack, budget), rows in figures.items():
        score, highest, inside, by_chance = map(Mean.of, torch.cat(rows).T.tolist())
        results.append(Localisation(attack, budget, score, highest.value, inside.value, by_chance.value))
    return results


def localisation(changed: Tensor, boxes: Tensor) -> Tensor:
    """Per image, from bool N x H x W masks: changed pixels in the box, over all that are in either."""
    return (changed & boxes).sum((1, 2)).double() / (changed | boxes).sum((1, 2))


def highest_localisation(boxes: Tensor, k: int | None) -> Tensor:
    """The score if k different pixels change, all in the box."""
    sizes = boxes.sum((1, 2)).double()
    return sizes.clamp(max=k or boxes.shape[1:].numel()) / sizes


def _figures(changed: Tensor, boxes: Tensor, k: int | None) -> Tensor:
    """From bool N x H x W masks, the four figures of `Localisation` for each example."""
    inside = (changed & boxes).sum((1, 2)) / changed.sum((1, 2))
    by_chance = boxes.float().mean((1, 2))
    return torch.stack([localisation(changed, boxes), highest_localisation(boxes, k), inside, by_chance], 1)
