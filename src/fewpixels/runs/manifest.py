"""The manifest: everything that a run's results depend on. docs/run-folder.md describes the format."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from fewpixels.core.budget import Budget
from fewpixels.core.errors import InputError
from fewpixels.core.files import hash_of
from fewpixels.core.findings import Code
from fewpixels.core.preprocessing import Preprocessing
from fewpixels.data.dataset import DataSource
from fewpixels.engine.health import agree
from fewpixels.engine.tuning import Recipe, Tuning
from fewpixels.models.model import ModelSource

FORMAT = 4


@dataclass(frozen=True)
class Settings:
    """What the user chose. A run resumes only under the same."""

    budgets: list[Budget]
    attacks: dict[str, Any]
    """The settings of each, under its name in the results."""
    passes: int
    seed: int
    targets: str | None
    """A class number, "random", or the hash of one target per image."""
    region: str | None
    """The name "otsu" or "gabor", or a hash of the masks."""
    limit: int | None
    tuning: Tuning


@dataclass(frozen=True)
class ModelRecord:
    name: str
    source: ModelSource | None
    """None for a model that was not made by `load_model`."""
    sha256: str
    fingerprint: list[list[float]] | None
    """Some logits on the first images. They catch a change of code or standardisation, as no hash can."""
    classes: int


@dataclass(frozen=True)
class DataRecord:
    source: DataSource | None
    sha256: str
    """Of the preprocessed images and their labels, so the files may move."""
    images: int
    shape: list[int]
    labelled: bool
    class_names: list[str] | None


@dataclass(frozen=True)
class Manifest:
    settings: Settings
    model: ModelRecord
    data: DataRecord
    shard_size: int
    recipe: Recipe
    health: list[Code]
    device: str
    versions: dict[str, str]
    command: list[str] | None = None
    """The words after `fewpixels evaluate` that repeat the run, less --out, if any can."""

    @property
    def shards(self) -> int:
        return -(-self.data.images // self.shard_size)

    @property
    def identity(self) -> str:
        """Ties a shard to its run."""
        parts = asdict(self.settings), self.model.sha256, self.data.sha256, self.shard_size
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n"

    @staticmethod
    def from_json(text: str) -> "Manifest":
        stored = json.loads(text)
        if stored["format"] not in range(1, FORMAT + 1):
            raise InputError(f"The run has format {stored['format']!r}. Upgrade fewpixels to open it.")
        settings, model, data = stored["settings"], stored["model"], stored["data"]
        source = data["source"] and DataSource(
            **data["source"] | {"preprocessing": Preprocessing(**data["source"]["preprocessing"])}
        )
        return Manifest(
            settings=Settings(**settings | {"budgets": [Budget(**budget) for budget in settings["budgets"]]}),
            model=ModelRecord(**model | {"source": model["source"] and ModelSource(**model["source"])}),
            data=DataRecord(**data | {"source": source}),
            shard_size=max(1, int(stored["shard_size"])),
            recipe=Recipe(**stored["recipe"]),
            health=[Code(code) for code in stored["health"]],
            device=stored["device"],
            versions=stored["versions"],
            command=stored.get("command") and [str(word) for word in stored["command"]],
        )

    def differences(self, other: "Manifest") -> list[str]:
        """What makes `other` a different run."""
        names = [field.name for field in fields(Settings)]
        found = [name for name in names if getattr(self.settings, name) != getattr(other.settings, name)]
        if self.model.sha256 != other.model.sha256:
            # The standardisation is among the model's buffers.
            ours, theirs = (
                json.dumps(each.source and [each.source.mean, each.source.std])
                for each in (self.model, other.model)
            )
            found.append("weights" if ours == theirs or "null" in (ours, theirs) else "mean or std")
        if self.data.sha256 != other.data.sha256:
            found.append("data")
        if not found and not same_fingerprint(self.model.fingerprint, other.model.fingerprint):
            found.append("model outputs")
        return found


def same_fingerprint(first: list[list[float]] | None, second: list[list[float]] | None) -> bool:
    """Up to the rounding of another device."""
    if first is None or second is None:
        return first is second
    one, two = torch.tensor(first), torch.tensor(second)
    return one.shape == two.shape and agree(one, two, 5e-3)


def settings_of(attack: object) -> Any:
    """An attack's settings as JSON values."""

    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            return hash_of([value])
        if is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in fields(value)}
        return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))

    values = attack if is_dataclass(attack) else getattr(attack, "__dict__", {})
    return json.loads(json.dumps(values, default=plain))
