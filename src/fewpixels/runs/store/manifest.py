"""The manifest: everything that a run's results depend on. See docs/reference/run-folder.md."""

import json
import math
import platform
from dataclasses import asdict, dataclass, field, fields, replace
from importlib.metadata import version
from typing import Annotated, Any

import msgspec
import torch

from fewpixels import __version__
from fewpixels.classifier.health import agree
from fewpixels.classifier.optimise.recipes import Recipe, Tuning
from fewpixels.core.budget import Budget
from fewpixels.core.findings import Code
from fewpixels.core.stored import Json, migrated
from fewpixels.core.units import Unit
from fewpixels.data.dataset import DataSource
from fewpixels.models.model import ModelSource
from fewpixels.runs.store.migrations import FORMAT, MANIFEST_STEPS, identity_of
from fewpixels.voting.views import Views

# Logits may differ by this much between devices, and still be those of the same model.
FINGERPRINT_TOLERANCE = 5e-3


@dataclass(frozen=True)
class Settings:
    """What the user chose. An extension may add budgets, attacks, passes and images, and changes no other."""

    budgets: list[Budget]
    attacks: dict[str, Any]
    """The settings of each, under its name in the results."""
    passes: int | None
    """None leaves it to each attack."""
    seed: int
    targets: str | None
    """A class number, "random", or the hash of one target per image."""
    region: str | None
    """The name "otsu" or "gabor", or a hash of the masks."""
    limit: int | None
    tuning: Tuning

    @property
    def unit(self) -> Unit:
        """What an example's size is given in: the largest unit of any budget."""
        return max((budget.unit_type for budget in self.budgets), key=lambda unit: unit.rank)


@dataclass(frozen=True)
class ModelRecord:
    name: str
    source: ModelSource | None
    """None for a model that was not made by `load_model`."""
    sha256: str
    fingerprint: list[list[float]] | None
    """Some logits on clean and on speckled images. They catch a change in a step that torch does not see."""
    classes: int
    operations: str | None
    """A hash of the torch operations behind its output, with their constants."""
    code: str | None
    """A hash of the user's function that built it, and of the code that this names."""
    standardisation: dict[str, list[float]] | None
    """The `mean` and `std` that `load_model` applies, whether given or brought; None if not known."""
    views: Views | None
    """Those that it votes over, if it passed the checks for a certificate."""


@dataclass(frozen=True)
class DataRecord:
    source: DataSource | None
    sha256: str
    """Of the preprocessed images and their labels, so the files may move."""
    images: int
    shape: list[int]
    labelled: bool
    class_names: list[str] | None
    nested_sample: bool
    """Whether a limit is drawn by `nested_sample`, and not by `sample_across_classes`."""


@dataclass(frozen=True)
class Manifest:
    settings: Settings
    model: ModelRecord
    data: DataRecord
    shard_size: Annotated[int, msgspec.Meta(ge=1)]
    recipe: Recipe
    """How the model was optimised for the search."""
    health: list[Code]
    """The findings that concern the whole run."""
    device: str
    versions: dict[str, str]
    attack_code: str | None
    """A hash of the attacks' code."""
    command: list[str] | None = None
    """The words after `fewpixels evaluate` or `certify` that repeat the run, less --out. None from Python."""
    details: dict[Code, str] = field(default_factory=dict)
    """What some of the findings in `health` add to their message."""
    extends: "Manifest | None" = None
    """The manifest before the last extension. Some shards may still be tied to it, or to one before."""
    format: int = FORMAT
    """The format that it was stored in, which is that of its shards too."""
    identity: str = field(default="", compare=False)
    """Ties the shards to what was stored. It is set on reading, and is not stored itself."""

    @property
    def shards(self) -> int:
        return math.ceil(self.data.images / self.shard_size)

    @property
    def history(self) -> list["Manifest"]:
        """From the run's first manifest to this one."""
        return [self] if self.extends is None else [*self.extends.history, self]

    def images_in(self, number: int) -> int:
        """How many images a shard has."""
        return min(self.shard_size, self.data.images - number * self.shard_size)

    def work_on(self, number: int) -> object:
        """Equal for two manifests of one run if they ask the same of this shard."""
        return (
            self.images_in(number),
            self.settings.passes,
            self.settings.budgets,
            list(self.settings.attacks),
        )

    def to_json(self) -> str:
        return json.dumps(self._to_stored(), indent=1) + "\n"

    def _to_stored(self) -> Json:
        stored = {"format": self.format} | asdict(replace(self, extends=None))
        del stored["identity"]
        return stored | {"extends": self.extends and self.extends._to_stored()}

    @staticmethod
    def from_json(text: str) -> "Manifest":
        return Manifest._from_stored(json.loads(text))

    @staticmethod
    def _from_stored(stored: Json) -> "Manifest":
        current = migrated(stored, stored["format"], MANIFEST_STEPS, "The run")
        extends = current["extends"] and Manifest._from_stored(current["extends"])
        manifest = msgspec.convert(current | {"extends": None}, Manifest)
        return replace(manifest, extends=extends, identity=identity_of(stored))

    def as_stored(self) -> "Manifest":
        """With its identity."""
        return Manifest.from_json(self.to_json())

    def differences(self, other: "Manifest") -> list[str]:
        """What makes `other` a different run."""
        names = [setting.name for setting in fields(Settings)]
        changed = [name for name in names if getattr(self.settings, name) != getattr(other.settings, name)]
        if "attacks" not in changed and self.attack_code != other.attack_code:
            changed.append("attack code")
        ours, theirs = self.model, other.model
        if ours.sha256 != theirs.sha256:
            # The standardisation is among the model's buffers, so it changes this hash too.
            known = None not in (ours.standardisation, theirs.standardisation)
            changed.append(
                "mean or std" if known and ours.standardisation != theirs.standardisation else "weights"
            )
        if self.data.sha256 != other.data.sha256:
            changed.append("data")
        if self.data.class_names != other.data.class_names:
            changed.append("class names")
        # Much of the above also changes the model's outputs, and says more exactly why.
        if changed:
            return changed
        if not same_fingerprint(ours.fingerprint, theirs.fingerprint):
            return ["model outputs for the same images"]
        if (ours.operations, ours.code) != (theirs.operations, theirs.code):
            return ["model code"]
        return [] if ours.views == theirs.views else ["certificate"]


def same_fingerprint(first: list[list[float]] | None, second: list[list[float]] | None) -> bool:
    if first is None or second is None:
        return first is second
    one, two = torch.tensor(first), torch.tensor(second)
    return one.shape == two.shape and agree(one, two, FINGERPRINT_TOLERANCE)


def installed_versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "numpy", "pillow")}
    return {"fewpixels": __version__, "python": platform.python_version(), **libraries}
