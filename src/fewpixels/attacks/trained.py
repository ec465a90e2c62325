"""A generator's file as an attack: FSAA, and all that TSAA shares with it."""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from fewpixels.attacks.common.patches import refuse_patches
from fewpixels.attacks.fsaa import Rule
from fewpixels.classifier.batch_sizes import chunk_size
from fewpixels.classifier.isolation import seeded
from fewpixels.core.budget import Budget, check_budget
from fewpixels.core.errors import InputError, as_input_error
from fewpixels.core.files import hash_of
from fewpixels.core.images import as_images, as_tensor, to_uint8
from fewpixels.core.preprocessing import Preprocessing
from fewpixels.data.regions import as_regions
from fewpixels.data.selection import Selection
from fewpixels.models.checkpoints import Checkpoint
from fewpixels.models.generators import Generator, Maps, build_generator
from fewpixels.models.model_file import Card, read_model_file
from fewpixels.models.weights import load_weights
from fewpixels.search.search import Search


@dataclass(frozen=True)
class Trained:
    """A trained generator, which attacks with neither the labels nor the model's gradients.

    This is the base of `FSAA` and `TSAAHe`. `fp.train_generator` and `load_generator` return one of those.

    Args:
        file: A file that `fp.train_generator` wrote.
    """

    method: ClassVar[str]
    rule_kind: ClassVar[type[Rule]]
    # Each instance sets these. A run identifies an attack by its fields and public attributes, and a
    # generator is the same one wherever its file lies, so they are neither.
    _path: ClassVar[Path]
    _card: ClassVar[Card]
    _network: ClassVar[Generator]

    file: InitVar[str | Path | None] = None
    architecture: str = field(init=False)
    """The name of the network: "compact", "paper" or "fixed"."""
    rule: Rule = field(init=False)
    """How the network's output becomes an example."""
    sha256: str = field(init=False)
    """The hash of the weights."""

    def __post_init__(self, file: str | Path | None) -> None:
        if file is None:
            raise InputError(
                f"{self.method} needs a trained generator. Make one with `fewpixels train generator --method "
                f"{self.method}`, and give it as --generator FILE or as "
                f"method=fp.attacks.{type(self).__name__}(FILE)."
            )
        path = Path(file).expanduser()
        card, weights = read_model_file(path, "generator")
        if method_of(card) != self.method:
            raise InputError(f"{path} holds a generator for {method_of(card)}, not for {self.method}.")
        with as_input_error(f"{path} is damaged"), seeded(0, torch.device("cpu")):
            rule = self.rule_kind(Budget(**card.settings["budget"]), card.settings["threshold"])
            network = build_generator(card.architecture, card.shape, card.outputs, rule.budget)
        load_weights(network, weights, Checkpoint(path))
        network.eval().requires_grad_(False)
        # The class is frozen, so its attributes cannot be assigned.
        vars(self).update(
            architecture=card.architecture, rule=rule, sha256=hash_of(network.state_dict().values())
        )
        vars(self).update(_path=path.absolute(), _card=card, _network=network)

    @property
    def budget(self) -> Budget:
        """The budget that it was trained for."""
        return self.rule.budget

    @property
    def path(self) -> Path:
        """The file that it was loaded from."""
        return self._path

    @property
    def card(self) -> Card:
        """What that file says about the network and its images."""
        return self._card

    @property
    def network(self) -> Generator:
        """The torch module, in evaluation mode."""
        return self._network

    @property
    def record(self) -> dict[str, Any]:
        """How it was trained, and its figures on held-out images."""
        return self.card.training

    def run(self, search: Search) -> None:
        self.check(search.image_shape, search.targeted)
        for _ in search.steps(most=1):
            maps = self._generate(search.clean.view(-1, *search.image_shape))
            values, units = self.rule.changes(maps, search.budget, (search.clean, search.lower, search.upper))
            search.propose(values, units)

    def perturb(self, images: Any, budget: Budget | None = None, region: Any = None) -> Tensor:
        """Change images without asking any model whether they fool it. `fp.attack` does ask.

        Args:
            images: N x C x H x W, as floats in [0, 1] or as uint8. They are left as they are.
            budget: What may change. By default, the budget that it was trained for.
            region: Where changes may go, as for `fp.attack`.

        Returns:
            The changed images, on the same device. They are uint8 if `images` is.
        """
        given = as_tensor(images, "images")
        budget = budget or self.budget
        check_budget(budget)
        refuse_patches(self.method, budget)
        examples = as_images(given)
        self.check(examples.shape[1:], targeted=False)
        regions = None if region is None else as_regions(region, Selection(examples, None, 0), self.card)
        size = chunk_size(examples[0].numel(), examples.device)
        for rows, chunk in zip(torch.arange(len(examples)).split(size), examples.split(size), strict=True):
            masks = None if regions is None else regions.masks(rows, chunk).to(chunk.device)
            self.rule.apply(self._generate(chunk), budget, chunk, masks)
        return to_uint8(examples) if given.dtype == torch.uint8 else examples

    def check(self, shape: tuple[int, ...], targeted: bool) -> None:
        """Raise `InputError` for a job that it cannot do.

        Args:
            shape: C x H x W of the images.
            targeted: Whether the attack has target classes.
        """
        if targeted:
            raise InputError(f"{self.method} is untargeted. Leave out the target, or use another attack.")
        if shape[0] != self.card.shape[0]:
            raise InputError(
                f"The generator takes {self.card.shape[0]} channels, but the images have {shape[0]}."
            )

    def differences(
        self,
        model_sha256: str,
        budgets: Sequence[Budget],
        shape: tuple[int, ...],
        steps: Preprocessing | None,
        region: str | None,
    ) -> list[str]:
        """Say in what its training differs from this use. Each entry completes "It was trained ...".

        Args:
            model_sha256: The hash of the model's weights.
            budgets: Those that it is used at.
            shape: C x H x W of the images.
            steps: How the images were scaled and fitted, if that is known.
            region: The region, as a run describes it.
        """
        trained_on = self.card.preprocessing
        steps = trained_on if steps is None or trained_on == Preprocessing() else steps
        others = "; ".join(str(budget) for budget in budgets if budget != self.budget)
        # Only the kind of region counts: boxes and masks differ between the training and the test images.
        regions = [(each or "none").partition(":")[0] for each in (self.record.get("region"), region)]
        pairs = {
            "budget": (self.budget, others or self.budget),
            "region": regions,
            "image size": [" x ".join(map(str, each[1:])) for each in (self.card.shape, shape)],
            "fit": (trained_on.fit, steps.fit),
            "scale": (trained_on.scale or "none", steps.scale or "none"),
        }
        model = [] if self.record.get("model_sha256") == model_sha256 else ["against another model"]
        return model + [
            f"with the {name} {then}, not {now}" for name, (then, now) in pairs.items() if then != now
        ]

    @torch.no_grad()
    def _generate(self, images: Tensor) -> Maps:
        if next(self.network.parameters()).device != images.device:
            self.network.to(images.device)
        size = chunk_size(images[0].numel(), images.device)
        outputs = [self.network(chunk.float()) for chunk in images.split(size)]
        return Maps(
            torch.cat([maps.amplitude for maps in outputs]), torch.cat([maps.scores for maps in outputs])
        )


@dataclass(frozen=True)
class FSAA(Trained):
    """Make each example in one step of a trained generator (Wan et al., 2024). It is untargeted.

    Args:
        file: A generator from `fp.train_generator`.
    """

    method = "fsaa"
    rule_kind = Rule


def method_of(card: Card) -> str:
    """The name of the method that a generator was trained for."""
    with as_input_error("The generator's file is damaged"):
        return str(card.settings["method"])
