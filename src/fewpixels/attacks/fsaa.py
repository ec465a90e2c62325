"""FSAA: a trained generator makes each example in one step.

Wan, Liu, Niu, Lu and Li (2024). The networks are in `models.generators`, and their loss is in
`training.generator`.
"""

import math
from dataclasses import InitVar, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from fewpixels.classifier.batch_sizes import chunk_size
from fewpixels.classifier.isolation import seeded
from fewpixels.core.budget import Budget, check_budget
from fewpixels.core.errors import InputError, blamed_on
from fewpixels.core.files import hash_of
from fewpixels.core.findings import Code
from fewpixels.core.images import as_images, as_tensor, on_grid, rounded, to_uint8
from fewpixels.core.preprocessing import Preprocessing
from fewpixels.data.regions import as_regions
from fewpixels.data.selection import Selection
from fewpixels.models.checkpoints import Checkpoint
from fewpixels.models.generators import Generator, Maps, build_generator
from fewpixels.models.model_file import Card, read_model_file
from fewpixels.models.weights import load_weights
from fewpixels.search.search import Search
from fewpixels.search.top_k import top


@dataclass(frozen=True)
class Rule:
    """From a generator's maps to changes: the k highest scores, of which those above the threshold."""

    budget: Budget
    """The one that it was trained for."""
    threshold: float | None
    """The paper's gamma."""

    def __post_init__(self) -> None:
        if self.threshold is not None and not 0 < self.threshold < 1:
            raise InputError(f"The threshold must lie between 0 and 1, not {self.threshold!r}.")

    @property
    def least_score(self) -> float:
        return -math.inf if self.threshold is None else math.log(self.threshold / (1 - self.threshold))

    def changes(
        self, maps: Maps, budget: Budget, box: tuple[Tensor, Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """New values, N x G x m, and their units. `box` is the clean, lowest and highest image, by unit."""
        scores = maps.scores
        if budget.unit != self.budget.unit:
            # Among the channels of one pixel, the largest changes go first.
            scores = scores + 1e-3 * maps.amplitude.abs().clamp(max=1)
        scores = budget.by_unit(scores).amax(1).masked_fill((box[1] == box[2]).all(1), -torch.inf)
        k = budget.k or (self.budget.k if self.threshold is None else None) or scores.shape[1]
        best, units = top(scores, min(k, scores.shape[1]))
        clean, lower, upper, amplitude = (
            Search.at(part, units) for part in (*box, budget.by_unit(maps.amplitude))
        )
        moves = self.budget.eps * amplitude.nan_to_num().clamp(-1, 1) * (best > self.least_score).unsqueeze(1)
        return (clean + moves).clamp(lower, upper), units

    def apply(self, maps: Maps, budget: Budget, images: Tensor, region: Tensor | None) -> Tensor:
        """Make the changes in place, on the 8-bit grid where an image is."""
        flat, lower, upper = map(budget.by_unit, (images, *budget.box(images, region)))
        values, units = self.changes(maps, budget, (flat, lower, upper))
        values = rounded(values, Search.at(flat, units), on_grid(images).view(-1, 1, 1))
        flat.scatter_(2, units.unsqueeze(1).expand_as(values), values)
        return images


@dataclass(frozen=True)
class Trained:
    """A generator from `fp.train_generator`, given by its file. It sees neither the labels nor the model."""

    method: ClassVar[str]
    rule_kind: ClassVar[type[Rule]]

    file: InitVar[str | Path | None] = None
    architecture: str = field(init=False)
    rule: Rule = field(init=False)
    sha256: str = field(init=False)

    def __post_init__(self, file: str | Path | None) -> None:
        if file is None:
            raise InputError(
                f"{self.method} needs a trained generator. Make one with `fewpixels train generator --method "
                f"{self.method}`, and give it as --generator FILE or as "
                f"method=fp.attacks.{type(self).__name__}(FILE)."
            )
        path = Path(file).expanduser()
        card, state = read_model_file(path, "generator")
        if method_of(card) != self.method:
            raise InputError(f"{path} holds a generator for {method_of(card)}, not for {self.method}.")
        with blamed_on(f"{path} is damaged"), seeded(0, torch.device("cpu")):
            rule = self.rule_kind(Budget(**card.settings["budget"]), card.settings["threshold"])
            network = build_generator(card.architecture, card.shape, card.outputs, rule.budget)
        load_weights(network, state, Checkpoint(path))
        sha256 = hash_of(network.state_dict().values())
        network.eval().requires_grad_(False)
        # The fields say which generator this is, wherever its file lies. Runs record those alone.
        vars(self).update(
            architecture=card.architecture, rule=rule, sha256=sha256, _loaded=(card, network, path.absolute())
        )

    @property
    def budget(self) -> Budget:
        return self.rule.budget

    @property
    def path(self) -> Path:
        path: Path = vars(self)["_loaded"][2]
        return path

    @property
    def card(self) -> Card:
        card: Card = vars(self)["_loaded"][0]
        return card

    @property
    def network(self) -> Generator:
        network: Generator = vars(self)["_loaded"][1]
        return network

    @property
    def record(self) -> dict[str, Any]:
        """How it was trained, and its figures on held-out images."""
        return self.card.training

    def check(self, shape: tuple[int, ...], targeted: bool) -> None:
        if targeted:
            raise InputError(f"{self.method} is untargeted. Leave out the target, or use another attack.")
        if shape[0] != self.card.shape[0]:
            raise InputError(
                f"The generator takes {self.card.shape[0]} channels, but the images have {shape[0]}."
            )

    def suits(self, model_sha256: str, steps: Preprocessing | None, region: str | None) -> bool:
        """Whether it was trained for these weights, images made in this way (if known) and such a region."""
        if self.record.get("model_sha256") != model_sha256:
            return False
        own = self.card.preprocessing
        alike = steps is None or own == Preprocessing() or (own.scale, own.fit) == (steps.scale, steps.fit)
        # Boxes and masks differ between the training and the test images.
        return alike and str(self.record.get("region")).partition(":")[0] == str(region).partition(":")[0]

    def run(self, search: Search) -> None:
        self.check(search.image_shape, search.targeted)
        if (search.budget, search.image_shape) != (self.budget, self.card.shape):
            search.warn(Code.GENERATOR_MISMATCH)
        for _ in search.steps(most=1):
            maps = self._maps(search.clean.view(-1, *search.image_shape))
            search.propose(
                *self.rule.changes(maps, search.budget, (search.clean, search.lower, search.upper))
            )

    def perturb(self, images: Any, budget: Budget | None = None, region: Any = None) -> Tensor:
        """The changed images, made on their own device. No model is asked whether they fool it."""
        given, budget = as_tensor(images, "images"), budget or self.budget
        check_budget(budget)
        clean = as_images(given)
        self.check(clean.shape[1:], targeted=False)
        regions = None if region is None else as_regions(region, Selection(clean, None, 0), self.card)
        size = chunk_size(clean[0].numel(), clean.device)
        for first in range(0, len(clean), size):
            part = clean[first : first + size]
            masks = None if regions is None else regions.masks(torch.arange(first, first + len(part)), part)
            self.rule.apply(self._maps(part), budget, part, None if masks is None else masks.to(part.device))
        return to_uint8(clean) if given.dtype == torch.uint8 else clean

    @torch.no_grad()
    def _maps(self, images: Tensor) -> Maps:
        network = self.network
        if next(network.parameters()).device != images.device:
            network.to(images.device)
        parts = [network(part.float()) for part in images.split(chunk_size(images[0].numel(), images.device))]
        return Maps(torch.cat([part.amplitude for part in parts]), torch.cat([part.scores for part in parts]))


@dataclass(frozen=True)
class FSAA(Trained):
    method = "fsaa"
    rule_kind = Rule


def method_of(card: Card) -> str:
    with blamed_on("The generator's file is damaged"):
        return str(card.settings["method"])
