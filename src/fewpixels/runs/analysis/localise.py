"""`fp.localise`: where a run's changes fall, against the boxes in its data."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fewpixels.core.budget import Budget
from fewpixels.core.errors import InputError
from fewpixels.data.dataset import ImageData
from fewpixels.metrics.localisation import highest_localisation, localisation
from fewpixels.metrics.rates import Mean
from fewpixels.runs.run import StoredRun

_EXAMPLES_AT_ONCE = 64


@dataclass(frozen=True)
class Localisation:
    """Means over the fooled images that have a box in the model's input, each by its sparsest example."""

    attack: str
    budget: Budget
    score: Mean
    highest: float | None
    """The score that k allows."""
    inside: float | None
    """The share of the changed pixels that lie in the box."""
    by_chance: float | None
    """The share of the image that the box covers."""

    def to_dict(self) -> dict[str, Any]:
        score = {"score": self.score.value, "score_interval": self.score.interval, "images": self.score.total}
        shares = {"highest": self.highest, "inside": self.inside, "by_chance": self.by_chance}
        return {"attack": self.attack, **asdict(self.budget), **score, **shares}


def localise(run: StoredRun | str | Path, data: ImageData | None = None) -> list[Localisation]:
    """The score of each attack and budget. By default `data` is loaded from where the run read it."""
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

    def box_of(index: int) -> Tensor:
        boxless = torch.zeros(run.manifest.data.shape[1:], dtype=torch.bool)
        return torch.tensor(data.box_mask(index)) if data.has_box(index) else boxless

    settings = run.manifest.settings
    cells = list(product(enumerate(settings.attacks), enumerate(settings.budgets)))
    figures: defaultdict[tuple[str, Budget], list[Tensor]] = defaultdict(lambda: [torch.zeros(0, 4)])
    for shard in run.shards():
        boxes = torch.stack([box_of(index) for index in shard.indices.tolist()])
        boxed = boxes.any((1, 2))[shard.example_row]
        for (which, name), (place, budget) in cells:
            counts = shard.changed(budget.unit_type)
            chosen = shard.sparsest(
                counts, (shard.example_attack == which) & shard.example_fits[:, place] & boxed
            )
            for part in chosen.split(_EXAMPLES_AT_ONCE) if len(chosen) else ():
                clean, examples, _ = shard.rebuild(part)
                figures[name, budget].append(
                    _figures((clean != examples).any(1), boxes[shard.example_row[part]], budget.k)
                )

    def result(name: str, budget: Budget) -> Localisation:
        score, *others = map(Mean.of, torch.cat(figures[name, budget]).T.tolist())
        return Localisation(name, budget, score, *(each.value for each in others))

    return [result(name, budget) for (_, name), (_, budget) in cells]


def _figures(changed: Tensor, boxes: Tensor, k: int | None) -> Tensor:
    inside = (changed & boxes).sum((1, 2)) / changed.sum((1, 2))
    parts = localisation(changed, boxes), highest_localisation(boxes, k), inside, boxes.float().mean((1, 2))
    return torch.stack(parts, 1)
