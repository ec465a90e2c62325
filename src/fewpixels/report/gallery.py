"""Examples made ready to show: enlarged, ringed, and few enough for the page."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from fewpixels import attacks
from fewpixels.core.images import LEVELS
from fewpixels.core.units import Unit
from fewpixels.data.labels import class_name
from fewpixels.report.conditions import file_name
from fewpixels.report.pictures import change_map, png_uri
from fewpixels.runs.analysis.breakdown import Breakdown
from fewpixels.runs.run import Example, StoredRun

# More rings than this would hide the picture.
MOST_RINGS = 100
# In a smaller image each pixel is already several on the screen.
CLOSE_UP_FROM_SIDE = 49
CLOSE_UP_SHAPE = (7, 15)
_BYTES_OF_A_RING = 100
_BYTES_OF_MARKUP = 2000


@dataclass(frozen=True)
class Card:
    """One example in the gallery. Its pictures are data URIs."""

    label: int
    class_before: str
    class_after: str
    changed: str
    details: str
    height: int
    width: int
    rings: list[list[int]]
    """Row and column of each changed pixel."""
    clean: str
    adversarial: str
    change_map: str
    close_ups: tuple[str, ...]
    """Before and after, around the largest change."""

    @property
    def page_bytes(self) -> int:
        pictures = self.clean, self.adversarial, self.change_map, *self.close_ups
        return sum(map(len, pictures)) + _BYTES_OF_A_RING * len(self.rings) + _BYTES_OF_MARKUP


def make_card(example: Example, unit: Unit, classes: list[str] | None) -> Card:
    sizes = (example.adversarial - example.clean).abs().amax(0)
    changed_pixels = sizes.nonzero()
    largest = f"largest change {float(sizes.max()) * LEVELS:.3g}/{LEVELS}"
    return Card(
        label=example.label,
        class_before=class_name(example.label, classes),
        class_after=class_name(example.predicted, classes),
        changed=f"{example.changed:,} {unit.noun(example.changed)}",
        details="; ".join(filter(None, (file_name(example.source), attacks.label(example.attack), largest))),
        height=sizes.shape[0],
        width=sizes.shape[1],
        rings=changed_pixels.tolist() if len(changed_pixels) <= MOST_RINGS else [],
        clean=png_uri(example.clean),
        adversarial=png_uri(example.adversarial),
        change_map=png_uri(change_map(example.clean, example.adversarial)),
        close_ups=_close_ups(example, sizes) if max(sizes.shape) >= CLOSE_UP_FROM_SIDE else (),
    )


def _close_ups(example: Example, sizes: Tensor) -> tuple[str, str]:
    centre = divmod(int(sizes.argmax()), sizes.shape[1])
    window = [slice(None)]
    for middle, length, image_length in zip(centre, CLOSE_UP_SHAPE, sizes.shape, strict=True):
        start = max(0, min(middle - length // 2, image_length - length))
        window.append(slice(start, start + length))
    return png_uri(example.clean[*window]), png_uri(example.adversarial[*window])


def gallery_of(run: StoredRun, breakdown: Breakdown, most_cards: int, most_bytes: int) -> list[Card]:
    indices = _gallery_order(breakdown.examples)[:most_cards]
    cards = {}
    for example in run.examples(indices):
        clean, adversarial = run.as_stored(example.clean), run.as_stored(example.adversarial)
        in_rgb = replace(example, clean=clean, adversarial=adversarial)
        cards[example.index] = make_card(in_rgb, run.unit, run.manifest.data.class_names)
    totals = accumulate(cards[index].page_bytes for index in indices)
    return [cards[index] for index, total in zip(indices, totals, strict=True) if total <= most_bytes]


def _gallery_order(examples: Tensor) -> list[int]:
    """The images' indices. Classes take turns, each with its sparsest example and then a random sample."""
    shuffled = examples[torch.randperm(len(examples), generator=torch.Generator().manual_seed(0))]
    changed_by_class: dict[int, dict[int, int]] = defaultdict(dict)
    for index, label, count in shuffled.tolist():
        changed_by_class[label][index] = count
    ranks = {}
    for label, changed in changed_by_class.items():
        sparsest = min(changed, key=changed.__getitem__)
        others = [index for index in changed if index != sparsest]
        for turn, index in enumerate([sparsest, *others]):
            ranks[index] = turn, changed[sparsest], label
    return sorted(ranks, key=ranks.__getitem__)
