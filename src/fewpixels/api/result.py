"""What an attack on one batch returns."""

import math
from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor

from fewpixels.core.budget import Budget
from fewpixels.core.findings import Assessment, Finding, Trust
from fewpixels.core.images import unpacked
from fewpixels.metrics.fewest import Fewest
from fewpixels.metrics.rates import Rate
from fewpixels.runs.run import Example


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """What `fp.attack` returns. Each tensor has one entry per image, and only the judge marks a success."""

    budget: Budget
    """What an example was allowed to change."""
    clean: Tensor
    """A copy of the images, in the same form as `adversarial`."""
    adversarial: Tensor
    """The examples, N x C x H x W, in the type of the images passed in (float32 for uint16). Where nothing
    was found, it is the clean image."""
    success: Tensor
    """Whether an example was found. False where the clean image was already wrong, or of its target class."""
    clean_correct: Tensor
    """Whether the clean image is classified as its label."""
    attacked: Tensor
    """Whether the image is right when clean, and not of its target class: the base of the success rate."""
    changed: Tensor
    """How many of the budget's units the example changes. 0 where there is none."""
    predicted: Tensor
    """The class of `adversarial`; -1 where the model returns NaN."""
    passes: Tensor
    """The forward and backward passes spent on the image, in all its searches."""
    labels: Tensor
    """The labels that were given, or else the model's predictions on the clean images."""
    targets: Tensor | None
    """The class that each image was to reach. None if the attack was untargeted."""
    radius: Tensor | None
    """As from `fp.certify`. No passes are spent on what it proves. None if the model has no certificate."""
    labelled: bool
    """Whether labels were given."""
    tuning: str
    """In words, what the search ran on: the original model, or how it was optimised."""
    assessment: Assessment
    """Internal. `trust`, `warnings` and `findings` give its content."""
    diagnostics: dict[str, Tensor] = field(default_factory=dict)
    """A method's own by-products, by name. The judge has not seen them."""
    class_names: list[str] | None = None
    """The name of each class, if the model brings them."""
    squares: Tensor | None = None
    """If the budget counts patches: bool N x H x W, true at the top left pixel of each example's squares."""
    confined: bool = False
    """Whether changes had to keep to a region."""
    minimised: bool = False
    """Whether the search went on for each image's sparsest example."""

    @property
    def trust(self) -> Trust:
        """How far the figures can be trusted: "sound", "doubtful" or "void"."""
        return self.assessment.trust

    @property
    def findings(self) -> list[Finding]:
        """What the checks noticed, gravest first. `warnings` says the same as text."""
        return self.assessment.findings

    @property
    def warnings(self) -> list[str]:
        """What the checks noticed. Unless the figures are sound, the first says what would settle them."""
        return self.assessment.warnings

    @property
    def success_rate(self) -> float | None:
        """The share of attacked images that were fooled; None if there were none to attack."""
        attacked = int(self.attacked.sum())
        return int(self.success.sum()) / attacked if attacked else None

    @property
    def robust_accuracy(self) -> float | None:
        """The share of all images that are right and unbroken. None if targeted, which overstates it."""
        if self.targets is not None:
            return None
        return int((self.clean_correct & ~self.success).sum()) / len(self.success)

    def __repr__(self) -> str:
        return (
            f"Result({self.budget}: fooled {int(self.success.sum())} of {int(self.attacked.sum())} attacked, "
            f"{len(self.success)} images, {self.trust}, {len(self.warnings)} warnings)"
        )

    def _repr_html_(self) -> str:
        # Only a notebook waits for the page's libraries to load.
        from fewpixels.report.answer import IN_A_REGION, caution_for, how_few_fell
        from fewpixels.report.next_steps import hardening_in_python, settling
        from fewpixels.report.notebook import result_html
        from fewpixels.report.opening import Opening

        floor = 1 if self.minimised else self.budget.k or math.inf
        fewest = Fewest(Counter(self.changed[self.success].tolist()), int(self.attacked.sum()), floor)
        sentence = how_few_fell(fewest, self.budget, self.labelled, self.targets is not None)
        sentence += IN_A_REGION * self.confined
        steps = settling(self.assessment)
        if self.trust is Trust.SOUND and fewest.fell and self.labelled and self.radius is None:
            steps = [hardening_in_python(self.budget)]
        answer = Opening(sentence, self.assessment, caution_for(len(self.success)), steps, [])
        examples = map(self._example, self.success.nonzero().squeeze(1).tolist())
        return result_html(self.budget, self._rates(), answer, examples, self.class_names)

    def _rates(self) -> dict[str, Rate]:
        images, correct, fooled = len(self.success), int(self.clean_correct.sum()), int(self.success.sum())
        rates = {"Clean accuracy": Rate(correct, images)} if self.labelled else {}
        success = Rate(fooled, int(self.attacked.sum()))
        if self.targets is not None:
            return rates | {"Reached the target": success}
        robust_name = "Robust accuracy" if self.labelled else "Predictions kept"
        return rates | {"Success rate": success, robust_name: Rate(correct - fooled, images)}

    def _example(self, row: int) -> Example:
        return Example(
            index=row,
            source=f"image {row}",
            attack="",
            label=int(self.labels[row]),
            target=None,
            predicted=int(self.predicted[row]),
            changed=int(self.changed[row]),
            clean=unpacked(self.clean[row].cpu()),
            adversarial=unpacked(self.adversarial[row].cpu()),
        )
