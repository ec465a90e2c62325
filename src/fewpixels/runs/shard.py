"""The results for some of a run's images. docs/run-folder.md describes the format."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from fewpixels.core.errors import InputError, blamed_on
from fewpixels.core.images import LEVELS, to_uint8
from fewpixels.runs.manifest import hash_of


class DamagedShardError(InputError):
    """A shard is cut off, altered, or from another run."""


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
    passes: Tensor
    """images x attacks x budgets."""
    relaxed_changed: Tensor
    """images x attacks x budgets: the units that SAIF's raw iterate changed to fool the image, or -1."""

    # One row per example. An image has several if several attacks fooled it.
    example_row: Tensor
    example_attack: Tensor
    example_predicted: Tensor
    example_pixels: Tensor
    example_values: Tensor
    example_fits: Tensor
    """examples x budgets: whether the budget allows it."""

    # The changed values of one example after another, `example_values` each.
    edit_places: Tensor
    edit_values: Tensor

    # One row per fooled image, in order. They keep the run whole when the data moves or is decoded otherwise.
    clean_images: Tensor
    regions: Tensor
    """Empty if the run has no region."""

    notes: dict[str, Any]
    """`sources`, `findings`, `seconds`, `device` and `threads`."""

    def fooled(self) -> Tensor:
        """Bool, images x attacks x budgets."""
        counts = torch.zeros(self.passes.shape, dtype=torch.long)
        return counts.index_put_((self.example_row, self.example_attack), self.example_fits.long(), True) > 0

    def rebuild(self, examples: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The clean images, the adversarial images and the regions of some examples."""
        kept = torch.searchsorted(self.example_row.unique(), self.example_row[examples])
        clean = self.clean_images[kept]
        clean = clean if clean.is_floating_point() else clean / LEVELS
        counts = self.example_values[examples]
        owners = torch.arange(len(examples)).repeat_interleave(counts)
        ends = self.example_values.cumsum(0)[examples]
        edits = torch.arange(len(owners)) + (ends - counts.cumsum(0))[owners]
        changed = clean.clone()
        changed.flatten(1)[owners, self.edit_places[edits].long()] = self.edit_values[edits].to(clean.dtype)
        return clean, changed, self.regions[kept] if self.regions.numel() else None

    def to_bytes(self, identity: str) -> bytes:
        tensors = {name: getattr(self, name).contiguous().clone() for name in _TENSORS}
        notes = json.dumps(self.notes)
        return save(tensors, {"notes": notes, "sha256": _checksum(tensors, notes, identity)})

    @staticmethod
    def read(path: Path, identity: str) -> "Shard":
        advice = "Delete it and repeat the command that made the run"
        try:
            with blamed_on(f"{path} is damaged. {advice}"), safe_open(path, "pt") as file:
                tensors = {name: file.get_tensor(name) for name in _TENSORS}
                notes, checksum = file.metadata()["notes"], file.metadata()["sha256"]
        except InputError as error:
            raise DamagedShardError(str(error)) from error
        if checksum != _checksum(tensors, notes, identity):
            raise DamagedShardError(f"{path} was altered, or does not belong to this manifest. {advice}.")
        return Shard(**tensors, notes=json.loads(notes))


_TENSORS = [field.name for field in fields(Shard) if field.name != "notes"]


def _checksum(tensors: dict[str, Tensor], notes: str, identity: str) -> str:
    text = torch.frombuffer(bytearray((identity + notes).encode()), dtype=torch.uint8)
    return hash_of([text, *(tensors[name] for name in sorted(tensors))])


def packed(images: Tensor) -> Tensor:
    """As uint8, where that loses nothing."""
    small = to_uint8(images)
    return small if images.dtype == torch.float32 and torch.equal(small / LEVELS, images) else images
