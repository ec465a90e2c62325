"""Reading a run folder."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fewpixels.core.commands import Command, how_to_settle
from fewpixels.core.errors import InputError
from fewpixels.core.files import write_atomically
from fewpixels.core.findings import Trust
from fewpixels.core.units import Unit
from fewpixels.data.dataset import ImageData
from fewpixels.data.labels import class_name
from fewpixels.data.loading import load_data
from fewpixels.data.selection import Selection
from fewpixels.runs.analysis.summary import Summary, summarise
from fewpixels.runs.extension import made_by_this_release
from fewpixels.runs.paths import from_any_folder
from fewpixels.runs.store.folder import SUMMARY, TIMING, RunFolder
from fewpixels.runs.store.shard import Shard
from fewpixels.voting.radius import Certificate


@dataclass(frozen=True, eq=False)
class Example:
    """An adversarial example that the judge has confirmed."""

    index: int
    """The image's place in the data."""
    source: str
    """The image's name: its file, or `#` and its index for data held in memory."""
    attack: str
    """The name of the attack that found it."""
    label: int
    """The class of the clean image."""
    target: int | None
    """The class that it was to reach. None if the run is untargeted."""
    predicted: int
    """The class that the model gives `adversarial`."""
    changed: int
    """How many pixels differ from `clean`; or values or patches, if every budget of the run counts those."""
    clean: Tensor
    """The image as the model takes it: float C x H x W in [0, 1]."""
    adversarial: Tensor
    """The example, in the same form as `clean`."""
    squares: list[tuple[int, int]] = field(default_factory=list)
    """If the run counts patches: the row and column of each one's top left pixel."""


class StoredRun:
    """A run folder, finished or not. `fp.Run` is this, and can also show itself in a notebook."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        """The run folder."""
        self.folder = RunFolder(self.path)
        self.manifest = self.folder.read_manifest()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def summary(self) -> dict[str, Any]:
        """The figures, as in summary.json. Its `results` has an entry for each attack and budget."""
        return self._figures_for_any_folder.to_dict()

    @property
    def timing(self) -> list[dict[str, Any]]:
        """The seconds per image of each attack and budget, as in timing.json."""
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
        """What the checks noticed. Unless the figures are sound, the first says what would settle them."""
        return self.figures.assessment.warnings

    def examples(self, indices: Sequence[int] | None = None) -> Iterator[Example]:
        """Read the sparsest example of each fooled image, over all attacks and budgets.

        Args:
            indices: Only for the images at these places in the data. By default, for all.

        Yields:
            One example at a time, in the order of the data. Images that an extension added come last.
        """
        places = None if indices is None else torch.tensor(indices, dtype=torch.long)
        for number in self.stored_shards():
            shard = self.folder.read_shard(self.manifest, number)
            attacks = list(self.folder.made_under(self.manifest, number).settings.attacks)
            changed = shard.changed(self.unit)
            among = None if places is None else torch.isin(shard.indices[shard.example_row], places)
            sparsest = shard.sparsest(changed, among)
            clean, adversarial, _ = shard.rebuild(sparsest)
            squares = shard.squares(sparsest)
            for position, example in enumerate(sparsest.tolist()):
                row = int(shard.example_row[example])
                yield Example(
                    index=int(shard.indices[row]),
                    source=shard.notes["sources"][row],
                    attack=attacks[int(shard.example_attack[example])],
                    label=int(shard.labels[row]),
                    target=int(shard.targets[row]) if shard.targets[row] >= 0 else None,
                    predicted=int(shard.example_predicted[example]),
                    changed=int(changed[example]),
                    # Copies, so that an example which is kept does not keep its whole shard in memory.
                    clean=clean[position].clone(),
                    adversarial=adversarial[position].clone(),
                    squares=[(top, left) for top, left in squares[position].nonzero().tolist()],
                )

    def certificate(self) -> Certificate:
        """What was proved for each of the run's images, in the order of the data.

        Raises:
            InputError: If the model had no certificate.
        """
        if self.manifest.model.views is None:
            raise InputError(f"The model of {self.path} has no certificate.")
        columns = [torch.stack([each.indices, each.clean_predicted, each.radius]) for each in self.shards()]
        indices, predicted, radius = torch.cat([torch.zeros(3, 0, dtype=torch.long), *columns], 1)
        return Certificate(predicted[indices.argsort()], radius[indices.argsort()])

    # All that follows is internal, as are `folder` and `manifest`. It serves the report and the commands.

    @cached_property
    def figures(self) -> Summary:
        """Their advice names the run's folder."""
        figures = self._figures_for_any_folder
        if figures.assessment.rerun is None:
            return figures
        advice = how_to_settle(self.manifest.command, figures.assessment.rerun, self.folder_to_extend)
        return replace(figures, assessment=replace(figures.assessment, advice=advice))

    @property
    def command(self) -> Command | None:
        """That which made it, less the options that change no figure. None for a run from Python."""
        verb = "evaluate" if self.manifest.settings.attacks else "certify"
        return Command.recorded(verb, self.manifest.command) if self.manifest.command else None

    @property
    def folder_to_extend(self) -> str:
        """This one, or a new one if this release cannot extend it."""
        folder = from_any_folder(self.path.resolve())
        return folder if made_by_this_release(self.manifest) else f"{folder}-again"

    @cached_property
    def _figures_for_any_folder(self) -> Summary:
        return summarise(self.manifest, self.shards())

    @property
    def unit(self) -> Unit:
        return self.manifest.settings.unit

    def write_summary(self) -> None:
        # The times have a file of their own, so that the summary repeats exactly.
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
            path or str(source.path),
            preprocessing=source.preprocessing,
            classes=source.classes,
            split=source.split,
            depression=source.depression,
            channels=source.channels,
        )

    def was_made_from(self, data: Any) -> bool:
        settings = self.manifest.settings
        sample = Selection(data, settings.limit, settings.seed, nested=self.manifest.data.nested_sample)
        return sample.scan()[0] == self.manifest.data.sha256

    def confusion(self) -> Tensor:
        """How many clean images of each label, by row, are given each class."""
        classes = self.manifest.model.classes
        counts = torch.zeros(classes, classes, dtype=torch.long)
        for shard in self.shards():
            classified = shard.clean_predicted >= 0
            cells = shard.labels[classified], shard.clean_predicted[classified]
            counts.index_put_(cells, torch.tensor(1), accumulate=True)
        return counts

    def stored_shards(self) -> list[int]:
        """Those that an extension has yet to reach are in no figure, but their examples are good."""
        self._check_current()
        return self.folder.stored_shards(self.manifest)

    def finished_shards(self) -> list[int]:
        self._check_current()
        return self.folder.finished_shards(self.manifest)

    def _check_current(self) -> None:
        if self.folder.read_manifest().identity != self.manifest.identity:
            raise InputError(f"{self.path} has changed since it was opened. Open it again with fp.open_run.")

    def shards(self) -> Iterator[Shard]:
        self.folder.check_not_disproved()
        return (self.folder.read_shard(self.manifest, number) for number in self.finished_shards())
