"""The results for some of a run's images. docs/reference/run-folder.md describes the format."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TypedDict

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fewpixels.checks.evidence import Measured
from fewpixels.core.budget import Budget
from fewpixels.core.errors import InputError, as_input_error
from fewpixels.core.files import checksum, read_tensors
from fewpixels.core.findings import Code
from fewpixels.core.images import unpacked
from fewpixels.core.stored import migrated
from fewpixels.core.units import Unit
from fewpixels.metrics.similarity import global_ssim, windowed_ssim
from fewpixels.runs.store.migrations import SHARD_STEPS
from fewpixels.voting.radius import proved_at

# A shard's examples are rebuilt in groups, since they may be many times its images.
EXAMPLES_AT_ONCE = 64
# In `Shard.limits`: the attack decided for itself when to stop.
OWN_LIMIT = -1
# The columns of images x attacks x budgets.
CELLS = {
    **dict.fromkeys(("passes", "gradient_passes", "score_passes", "limits"), torch.long),
    **dict.fromkeys(("relaxed_changed", "stopped_at", "audited_at", "found_at"), torch.long),
    **dict.fromkeys(("fell_late", "fell_to_scores", "fell_in_audit", "closing_in"), torch.bool),
    **dict.fromkeys(("proposed", "scores_moved"), torch.bool),
    **dict.fromkeys(("margin_closed", "closed_by_scores"), torch.float32),
}


def blank(name: str, shape: tuple[int, int, int]) -> Tensor:
    """One of `CELLS`, before any search."""
    return torch.full(shape, -1 if name == "relaxed_changed" else 0, dtype=CELLS[name])


class DamagedShardError(InputError):
    """A shard is cut off, altered, or from another run."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} Repeat the command that made the run, to compute it again.")
        self.cause = cause


class Notes(TypedDict):
    """All of a shard that is not a tensor. It is stored as JSON."""

    sources: list[str]
    findings: dict[Code, int]
    """How many images met each fault."""
    faults: list[Code]
    """What each layer of `Shard.faults` marks."""
    seconds: float
    search_seconds: list[list[float]]
    """Attacks x budgets."""
    device: str
    threads: int


@dataclass(frozen=True)
class Shard:
    # One row per image.
    indices: Tensor
    labels: Tensor
    targets: Tensor
    """-1 if untargeted."""
    clean_predicted: Tensor
    clean_correct: Tensor
    attacked: Tensor
    radius: Tensor
    """The certified one, in pixels. -1 where the image is wrong, or the model has no certificate."""
    radius_with_ties: Tensor
    """As in `Proof`: what needs no search."""
    total_passes: Tensor
    """Over all searches."""
    passes: Tensor
    """images x attacks x budgets. A search that served several budgets is on record under each."""
    found_at: Tensor
    """images x attacks x budgets: the pass of its search at which the first example came. 0 if not known."""
    relaxed_changed: Tensor
    """images x attacks x budgets: the units that SAIF's raw iterate changed to fool the image, or -1."""
    # images x attacks x budgets, as in `Measured`.
    gradient_passes: Tensor
    score_passes: Tensor
    fell_late: Tensor
    fell_to_scores: Tensor
    closing_in: Tensor
    margin_closed: Tensor
    closed_by_scores: Tensor
    stopped_at: Tensor
    audited_at: Tensor
    fell_in_audit: Tensor

    # What an extension needs, as images x attacks x budgets.
    limits: Tensor
    """The passes that the last search was allowed: 0 if there was none, or `OWN_LIMIT`."""
    proposed: Tensor
    scores_moved: Tensor
    faults: Tensor
    """With a further axis for the notes' `faults`."""
    # And as in `Misses`.
    miss_cells: Tensor
    miss_places: Tensor
    miss_values: Tensor

    # One row per example. An image has several if several attacks fooled it.
    example_row: Tensor
    """Its image's row in this shard."""
    example_attack: Tensor
    """Its attack's position among the run's."""
    example_predicted: Tensor
    example_pixels: Tensor
    example_values: Tensor
    example_squares: Tensor
    """How many pixels it changes, how many values, and in how many squares if the run counts patches."""
    example_fits: Tensor
    """examples x budgets: whether the budget allows it."""
    example_ssim: Tensor
    """examples x 2: global and windowed. Empty until `with_ssim`."""

    # The changed values of one example after another, `example_values` each.
    edit_places: Tensor
    """Indices into the flat C x H x W image."""
    edit_values: Tensor
    square_places: Tensor
    """Likewise, `example_squares` each: indices of top left pixels into the flat H x W image."""

    # One row per fooled image, in order. They keep the run whole when the data moves or is decoded otherwise.
    clean_images: Tensor
    regions: Tensor
    """Empty if the run has no region."""

    notes: Notes

    def fooled(self) -> Tensor:
        """Bool, images x attacks x budgets."""
        counts = torch.zeros(self.passes.shape, dtype=torch.long)
        cells = self.example_row, self.example_attack
        return counts.index_put_(cells, self.example_fits.long(), accumulate=True) > 0

    def search_seconds(self) -> Tensor:
        """Attacks x budgets."""
        return torch.tensor(self.notes["search_seconds"], dtype=torch.float64).view(self.passes.shape[1:])

    def measured(self, budgets: Sequence[Budget]) -> Measured:
        """What the checks need to know of the search, for the attacked images."""
        names = {field.name for field in fields(Measured)} & set(_TENSORS)
        columns = {name: getattr(self, name)[self.attacked] for name in names}
        proved = proved_at(self.radius_with_ties[self.attacked], budgets)
        return Measured(
            self.fooled()[self.attacked], proved, **columns, flagged=Counter(self.notes["findings"])
        )

    def changed(self, unit: Unit) -> Tensor:
        """How many such units each example changes."""
        return unit.pick(pixels=self.example_pixels, values=self.example_values, squares=self.example_squares)

    def edits(self, examples: Tensor) -> tuple[Tensor, Tensor]:
        """For each value that these examples change: which of them does, and its row among the edits."""
        return _rows_of(examples, self.example_values)

    def squares(self, examples: Tensor) -> Tensor:
        """Bool, examples x H x W. It is all false unless the run counts patches."""
        owners, rows = _rows_of(examples, self.example_squares)
        squares = torch.zeros(len(examples), *self.clean_images.shape[2:], dtype=torch.bool)
        squares.flatten(1)[owners, self.square_places[rows].long()] = True
        return squares

    def fits(self, examples: Tensor, budgets: Sequence[Budget]) -> Tensor:
        """Examples x budgets, worked out anew from their images."""
        images, squares = self.rebuild(examples), self.squares(examples)
        return torch.stack([budget.allows(*images, squares) for budget in budgets], 1)

    def counted_for(self, attacks: list[int], budget_index: int) -> Tensor:
        """A mask of the examples that one of these attacks found, and that this budget allows."""
        return (
            torch.isin(self.example_attack, torch.tensor(attacks).long()) & self.example_fits[:, budget_index]
        )

    def sparsest(self, changed: Tensor, among: Tensor | None = None) -> Tensor:
        """For each image with an example in the mask `among`, in order: the one with the least `changed`."""
        by_size = changed.argsort(stable=True)
        if among is not None:
            by_size = by_size[among[by_size]]
        # Sorted by image and then by size, each image's first example is its sparsest.
        by_image = by_size[self.example_row[by_size].argsort(stable=True)]
        counts: Tensor = self.example_row[by_image].unique_consecutive(return_counts=True)[1]
        return by_image[counts.cumsum(0) - counts]

    def fewest(self, unit: Unit, attacks: list[int]) -> Tensor:
        """For each image: the size of its sparsest example from these attacks, at any budget, or 0."""
        changed = self.changed(unit)
        among = torch.isin(self.example_attack, torch.tensor(attacks).long()) & self.example_fits.any(1)
        examples = self.sparsest(changed, among)
        return torch.zeros_like(self.indices).index_put((self.example_row[examples],), changed[examples])

    def passes_to_fool(self) -> Tensor:
        """Images x attacks x budgets, and 0 where unbroken. An upper bound stands in where it is unknown."""
        bound = self.passes.where(self.passes > 0, self.passes.amax(2, keepdim=True))
        return self.found_at.where(self.found_at > 0, bound.clamp(min=1)) * self.fooled()

    def rebuild(self, examples: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The clean images, the adversarial images and the regions of some examples."""
        stored_rows = torch.searchsorted(self.example_row.unique(), self.example_row[examples])
        clean = unpacked(self.clean_images[stored_rows])
        owners, edits = self.edits(examples)
        adversarial = clean.clone()
        new_values = self.edit_values[edits].to(clean.dtype)
        adversarial.flatten(1)[owners, self.edit_places[edits].long()] = new_values
        return clean, adversarial, self.regions[stored_rows] if self.regions.numel() else None

    def to_bytes(self, identity: str) -> bytes:
        """The checksum covers `identity`, so the file is valid only at its own place in its own run."""
        tensors = {name: getattr(self, name).contiguous().clone() for name in _TENSORS}
        notes = json.dumps(self.notes)
        sha256 = checksum(identity + notes, tensors)
        return save(tensors, {"notes": notes, "identity": identity, "sha256": sha256})

    @staticmethod
    def claimed_identity(path: Path) -> str | None:
        """From the header alone, which `read` then checks. None if that is damaged."""
        try:
            with safe_open(path, "pt") as file:
                return (file.metadata() or {}).get("identity")
        except (SafetensorError, OSError):
            return None

    def with_ssim(self) -> "Shard":
        groups = torch.arange(len(self.example_row)).split(EXAMPLES_AT_ONCE)
        pairs = (self.rebuild(examples)[:2] for examples in groups)
        similarities = [torch.stack([global_ssim(*pair), windowed_ssim(*pair)], 1) for pair in pairs]
        return replace(self, example_ssim=torch.cat(similarities))

    @staticmethod
    def read(path: Path, identity: str, stored_format: int) -> "Shard":
        try:
            with as_input_error(f"{path} is damaged or cut off"):
                tensors, metadata = read_tensors(path)
                notes, stored_checksum = metadata["notes"], metadata["sha256"]
        except InputError as error:
            raise DamagedShardError(f"{error}.") from error
        if stored_checksum != checksum(identity + notes, tensors):
            raise DamagedShardError(f"{path} was altered, or does not belong to this manifest.")
        with as_input_error(f"{path} is not a shard of format {stored_format}"):
            current = migrated(tensors | {"notes": json.loads(notes)}, stored_format, SHARD_STEPS, path)
            shard = msgspec.convert(current, Shard)
        return shard if len(shard.example_ssim) == len(shard.example_row) else shard.with_ssim()


def _rows_of(examples: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """In a column with `counts` rows for each example: the owner, and the place, of these examples' rows."""
    owners = torch.arange(len(examples)).repeat_interleave(counts[examples])
    starts = counts.cumsum(0)[examples] - counts[examples].cumsum(0)
    return owners, torch.arange(len(owners)) + starts[owners]


_TENSORS = [field.name for field in fields(Shard) if field.name != "notes"]
