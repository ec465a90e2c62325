"""Reading a run folder."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fewpixels.core.files import write_atomically
from fewpixels.core.findings import Trust
from fewpixels.core.units import UNITS, Unit
from fewpixels.data.dataset import ImageData
from fewpixels.data.labels import class_name
from fewpixels.data.loading import load_data
from fewpixels.data.selection import Selection
from fewpixels.runs.analysis.summary import Summary, summarise
from fewpixels.runs.store.folder import SUMMARY, TIMING, RunFolder
from fewpixels.runs.store.shard import Shard


@dataclass(frozen=True, eq=False)
class Example:
    """A judged adversarial example."""

    index: int
    """The image's place in the data."""
    source: str
    attack: str
    label: int
    target: int | None
    predicted: int
    changed: int
    """In the run's unit."""
    clean: Tensor
    adversarial: Tensor


class StoredRun:
    """A run folder, finished or not. It needs neither the model nor the data."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.folder = RunFolder(self.path)
        self.manifest = self.folder.read_manifest()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @cached_property
    def figures(self) -> Summary:
        return summarise(self.manifest, self.shards())

    @property
    def summary(self) -> dict[str, Any]:
        """The same as summary.json."""
        return self.figures.to_dict()

    @property
    def timing(self) -> list[dict[str, Any]]:
        """The same as timing.json. It is kept out of the summary, which repeats exactly."""
        return [
            {"attack": row.attack, **asdict(row.budget), "seconds_per_image": row.seconds}
            for row in self.figures.rows
        ]

    @property
    def trust(self) -> Trust:
        """How far the figures can be trusted: "sound", "doubtful" or "void"."""
        return self.figures.assessment.trust

    @property
    def warnings(self) -> list[str]:
        """Unless the figures are sound, the first says why not, and what would settle them."""
        return self.figures.assessment.warnings

    @property
    def unit(self) -> Unit:
        """What `changed` counts: the largest unit of any budget."""
        return max((budget.unit_type for budget in self.manifest.settings.budgets), key=UNITS.index)

    def write_summary(self) -> None:
        for name, content in ((TIMING, self.timing), (SUMMARY, self.summary)):
            write_atomically(self.path / name, json.dumps(content, indent=1).encode() + b"\n")

    def class_name(self, number: int) -> str:
        return class_name(number, self.manifest.data.class_names)

    def as_stored(self, image: Tensor) -> Tensor:
        """With red first, as files and screens have it."""
        source = self.manifest.data.source
        return image if source is None else image[source.preprocessing.order(len(image))]

    def load_data(self, path: str | Path | None = None) -> ImageData | None:
        """As the run read it, from there or from `path`. None if it is not at hand."""
        source = self.manifest.data.source
        if source is None or (path is None and not (source.path and Path(source.path).exists())):
            return None
        return load_data(
            path or str(source.path), preprocessing=source.preprocessing, classes=source.classes,
            split=source.split, depression=source.depression, channels=source.channels,
        )  # fmt: skip

    def was_made_from(self, data: Any) -> bool:
        settings = self.manifest.settings
        return Selection(data, settings.limit, settings.seed).scan()[0] == self.manifest.data.sha256

    def confusion(self) -> Tensor:
        """How many clean images of each label, by row, are given each class."""
        counts = torch.zeros(2 * (self.manifest.model.classes,), dtype=torch.long)
        for shard in self.shards():
            known = shard.clean_predicted >= 0
            counts.index_put_(
                (shard.labels[known], shard.clean_predicted[known]), torch.tensor(1), accumulate=True
            )
        return counts

    def finished_shards(self) -> list[int]:
        return self.folder.stored_shards(self.manifest)

    def shards(self) -> Iterator[Shard]:
        return (self.folder.read_shard(self.manifest, number) for number in self.finished_shards())

    def examples(self, indices: Sequence[int] | None = None) -> Iterator[Example]:
        """The sparsest example of each fooled image, in the order of the data; or of those at `indices`."""
        attacks = list(self.manifest.settings.attacks)
        wanted = None if indices is None else torch.tensor(indices, dtype=torch.long)
        for shard in self.shards():
            changed = shard.changed(self.unit)
            among = None if wanted is None else torch.isin(shard.indices[shard.example_row], wanted)
            if not len(sparsest := shard.sparsest(changed, among)):
                continue
            clean, adversarial, _ = shard.rebuild(sparsest)
            for place, example in enumerate(sparsest.tolist()):
                row = int(shard.example_row[example])
                yield Example(
                    index=int(shard.indices[row]),
                    source=shard.notes["sources"][row],
                    attack=attacks[int(shard.example_attack[example])],
                    label=int(shard.labels[row]),
                    target=int(shard.targets[row]) if shard.targets[row] >= 0 else None,
                    predicted=int(shard.example_predicted[example]),
                    changed=int(changed[example]),
                    clean=torch.clone(clean[place]),
                    adversarial=torch.clone(adversarial[place]),
                )
