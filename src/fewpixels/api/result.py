"""What an attack on one batch returns."""

from dataclasses import dataclass, field

from torch import Tensor

from fewpixels.core.budget import Budget
from fewpixels.core.findings import Assessment, Finding, Trust
from fewpixels.core.images import unpacked
from fewpixels.metrics.rates import Rate
from fewpixels.runs.run import Example


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """One entry per image in every tensor. Only the judge has marked successes."""

    budget: Budget
    clean: Tensor
    """A copy of the images, like `adversarial`."""
    adversarial: Tensor
    """Like the images passed in (float32 for uint16); the clean image where nothing was found."""
    success: Tensor
    """False where the clean image was already wrong, or already of its target class."""
    clean_correct: Tensor
    attacked: Tensor
    """Right when clean, and not of the target class: the base of the success rate."""
    changed: Tensor
    """Units changed."""
    predicted: Tensor
    """The class of `adversarial`; -1 where the model returns NaN."""
    passes: Tensor
    """Spent on the image, in all its searches."""
    labels: Tensor
    """The model's own predictions, unless `labelled`."""
    targets: Tensor | None
    labelled: bool
    tuning: str
    """What the search ran on."""
    assessment: Assessment
    diagnostics: dict[str, Tensor] = field(default_factory=dict)
    """A method's own by-products. The judge has not seen them."""
    class_names: list[str] | None = None

    @property
    def trust(self) -> Trust:
        """How far the figures can be trusted: "sound", "doubtful" or "void"."""
        return self.assessment.trust

    @property
    def findings(self) -> list[Finding]:
        return self.assessment.findings

    @property
    def warnings(self) -> list[str]:
        """Unless the figures are sound, the first says why not, and what would settle them."""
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
        from fewpixels.report.notebook import result_html

        examples = map(self._example, self.success.nonzero().squeeze(1).tolist())
        return result_html(self.budget, self._rates(), self.assessment, examples, self.class_names)

    def _rates(self) -> dict[str, Rate]:
        images, correct, fooled = len(self.success), int(self.clean_correct.sum()), int(self.success.sum())
        rates = {"Clean accuracy": Rate(correct, images)} if self.labelled else {}
        success = Rate(fooled, int(self.attacked.sum()))
        if self.targets is not None:
            return rates | {"Reached the target": success}
        kept = "Robust accuracy" if self.labelled else "Predictions kept"
        return rates | {"Success rate": success, kept: Rate(correct - fooled, images)}

    def _example(self, row: int) -> Example:
        clean, adversarial = (unpacked(each[row].cpu()) for each in (self.clean, self.adversarial))
        label, predicted, changed = (int(each[row]) for each in (self.labels, self.predicted, self.changed))
        return Example(row, f"image {row}", "", label, None, predicted, changed, clean, adversarial)
