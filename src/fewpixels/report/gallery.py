"""Examples made ready to show: enlarged, ringed, and few enough for the page."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath

import torch
from torch import Tensor

from fewpixels.attacks import label
from fewpixels.core.images import LEVELS
from fewpixels.core.units import Unit
from fewpixels.data.labels import class_name
from fewpixels.report.pictures import change_map, picture
from fewpixels.runs.run import Example, StoredRun

# More rings than this would hide the picture.
MOST_RINGS = 100
# In a smaller image each pixel is already several on the screen.
CLOSE_UP_FROM_SIDE = 49
_CLOSE_UP = 7, 15
_BYTES_OF_A_RING = 100


@dataclass(frozen=True)
class Card:
    label: int
    before: str
    after: str
    """The two class names."""
    caption: str
    origin: str
    height: int
    width: int
    rings: list[list[int]]
    """Row and column of each changed pixel."""
    clean: str
    adversarial: str
    changes: str
    close_ups: tuple[str, ...]
    """Before and after, around the largest change."""

    @property
    def size(self) -> int:
        """About its bytes in the page."""
        pictures = self.clean, self.adversarial, self.changes, *self.close_ups
        return sum(map(len, pictures)) + _BYTES_OF_A_RING * len(self.rings) + 2000


def card(example: Example, unit: Unit, classes: list[str] | None) -> Card:
    clean, adversarial = example.clean, example.adversarial
    sizes = (adversarial - clean).abs().amax(0)
    changed, (height, width) = sizes.nonzero(), sizes.shape
    close_ups = _close_ups(example, sizes) if max(height, width) >= CLOSE_UP_FROM_SIDE else ()
    amount = f"{example.changed:,} {unit.noun(example.changed)}"
    largest = f"largest change {float(sizes.max()) * LEVELS:.3g}/{LEVELS}"
    return Card(
        example.label,
        class_name(example.label, classes),
        class_name(example.predicted, classes),
        amount,
        "; ".join(filter(None, (PureWindowsPath(example.source).name, label(example.attack), largest))),
        height,
        width,
        changed.tolist() if len(changed) <= MOST_RINGS else [],
        picture(clean),
        picture(adversarial),
        picture(change_map(clean, adversarial)),
        close_ups,
    )


def _close_ups(example: Example, sizes: Tensor) -> tuple[str, ...]:
    centre = divmod(int(sizes.argmax()), sizes.shape[1])
    top, left = (
        max(0, min(middle - side // 2, whole - side))
        for middle, side, whole in zip(centre, _CLOSE_UP, sizes.shape, strict=True)
    )
    window = slice(None), slice(top, top + _CLOSE_UP[0]), slice(left, left + _CLOSE_UP[1])
    return picture(example.clean[window]), picture(example.adversarial[window])


def cards_of(run: StoredRun, examples: Tensor, most: int, most_bytes: int) -> list[Card]:
    """`examples` is the breakdown's. Classes take turns: each one's sparsest, and then a random sample."""
    chosen = _in_turns(examples)[:most]
    shown = (
        replace(each, clean=run.as_stored(each.clean), adversarial=run.as_stored(each.adversarial))
        for each in run.examples(chosen)
    )
    made = {each.index: card(each, run.unit, run.manifest.data.class_names) for each in shown}
    return _within((made[index] for index in chosen), most_bytes)


def _in_turns(examples: Tensor) -> list[int]:
    shuffled = examples[torch.randperm(len(examples), generator=torch.Generator().manual_seed(0))]
    by_class: dict[int, list[tuple[int, int]]] = {}
    for index, number, changed in shuffled.tolist():
        by_class.setdefault(number, []).append((changed, index))
    turns = []
    for number, found in by_class.items():
        found.insert(0, found.pop(found.index(min(found, key=lambda each: each[0]))))
        turns += [(turn, found[0][0], number, index) for turn, (_, index) in enumerate(found)]
    return [index for *_, index in sorted(turns)]


def _within(cards: Iterable[Card], room: int) -> list[Card]:
    kept = []
    for each in cards:
        if (room := room - each.size) < 0:
            break
        kept.append(each)
    return kept
